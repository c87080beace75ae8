"""Small artifacts made without the compiler. As a script, it writes them for the C tests."""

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

KERNELS = (
    "add", "scale", "gather", "check_divisors", "store_scalars", "identify", "read_ends",
    "gather_rows",
)  # fmt: skip
BIAS = np.array([10, 20, 30], np.float32)
TABLE = np.array([0.5, 1.5, 2.5, 3.5, 4.5], np.float32)
N = DimValue(0)


@functools.cache
def kernel_code(mark: int = 0) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        source = Path(__file__).with_name("kernels.c")
        flags = ["-O1", "-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-z,noseparate-code,-z,norelro"]
        subprocess.run(["cc", *flags, f"-DMARK={mark}", source, "-o", library], check=True)
        return library.read_bytes()


def times(left: Expression, right: Expression) -> Expression:
    return Arithmetic("mul", left, right)


def launch(
    kernel: str,
    buffers: Sequence[Buffer],
    scalars: Sequence[Expression],
    work: Expression,
    grain: int = 4,
) -> Launch:
    label = f"{kernel} layer"
    return Launch(KERNELS.index(kernel), tuple(buffers), tuple(scalars), work, grain, 4, label)


def contents(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    steps: Sequence[Step],
    *,
    longest: int | None = None,
    arena_bytes: Expression = 0,
    weights: Sequence[Weight] = (),
    states: Sequence[State] = (),
) -> Contents:
    """With `longest`, the first axis of the first input is the dimension `n`, from 0 to that."""
    dimensions = () if longest is None else (Dimension("n", 0, longest, 2, input=0, axis=0),)
    entry_point = EntryPoint(
        "forward", dimensions, tuple(inputs), tuple(outputs), arena_bytes, tuple(steps)
    )
    checks = (Check("index", "embedding at model.py:7"), Check("divisor", "div at model.py:9"))
    plan = Plan(
        "cpu", "cpu", platform.machine(), (), KERNELS, checks, tuple(states), (entry_point,)
    )
    return Contents(plan, kernel_code(), weights, {})


def with_plan(base: Contents, **changes: Any) -> Contents:
    return replace(base, plan=replace(base.plan, **changes))


def with_entry_point(base: Contents, **changes: Any) -> Contents:
    return with_plan(base, entry_points=(replace(base.plan.entry_points[0], **changes),))


def affine() -> Contents:
    """y = 2 * (x + BIAS + shift), where shift is optional and 1 by default."""
    count, size = times(N, 3), times(N, 12)
    arena, y = Buffer("arena", 0, 64, size), Buffer("output", 0, 0, size)
    built = contents(
        [TensorSpec("x", "float32", (N, 3)), TensorSpec("shift", "float32", (N, 3), default=1)],
        [TensorSpec("y", "float32", (N, 3))],
        [
            launch("add", [Buffer("input", 0, 0, size), Buffer("weight", 0, 0, 12), y], [3], count),
            launch("add", [y, Buffer("input", 1, 0, size), arena], [count], count),
            launch("scale", [arena, y], [2], count),
        ],
        longest=1 << 22,
        arena_bytes=Arithmetic("add", size, 64),
        weights=[Weight("bias", BIAS, {"linear.bias": (3,)})],
    )
    return replace(built, sections={"note": b"an oar needs a lock"})


def accumulator() -> Contents:
    """total += TABLE[ids], where total is state; it is returned, and written to `copy` too."""
    ids, found = Buffer("input", 0, 0, 24), Buffer("arena", 0, 0, 12)
    total, updated = Buffer("state", 0, 0, 12), Buffer("output", 0, 0, 12)
    return contents(
        [TensorSpec("ids", "int64", (3,)), TensorSpec("copy", "float32", (3,), 0, written=True)],
        [TensorSpec("total", "float32", (3,))],
        [
            launch("gather", [Buffer("weight", 0, 0, 20), ids, found], [5, 1], 3, grain=1),
            launch("check_divisors", [ids], [2], 3),
            launch("add", [total, found, updated], [3], 3),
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
        [launch("add", [a, b, a], [count], count)],
        longest=100,
    )


def identity(dtype: np.dtype[Any], shape: tuple[int, ...], default: int | None = None) -> Contents:
    size = dtype.itemsize * int(np.prod(shape))
    return contents(
        [TensorSpec("x", dtype.name, shape, default)],
        [TensorSpec("y", dtype.name, shape)],
        [Copy(Buffer("input", 0, 0, size), Buffer("output", 0, 0, size))],
    )


def thread_witness(items: int = 64, spins: int = 200_000) -> Contents:
    """Returns, for each item, a number that identifies the thread that ran it."""
    step = launch("identify", [Buffer("output", 0, 0, 8 * items)], [spins], items, grain=1)
    return contents([], [TensorSpec("threads", "int64", (items,))], [step])


def _write_for_c_tests(folder: Path) -> None:
    forward, other = affine(), identity(np.dtype(np.int16), (2,))
    entry_points = (*forward.plan.entry_points, replace(other.plan.entry_points[0], name="echo"))
    for name, built in {
        "affine": with_plan(forward, entry_points=entry_points),
        "accumulator": accumulator(),
        "affine_remote": with_plan(affine(), device="remote"),
        "accumulator_remote": with_plan(accumulator(), device="remote"),
    }.items():
        write_artifact(built, folder / f"{name}.oar")


if __name__ == "__main__":
    _write_for_c_tests(Path(sys.argv[1]))
