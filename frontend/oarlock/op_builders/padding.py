"""Padding by a constant, or by the tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import creation, indexing, scope, views
from oarlock.op_builders.arithmetic import absolute, clamp, remainder, sub
from oarlock_dialects import ops
from oarlock_dialects.dtypes import Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape

# What to add before and after each of the last axes. A negative amount removes elements.
Widths = Sequence[tuple[Size, Size]]


def pad(
    value: ir.Value, widths: Widths, mode: str = "constant", fill: Number | complex = 0
) -> ir.Value:
    """`mode` is constant, reflect, replicate or circular."""
    if len(widths) > rank(value):
        raise CompileError(f"cannot pad {len(widths)} axes of a tensor of rank {rank(value)}")
    widths = [*[(0, 0)] * (rank(value) - len(widths)), *widths]
    if mode == "constant":
        return _pad_constant(value, widths, fill)
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            sources = _sources(shape(value)[axis], before, after, mode)
            value = indexing.take(value, sources, axis)
    return value


def _pad_constant(value: ir.Value, widths: Widths, fill: Number | complex) -> ir.Value:
    low, high = ([scope.larger(pair[side], 0) for pair in widths] for side in (0, 1))
    wanted = [sum(pair, size) for size, pair in zip(shape(value), widths, strict=True)]
    if any(width != 0 for width in (*low, *high)):
        value = ops.pad(value, low, high, fill)
    for axis, (before, _) in enumerate(widths):
        value = views.narrow(value, axis, low[axis] - before, wanted[axis])
    return value


def _sources(extent: Size, before: Size, after: Size, mode: str) -> ir.Value:
    """For each position of the padded axis, the one that it copies."""
    if mode not in ("reflect", "replicate", "circular"):
        raise CompileError(f"the padding mode {mode!r} is unknown")
    for width in (before, after):
        least = {"reflect": width + 1, "replicate": 1, "circular": width}[mode]
        scope.require_at_most(least, extent, f"cannot {mode}-pad a size of {extent} by {width}")
    position = creation.arange(-before, extent + after)
    if mode == "reflect":
        return sub(extent - 1, absolute(sub(extent - 1, absolute(position))))
    if mode == "replicate":
        return clamp(position, 0, extent - 1)
    # Circular padding wraps around what is left after cropping.
    first = scope.larger(-before, 0)
    kept = extent - first - scope.larger(-after, 0)
    return sub(remainder(sub(position, first), kept), -first)
