"""The sizes that a custom kernel's function is given, on any target."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from oarlock_compiler.backend import Call
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.frame import Frame
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import F64
from oarlock_dialects.program import returned
from oarlock_dialects.sizes import Size


def number(frame: Frame, value: Size | float, as_float: bool = False) -> Lanes:
    """In 64 bits."""
    if isinstance(value, float):
        return lanes.constant(value, F64)
    size = Position(frame, frame.ranges).size(value)
    return size.cast("arith.sitofp", F64) if as_float else size


def if_sizes_fit(frame: Frame, call: Call, then: Callable[[], object]) -> None:
    """Otherwise the call fails."""
    fits: Lanes | None = None
    for position, limit in enumerate(call.limits(frame.ranges)):
        size = number(frame, limit.size)
        frame.report((size < limit.least) | (size > limit.most), position, size, lanes.constant(0))
        is_inside = (size >= limit.least) & (size <= limit.most)
        fits = is_inside if fits is None else fits & is_inside
    lanes.when(fits, then)


def has_work(kernel: ir.Operation) -> Size:
    """1, or 0 at sizes for which every result is empty."""
    return sizes.minimum(sizes.total(map(tensors.element_count, returned(kernel))), 1)
