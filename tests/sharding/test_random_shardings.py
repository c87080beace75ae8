"""Random graphs under random shardings. Their sizes from 1 up leave shares uneven and empty."""

import pytest
from random_programs import random_program
from random_shardings import MESHES, assert_partition_matches


def check(mesh, seed):
    program, calls = random_program(seed, steps=16)
    assert_partition_matches(program, calls, MESHES[mesh], seed, density=(0.15, 0.5)[seed % 2])


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("batch", range(2))
def test_random_graphs(mesh, batch):
    for seed in range(8):
        check(mesh, 100 * list(MESHES).index(mesh) + 8 * batch + seed)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
def test_many_random_graphs(mesh):
    for seed in range(1000, 1250):
        check(mesh, seed)
