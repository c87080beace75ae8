"""Each primitive's host form gives what NumPy does, in any order of threads."""

import pytest
from emulated import primitive_kernels
from primitive_checks import barriers, checks, copy_async, shuffle

CHECKS = checks()


@pytest.mark.parametrize("name", CHECKS)
def test_primitive(name):
    check = CHECKS[name]()
    for seed in range(4):
        primitive_kernels().check(check, seed)


def test_warps_of_64_lanes():
    for check in (shuffle(1), shuffle(32), shuffle(45), barriers(), copy_async()):
        for seed in range(4):
            primitive_kernels(64).check(check, seed)
