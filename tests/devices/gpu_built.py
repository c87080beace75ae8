"""Small GPU artifacts made without the compiler. As a script, it writes them for the C tests."""

from __future__ import annotations

import functools
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock_compiler.artifact.plan import (
    Arithmetic,
    Buffer,
    Check,
    Contents,
    Copy,
    Dimension,
    DimValue,
    EntryPoint,
    Expression,
    Launch,
    Plan,
    State,
    Step,
    TensorSpec,
    Weight,
)
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.targets.gpu.image import KernelInfo, TensorMap, encode_image

KERNELS = (
    KernelInfo("add", 256, 0, False, 3, 2),
    KernelInfo("gather", 32, 0, False, 3, 2),
    KernelInfo("stash", 128, 0, False, 1, 1),
    KernelInfo("unstash", 128, 0, False, 1, 1),
    KernelInfo("describe", 96, 1024, False, 2, 0),
    KernelInfo("describe_persistent", 384, 90_000, True, 2, 0),
    KernelInfo("load_box", 128, 0, False, 3, 1, (TensorMap(0, 4, 32, (8, 4, 1, 1)),)),
)
SYMBOLS = tuple(kernel.symbol for kernel in KERNELS)
BIAS = np.array([10, 20, 30], np.float32)
TABLE = np.array([0.5, 1.5, 2.5, 3.5, 4.5], np.float32)
N = DimValue(0)


@functools.cache
def module() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        source = Path(__file__).with_name("gpu_kernels.c")
        flags = ["-O1", "-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-z,noseparate-code,-z,norelro"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return library.read_bytes()


def times(left: Expression, right: Expression) -> Expression:
    return Arithmetic("mul", left, right)


def launch(
    kernel: str,
    buffers: Sequence[Buffer],
    scalars: Sequence[Expression],
    work: Expression,
    scratch: Expression = 0,
) -> Launch:
    label = f"{kernel} layer"
    return Launch(SYMBOLS.index(kernel), tuple(buffers), tuple(scalars), work, 1, scratch, label)


def contents(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    steps: Sequence[Step],
    *,
    dynamic: bool = False,
    arena_bytes: Expression = 0,
    weights: Sequence[Weight] = (),
    states: Sequence[State] = (),
) -> Contents:
    """For `simt`. With `dynamic`, the first axis of the first input is the dimension `n`."""
    dimensions = (Dimension("n", 0, 1 << 26, 2, input=0, axis=0),) if dynamic else ()
    entry_point = EntryPoint(
        "forward", dimensions, tuple(inputs), tuple(outputs), arena_bytes, tuple(steps)
    )
    checks = (Check("index", "embedding at model.py:7"),)
    plan = Plan(
        "simt", "simt", platform.machine(), (), SYMBOLS, checks, tuple(states), (entry_point,)
    )
    return Contents(plan, encode_image(KERNELS, module()), weights, {})


def for_cuda(base: Contents, architecture: str = "sm_90a") -> Contents:
    """Only the stand-in driver runs this, since the module is still for the host."""
    plan = replace(base.plan, device="cuda", architecture=architecture, features=())
    return replace(base, plan=plan)


def with_kernel(base: Contents, symbol: str, /, **changes: Any) -> Contents:
    kernels = [replace(k, **changes) if k.symbol == symbol else k for k in KERNELS]
    return replace(base, code=encode_image(kernels, module()))


def affine() -> Contents:
    """y = 2 * (x + BIAS + shift), where shift is 1 by default, through the arena and scratch."""
    count, size = times(N, 3), times(N, 12)
    x, shift = Buffer("input", 0, 0, size), Buffer("input", 1, 0, size)
    arena, y = Buffer("arena", 0, 64, size), Buffer("output", 0, 0, size)
    return contents(
        [TensorSpec("x", "float32", (N, 3)), TensorSpec("shift", "float32", (N, 3), default=1)],
        [TensorSpec("y", "float32", (N, 3))],
        [
            launch("add", [x, Buffer("weight", 0, 0, 12), y], [count, 3], count),
            launch("add", [y, shift, arena], [count, count], count),
            launch("stash", [arena], [count], count, scratch=size),
            launch("unstash", [y], [count], count, scratch=size),
        ],
        dynamic=True,
        arena_bytes=Arithmetic("add", size, 64),
        weights=[Weight("bias", BIAS, {})],
    )


def accumulator() -> Contents:
    """total += TABLE[ids], where total is state; it is returned, and written to `copy` too."""
    ids, found = Buffer("input", 0, 0, 24), Buffer("arena", 0, 0, 12)
    total, updated = Buffer("state", 0, 0, 12), Buffer("output", 0, 0, 12)
    return contents(
        [TensorSpec("ids", "int64", (3,)), TensorSpec("copy", "float32", (3,), 0, written=True)],
        [TensorSpec("total", "float32", (3,))],
        [
            launch("gather", [Buffer("weight", 0, 0, 20), ids, found], [3, 5], 3),
            launch("add", [total, found, updated], [3, 3], 3),
            Copy(updated, total),
            Copy(updated, Buffer("input", 1, 0, 12)),
        ],
        arena_bytes=12,
        weights=[Weight("table", TABLE, {}), Weight("start", BIAS, {})],
        states=[State("total", "float32", (3,), 1)],
    )


def add_in_place() -> Contents:
    """a += b, over [n, 2], with no output."""
    size, count = times(N, 8), times(N, 2)
    a, b = Buffer("input", 0, 0, size), Buffer("input", 1, 0, size)
    return contents(
        [TensorSpec("a", "float32", (N, 2), written=True), TensorSpec("b", "float32", (N, 2))],
        [],
        [launch("add", [a, b, a], [count, count], count)],
        dynamic=True,
    )


def describe(kernel: str, work: int) -> Contents:
    """Returns the grid, threads, shared bytes and seed, and the address at which x was seen."""
    buffers = [Buffer("input", 0, 0, 16), Buffer("output", 0, 0, 40)]
    return contents(
        [TensorSpec("x", "float32", (4,))],
        [TensorSpec("facts", "int64", (5,))],
        [launch(kernel, buffers, [], work)],
    )


def load_box(
    map_scalars: Sequence[Expression] = (16, 6, N, 1, 1, 48, 0, 0),
) -> Contents:
    """x[:4, 4:10], in a box of [4, 8] with zeros outside; and the tensor map's words, then 77."""
    buffers = [
        Buffer("input", 0, 0, times(N, 48)),
        Buffer("output", 0, 0, 128),
        Buffer("output", 1, 0, 136),
    ]
    return contents(
        [TensorSpec("x", "float32", (N, 12))],
        [TensorSpec("box", "float32", (4, 8)), TensorSpec("words", "int64", (17,))],
        [launch("load_box", buffers, [77, *map_scalars], 1)],
        dynamic=True,
    )


def move(size: int, source: int, destination: int, moved: int) -> Contents:
    """Returns its `size` bytes, of which `moved` have been copied from one place to another."""
    return contents(
        [TensorSpec("x", "uint8", (size,))],
        [TensorSpec("y", "uint8", (size,))],
        [
            Copy(Buffer("input", 0, 0, size), Buffer("output", 0, 0, size)),
            Copy(Buffer("output", 0, source, moved), Buffer("output", 0, destination, moved)),
        ],
    )


def identity(dtype: str, shape: tuple[int, ...]) -> Contents:
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return contents(
        [TensorSpec("x", dtype, shape)],
        [TensorSpec("y", dtype, shape)],
        [Copy(Buffer("input", 0, 0, size), Buffer("output", 0, 0, size))],
    )


def return_weights(*arrays: NDArray[Any]) -> Contents:
    return contents(
        [],
        [TensorSpec(f"y{i}", array.dtype.name, array.shape) for i, array in enumerate(arrays)],
        [
            Copy(Buffer("weight", i, 0, array.nbytes), Buffer("output", i, 0, array.nbytes))
            for i, array in enumerate(arrays)
        ],
        weights=[Weight(f"w{i}", array, {}) for i, array in enumerate(arrays)],
    )


def _write_for_c_tests(folder: Path) -> None:
    for name, built in {"affine": affine(), "box": load_box()}.items():
        write_artifact(built, folder / f"{name}_simt.oar")
        write_artifact(for_cuda(built), folder / f"{name}_cuda.oar")


if __name__ == "__main__":
    _write_for_c_tests(Path(sys.argv[1]))
