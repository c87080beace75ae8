"""Sorting, and what is found by it. NaN is the largest value."""

from __future__ import annotations

from mlir import ir

from oarlock.functional import scope, views
from oarlock.functional.arithmetic import ge, gt, invert, isnan, where
from oarlock.functional.indexing import take_along_axis
from oarlock.functional.reductions import any_true, arg_extreme, total
from oarlock_dialects import ops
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


def searchsorted(ordered: ir.Value, values: ir.Value, right: bool = False) -> ir.Value:
    """Compares each value with every element, so it suits short sequences."""
    ordered = views.unsqueeze(ordered, -2) if rank(ordered) > 1 else ordered
    return total(invert((gt if right else ge)(ordered, views.unsqueeze(values, -1))), -1)
