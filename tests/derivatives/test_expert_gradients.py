"""The gradients of a mixture of experts, against NumPy's sums over each expert's rows."""

import numpy as np
import pytest
from random_shardings import MESHES, simulated_at_random

import oarlock
from oarlock.in_process.scratch import load_contents
from oarlock_dialects.ops.experts import routed_outer
from oarlock_dialects.program import ProgramBuilder

EXPERTS, DEPTH, WIDTH = 4, 5, 19


def loss(x, stack, gates, chosen, seed):
    return ((x[:, None] @ stack[chosen])[:, 0] * gates[:, None] * seed).sum()


def call(chosen):
    random, count = np.random.default_rng(0), len(chosen)
    shapes = [(count, DEPTH), (EXPERTS, DEPTH, WIDTH), (count,), (count, WIDTH)]
    x, stack, gates, seed = (random.standard_normal(shape, np.float32) for shape in shapes)
    return x, stack, gates, np.array(chosen, np.int64), seed


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_any_routing_of_any_number_of_rows(target):
    rows = {0: oarlock.Dim("rows", min=0, max=99)}
    artifact = oarlock.compile(
        oarlock.grad(loss, (0, 1, 2)),
        call([0, 1, 2]),
        dynamic_shapes=[rows, None, rows, rows, rows],
        target=target,
    )
    assert artifact.summary()["ops"]["oar.routed_matmul"] == 2
    model = load_contents(artifact._contents)
    # None, fewer than the experts, all for one, even, and counts that need the most blocks.
    for chosen in ([], [2], [3] * 41, [0, 1, 2, 3] * 5, [0] * 5 + [1, 2, 3], [3, 0, -1, 0] * 9):
        x, stack, gates, chosen, seed = arguments = call(chosen)
        weighted, by_stack = gates[:, None] * seed, np.zeros_like(stack)
        np.add.at(by_stack, chosen, x[:, :, None] * weighted[:, None])
        by_x = np.einsum("mkn,mn->mk", stack[chosen], weighted)
        by_gates = np.einsum("mk,mkn,mn->m", x, stack[chosen], seed)
        for found, expected in zip(model(*arguments), (by_x, by_stack, by_gates), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mesh", MESHES)
def test_the_matrices_gradient_under_random_shardings(mesh):
    x, _, _, chosen, seed = call([3, 0, -1, 2, 2, 9, 1, 3, 0, 2, 2])
    expected = np.stack([x[chosen == n].T @ seed[chosen == n] for n in range(EXPERTS)])
    with ProgramBuilder() as builder:
        inputs = [builder.input(f"x{n}", a.shape, a.dtype) for n, a in enumerate((x, seed, chosen))]
        program = builder.finish({"sums": routed_outer(*inputs, EXPERTS)})
    for number in range(6):
        (found,) = simulated_at_random(program, MESHES[mesh], number, density=0.8)(x, seed, chosen)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
