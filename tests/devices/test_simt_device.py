"""How the `simt` device makes a kernel's mistakes show."""

from dataclasses import replace

import gpu_built
import numpy as np
import pytest
from gpu_built import contents, launch

from oarlock_compiler.artifact.plan import Buffer, Copy, TensorSpec
from oarlock_runtime import Error

Y = [TensorSpec("y", "float32", (8,))]
HALF, WHOLE = Buffer("output", 0, 0, 16), Buffer("output", 0, 0, 32)


@pytest.fixture
def load(load):
    return load.on("simt")


@pytest.mark.parametrize(
    "steps",
    [[], [Copy(Buffer("arena", 0, 64, 32), WHOLE)], [launch("unstash", [WHOLE], [8], 8, 32)]],
    ids=["output", "arena", "scratch"],
)
def test_memory_that_nothing_has_written_is_poisoned(load, steps):
    assert load(contents([], Y, steps, arena_bytes=96))().tobytes() == b"\xff" * 32


def test_kernels_do_not_see_the_hosts_memory(load):
    x = np.zeros(4, np.float32)
    assert load(gpu_built.describe("describe", 1))(x)[4] != x.ctypes.data


def test_the_seed_changes_from_launch_to_launch(load):
    model = load(gpu_built.describe("describe", 1))
    assert len({int(model(np.zeros(4, np.float32))[3]) for _ in range(5)}) == 5


@pytest.mark.parametrize(("buffer", "scratch", "name"), [(HALF, 32, "y"), (WHOLE, 16, "scratch")])
def test_a_kernel_may_touch_only_what_its_launch_names(load, buffer, scratch, name):
    steps = [launch("unstash", [WHOLE], [8], 8, 32), launch("unstash", [buffer], [8], 8, scratch)]
    model = load(contents([], Y, steps))
    for _ in range(2):
        with pytest.raises(Error, match=f"kernel 'unstash' failed: it touches {name} outside"):
            model()


def test_the_processor_is_checked(load):
    built = gpu_built.affine()
    with pytest.raises(Error, match="the code is for riscv64"):
        load(replace(built, plan=replace(built.plan, architecture="riscv64")))


def test_there_is_only_one(load):
    load(gpu_built.affine(), device="simt:0")
    with pytest.raises(Error, match="there is no device 'simt:1', only 'simt'"):
        load(gpu_built.affine(), device="simt:1")
