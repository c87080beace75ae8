"""Each primitive's host form gives what NumPy does, in any order of threads."""

import numpy as np
import pytest
from emulated import primitive_kernels
from primitive_checks import (
    FACTORS,
    barriers,
    checks,
    copy_async,
    shared_tile,
    shuffle,
    wgmma_launch,
)

CHECKS = checks("host")


@pytest.mark.parametrize("name", CHECKS)
def test_primitive(name):
    check = CHECKS[name]()
    for seed in range(4):
        primitive_kernels().check(check, seed)


def test_fp8_wgmma_drops_what_is_small_beside_its_sums():
    tile = shared_tile(np.full((64, 128), 0.125, FACTORS["e4m3"]), "k", 128)
    sums = np.tile(np.float32([2**12, 2**13]), (128, 16))
    found = primitive_kernels().run(wgmma_launch("e4m3", ("k", "k"), tile, tile, sums))[2]
    np.testing.assert_array_equal(found - sums, np.tile([2, 0], (128, 16)))


def test_warps_of_64_lanes():
    for check in (shuffle(1), shuffle(32), shuffle(45), barriers(), copy_async()):
        for seed in range(4):
            primitive_kernels(64).check(check, seed)
