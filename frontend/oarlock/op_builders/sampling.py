"""Reading an image or a volume at coordinates that are data."""

from __future__ import annotations

import functools
import itertools

from mlir import ir

from oarlock.op_builders import indexing, views
from oarlock.op_builders.arithmetic import (
    absolute,
    add,
    clamp,
    floor,
    ge,
    le,
    logical_and,
    mul,
    remainder,
    round_even,
    sub,
    where,
)
from oarlock.op_builders.promotion import Operand, convert, float_function
from oarlock_dialects import ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape


def _position(coordinate: ir.Value, extent: Size, padding: str, align_corners: bool) -> ir.Value:
    """From -1 to 1 a coordinate spans the elements, or with `align_corners` their centres."""
    span, first = (extent - 1, 0.0) if align_corners else (extent, -0.5)
    offset = mul(mul(add(coordinate, 1), 0.5), span)
    if padding == "reflection":
        period = clamp(convert(2 * span, dtype(offset)), 1)
        offset = sub(span, absolute(sub(remainder(offset, period), span)))
    position = add(offset, first)
    return position if padding == "zeros" else clamp(position, 0, extent - 1)


def _taps(position: ir.Value, is_nearest: bool) -> list[tuple[ir.Value, Operand]]:
    if is_nearest:
        return [(round_even(position), 1)]
    before, after = floor(position), add(floor(position), 1)
    return [(before, sub(after, position)), (after, sub(position, before))]


@float_function
def grid_sample(
    value: ir.Value, grid: ir.Value, is_nearest: bool, padding: str, align_corners: bool
) -> ir.Value:
    """`[batch, channels, space...]` at `[batch, places..., coordinates]`, the last axis's first.

    `padding` is zeros, border or reflection. Unless it `is_nearest`, it interpolates linearly.
    """
    extents = shape(value)[2:]
    coordinates = views.unbind(ops.cast(grid, dtype(value)), -1)[::-1]
    positions = [
        _position(coordinate, extent, padding, align_corners)
        for coordinate, extent in zip(coordinates, extents, strict=True)
    ]
    batch = ops.iota(shape(grid)[:-1], 0)
    terms = []
    for corner in itertools.product(*(_taps(position, is_nearest) for position in positions)):
        places, weights = zip(*corner, strict=True)
        bounds = (logical_and(ge(p, 0), le(p, n - 1)) for p, n in zip(places, extents, strict=True))
        inside = functools.reduce(logical_and, bounds)
        indices = [ops.cast(where(inside, place, 0), I64) for place in places]
        samples = views.move_axes(indexing.index(value, [batch, None, *indices]), -1, 0)
        terms.append(where(inside, functools.reduce(mul, weights, samples), 0))
    return views.move_axes(functools.reduce(add, terms), 0, 1)
