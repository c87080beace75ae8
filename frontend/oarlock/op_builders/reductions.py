"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir

from oarlock.op_builders import scope, views
from oarlock.op_builders.arithmetic import (
    absolute,
    add,
    div,
    eq,
    isinf,
    isnan,
    logical_or,
    masked_fill,
    maximum,
    minimum,
    ne,
    power,
    sub,
    where,
)
from oarlock.op_builders.complexes import squared_magnitude
from oarlock.op_builders.promotion import convert, float_function, real_function, widen
from oarlock.op_builders.transcendental import exp, log, log1p, sqrt
from oarlock.op_builders.views import Axes
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.dtypes import BOOL, I64, DType
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape


def _reduce(combiner: str, value: ir.Value, axes: Axes, keepdims: bool) -> ir.Value:
    chosen = views.resolve_axes(axes, rank(value))
    if not chosen:
        return value
    result = ops.reduce(combiner, value, chosen)
    kept = [1 if axis in chosen else size for axis, size in enumerate(shape(value))]
    return ops.reshape(result, kept) if keepdims else result


def _count(value: ir.Value, axes: Axes) -> Size:
    return sizes.product(shape(value)[axis] for axis in views.resolve_axes(axes, rank(value)))


def _accumulable(value: ir.Value, kind: DType | None) -> ir.Value:
    """Integers and bools accumulate as int64 unless a dtype is asked for."""
    if kind is None:
        kind = dtype(value) if dtypes.is_inexact(dtype(value)) else I64
    return ops.cast(value, kind)


def total(
    value: ir.Value, axes: Axes = None, keepdims: bool = False, kind: DType | None = None
) -> ir.Value:
    return _reduce("max" if kind == BOOL else "sum", _accumulable(value, kind), axes, keepdims)


def product(
    value: ir.Value, axes: Axes = None, keepdims: bool = False, kind: DType | None = None
) -> ir.Value:
    return _reduce("min" if kind == BOOL else "prod", _accumulable(value, kind), axes, keepdims)


@float_function
def mean(value: ir.Value, axes: Axes = None, keepdims: bool = False) -> ir.Value:
    return div(total(value, axes, keepdims), _count(value, axes))


@real_function
def variance(
    value: ir.Value, axes: Axes = None, keepdims: bool = False, correction: float = 1
) -> ir.Value:
    squares = squared_magnitude(sub(value, mean(value, axes, keepdims=True)))
    freedom = maximum(sub(convert(_count(value, axes), dtype(squares)), correction), 0)
    return div(total(squares, axes, keepdims), freedom)


def _flat_at_zero(function: Callable[[ir.Value], ir.Value], value: ir.Value) -> ir.Value:
    """A root that is 0 at 0, where its slope counts as 0 and not as infinite."""
    is_zero = eq(value, 0)
    return masked_fill(function(masked_fill(value, is_zero, 1)), is_zero, 0)


@real_function
def deviation(
    value: ir.Value, axes: Axes = None, keepdims: bool = False, correction: float = 1
) -> ir.Value:
    return _flat_at_zero(sqrt, variance(value, axes, keepdims, correction))


def extreme(combiner: str, value: ir.Value, axes: Axes = None, keepdims: bool = False) -> ir.Value:
    """The "max" or the "min", which is NaN if any element is."""
    for axis in views.resolve_axes(axes, rank(value)):
        scope.require_at_most(1, shape(value)[axis], f"an empty axis has no {combiner}imum")
    return _reduce(combiner, value, axes, keepdims)


def _attains(value: ir.Value, peak: ir.Value) -> ir.Value:
    matches = eq(value, peak)
    return logical_or(matches, isnan(value)) if dtypes.is_float(dtype(value)) else matches


def arg_extreme(
    combiner: str, value: ir.Value, axis: int | None = None, keepdims: bool = False
) -> ir.Value:
    """The position of the first NaN, or else of the first "max" or "min"."""
    if axis is None or rank(value) == 0:
        views.resolve_axis(axis or 0, rank(value))
        flat = arg_extreme(combiner, views.flatten(value), 0)
        return ops.reshape(flat, [1] * rank(value)) if keepdims else flat
    axis = views.resolve_axis(axis, rank(value))
    best = _attains(value, extreme(combiner, value, axis, keepdims=True))
    candidates = where(best, ops.iota(shape(value), axis), dtypes.value_range(I64)[1])
    return _reduce("min", candidates, axis, keepdims)


def any_true(value: ir.Value, axes: Axes = None, keepdims: bool = False) -> ir.Value:
    return _reduce("max", ops.cast(value, BOOL), axes, keepdims)


def all_true(value: ir.Value, axes: Axes = None, keepdims: bool = False) -> ir.Value:
    return _reduce("min", ops.cast(value, BOOL), axes, keepdims)


@float_function
def logsumexp(value: ir.Value, axes: Axes = None, keepdims: bool = False) -> ir.Value:
    peak = _reduce("max", value, axes, keepdims=True)
    peak = masked_fill(peak, isinf(peak), 0)
    result = log(total(exp(sub(value, peak)), axes, keepdims))
    return add(result, ops.reshape(peak, shape(result)))


@real_function
def vector_norm(
    value: ir.Value, order: float = 2, axes: Axes = None, keepdims: bool = False
) -> ir.Value:
    if order == 0:
        return total(ne(value, 0), axes, keepdims, dtypes.part_type(dtype(value)))
    if order == 2:
        return _flat_at_zero(sqrt, total(squared_magnitude(value), axes, keepdims))
    if math.isinf(order):
        return extreme("max" if order > 0 else "min", absolute(value), axes, keepdims)
    if order == 1:
        return total(absolute(value), axes, keepdims)
    if order < 0:
        return power(total(power(absolute(value), order), axes, keepdims), 1 / order)
    powers = _flat_at_zero(lambda x: power(x, order), absolute(value))
    return _flat_at_zero(lambda x: power(x, 1 / order), total(powers, axes, keepdims))


def _scan(combiner: str, value: ir.Value, axis: int) -> ir.Value:
    axis = views.resolve_axis(axis, rank(value))
    return ops.cast(ops.scan(combiner, widen(value), axis), dtype(value)) if rank(value) else value


def cumsum(value: ir.Value, axis: int, kind: DType | None = None) -> ir.Value:
    return _scan("max" if kind == BOOL else "sum", _accumulable(value, kind), axis)


def cumprod(value: ir.Value, axis: int, kind: DType | None = None) -> ir.Value:
    return _scan("min" if kind == BOOL else "prod", _accumulable(value, kind), axis)


@float_function
def logcumsumexp(value: ir.Value, axis: int) -> ir.Value:
    """Each step doubles the run that an element has summed. One peak for all would underflow."""
    axis, extent, reach = views.resolve_axis(axis, rank(value)), views.length(value, axis), 1
    while not scope.at_most(extent, reach):
        before = [reach * (other == axis) for other in range(rank(value))]
        padded = ops.pad(value, before, [0] * rank(value), -math.inf)
        earlier = views.narrow(padded, axis, 0, extent)
        peak = maximum(value, earlier)
        merged = add(peak, log1p(exp(sub(minimum(value, earlier), peak))))
        value, reach = where(isinf(peak), peak, merged), 2 * reach
    return value


def running_extreme(combiner: str, value: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    """The "max" or "min" so far, and the last position that attained it."""
    peaks = _scan(combiner, value, axis)
    if rank(value) == 0:
        return peaks, ops.full([], 0, I64)
    index = ops.iota(shape(value), views.resolve_axis(axis, rank(value)))
    return peaks, _scan("max", where(_attains(value, peaks), index, 0), axis)
