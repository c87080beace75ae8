"""Sorting, and what is found by it. NaN is the largest value."""

from __future__ import annotations

from mlir import ir

from oarlock.op_builders import scope, views
from oarlock.op_builders.arithmetic import (
    add,
    ceil,
    floor,
    ge,
    gt,
    invert,
    isnan,
    le,
    logical_and,
    lt,
    maximum,
    mul,
    ne,
    round_even,
    sub,
    trunc_divide,
    where,
)
from oarlock.op_builders.creation import roll
from oarlock.op_builders.indexing import take_along_axis
from oarlock.op_builders.reductions import any_true, arg_extreme, running_extreme, total
from oarlock_dialects import ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape


def argsort(value: ir.Value, axis: int = -1, descending: bool = False) -> ir.Value:
    """Equal elements keep their order."""
    axis = views.resolve_axis(axis, rank(value))
    return ops.reshape(ops.argsort(views.at_least_1d(value), axis, descending), shape(value))


def sort(value: ir.Value, axis: int = -1, descending: bool = False) -> tuple[ir.Value, ir.Value]:
    order = argsort(value, axis, descending)
    return take_along_axis(value, order, axis), order


def topk(
    value: ir.Value, count: Size, axis: int = -1, largest: bool = True
) -> tuple[ir.Value, ir.Value]:
    order = argsort(value, axis, descending=largest)
    order = views.narrow(order, axis, 0, count) if rank(value) else order
    return take_along_axis(value, order, axis), order


def _ranked(value: ir.Value, place: Size, axis: int) -> ir.Value:
    order = argsort(value, axis)
    return views.narrow(order, axis, place, 1) if rank(value) else order


def _picked(
    value: ir.Value, position: ir.Value, axis: int, keepdims: bool
) -> tuple[ir.Value, ir.Value]:
    found = take_along_axis(value, position, axis)
    if keepdims:
        return found, position
    return views.squeeze(found, axis), views.squeeze(position, axis)


def kth_smallest(
    value: ir.Value, place: Size, axis: int = -1, keepdims: bool = False
) -> tuple[ir.Value, ir.Value]:
    """`place` counts from 1."""
    return _picked(value, _ranked(value, place - 1, axis), axis, keepdims)


def median(value: ir.Value, axis: int, keepdims: bool = False) -> tuple[ir.Value, ir.Value]:
    """The lower of two middle values, or the first NaN."""
    extent = views.length(value, axis)
    scope.require_at_most(1, extent, "an empty axis has no median")
    missing = isnan(value)
    first_nan = arg_extreme("max", missing, axis, keepdims=True)
    middle = _ranked(value, (extent - 1) // 2, axis)
    position = where(any_true(missing, axis, keepdims=True), first_nan, middle)
    return _picked(value, position, axis, keepdims)


def _known_count(value: ir.Value, axis: int) -> ir.Value:
    """How many elements are not NaN. Sorting puts those first."""
    return total(invert(isnan(value)), axis, keepdims=True)


def nanmedian(value: ir.Value, axis: int, keepdims: bool = False) -> tuple[ir.Value, ir.Value]:
    scope.require_at_most(1, views.length(value, axis), "an empty axis has no median")
    middle = trunc_divide(sub(_known_count(value, axis), 1), 2)
    return _picked(value, take_along_axis(argsort(value, axis), middle, axis), axis, keepdims)


def mode(value: ir.Value, axis: int, keepdims: bool = False) -> tuple[ir.Value, ir.Value]:
    """The smallest of the most frequent values, and its last position."""
    scope.require_at_most(1, views.length(value, axis), "an empty axis has no mode")
    if rank(value) == 0:
        return value, argsort(value, axis)
    ordered, order = sort(value, axis)
    place = ops.iota(shape(value), views.resolve_axis(axis, rank(value)))
    starts = where(ne(ordered, roll(ordered, [1], [axis])), place, 0)
    run = sub(place, running_extreme("max", starts, axis)[0])
    longest = arg_extreme("max", run, axis, keepdims=True)
    return _picked(value, take_along_axis(order, longest, axis), axis, keepdims)


def quantile(
    value: ir.Value, shares: ir.Value, axis: int, interpolation: str, skips_nan: bool
) -> ir.Value:
    """The axis is replaced by a last one, with an element for each of a vector of shares."""
    ordered, _ = sort(views.move_axes(views.at_least_1d(value), axis, -1))
    extent, known = views.length(ordered, -1), _known_count(ordered, -1)
    scope.require_at_most(1, extent, "an empty axis has no quantile")
    place = mul(shares, maximum(sub(known, 1), 0))
    place = place if skips_nan else where(lt(known, extent), extent - 1, place)
    # A share outside 0 to 1 becomes an index out of range, which fails the call.
    place = where(logical_and(ge(shares, 0), le(shares, 1)), place, -1)

    def at(rounded: ir.Value) -> ir.Value:
        return take_along_axis(ordered, ops.cast(rounded, I64), -1)

    roundings = {"lower": floor, "higher": ceil, "nearest": round_even}
    if interpolation in roundings:
        return at(roundings[interpolation](place))
    below, above = at(floor(place)), at(ceil(place))
    past = sub(place, floor(place)) if interpolation == "linear" else ops.full_like(place, 0.5)
    gap = sub(above, below)
    return where(lt(past, 0.5), add(below, mul(gap, past)), sub(above, mul(gap, sub(1, past))))


def searchsorted(ordered: ir.Value, values: ir.Value, right: bool = False) -> ir.Value:
    """Compares each value with every element, so it suits short sequences."""
    ordered = views.unsqueeze(ordered, -2) if rank(ordered) > 1 else ordered
    return total(invert((gt if right else ge)(ordered, views.unsqueeze(values, -1))), -1)
