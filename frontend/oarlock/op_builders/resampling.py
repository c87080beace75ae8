"""Resizing the last axes of a tensor, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock.op_builders import creation, indexing, reductions, scope, views
from oarlock.op_builders.arithmetic import (
    absolute,
    add,
    clamp,
    div,
    eq,
    floor,
    le,
    logical_and,
    logical_or,
    lt,
    maximum,
    minimum,
    mul,
    sub,
    where,
)
from oarlock.op_builders.promotion import convert, float_function
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F32, F64, I64, DType
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

# The height plus the width up to which eager takes an image to be small.
_SMALL_IMAGE = 128


@dataclass(frozen=True)
class _Resize:
    axis: int
    old: Size
    new: Size
    # The user's scale factor, which places the samples even when the new size was rounded.
    factor: float | None

    def step(self, kind: DType, align_corners: bool = False) -> ir.Value:
        """The distance between two samples, in input elements."""
        if align_corners:
            return div(convert(self.old - 1, kind), scope.larger(self.new - 1, 1))
        if self.factor:
            return convert(1 / self.factor, kind)
        return div(convert(self.old, kind), self.new)

    def centres(self, kind: DType, align_corners: bool) -> ir.Value:
        index = ops.cast(creation.positions(self.new), kind)
        if align_corners:
            return mul(index, self.step(kind, align_corners))
        return sub(mul(add(index, 0.5), self.step(kind)), 0.5)

    def weighted(self, value: ir.Value, position: ir.Value, weight: ir.Value) -> ir.Value:
        samples = indexing.take(value, clamp(position, 0, self.old - 1), self.axis)
        return mul(samples, views.align(weight, self.axis, rank(samples)))


def _resizes(
    value: ir.Value, counts: Sequence[Size], factors: Sequence[float | None]
) -> list[_Resize]:
    first = rank(value) - len(counts)
    axes = zip(range(first, rank(value)), shape(value)[first:], counts, factors, strict=True)
    resizes = [_Resize(*axis) for axis in axes]
    for resize in resizes:
        scope.require_at_most(1, resize.old, "an empty axis cannot be resized")
    return resizes[::-1]


def nearest(
    value: ir.Value, counts: Sequence[Size], factors: Sequence[float | None], exact: bool = False
) -> ir.Value:
    """`exact` samples at the centres of the new elements, and not at their starts."""
    for resize in _resizes(value, counts, factors):
        times = resize.new // resize.old
        # Eager's rounded step is exact only for powers of two.
        is_whole = times * resize.old == resize.new and resize.factor in (None, times)
        if is_whole and times in (1, 2, 4, 8):
            value = views.repeat_each(value, times, resize.axis)
            continue
        index = ops.cast(creation.positions(resize.new), F32)
        step = resize.step(F32)
        if len(counts) == 2 and resize.factor and not exact:
            # Eager's kernel for small images ignores the factor if a size stays or doubles.
            is_round = logical_or(eq(resize.new, resize.old), eq(resize.new, 2 * resize.old))
            is_small = le(counts[0] + counts[1], _SMALL_IMAGE)
            step = where(logical_and(is_round, is_small), div(resize.old, resize.new), step)
        source = mul(add(index, 0.5) if exact else index, step)
        value = indexing.take(value, minimum(ops.cast(source, I64), resize.old - 1), resize.axis)
    return value


@float_function
def linear(
    value: ir.Value, counts: Sequence[Size], factors: Sequence[float | None], align_corners: bool
) -> ir.Value:
    for resize in _resizes(value, counts, factors):
        if resize.new != resize.old:
            centres = maximum(resize.centres(dtype(value), align_corners), 0)
            before = minimum(ops.cast(centres, I64), resize.old - 1)
            past = clamp(sub(centres, before), 0, 1)
            left = resize.weighted(value, before, sub(1, past))
            value = add(left, resize.weighted(value, add(before, 1), past))
    return value


def _cubic_weight(distance: ir.Value, sharpness: float) -> ir.Value:
    """Keys' cubic convolution kernel, for distances from 0 to 2."""
    near = add(mul(mul(sub(mul(distance, sharpness + 2), sharpness + 3), distance), distance), 1)
    far = mul(sub(mul(add(mul(sub(distance, 5), distance), 8), distance), 4), sharpness)
    return where(lt(distance, 1), near, far)


@float_function
def cubic(
    value: ir.Value, counts: Sequence[Size], factors: Sequence[float | None], align_corners: bool
) -> ir.Value:
    for resize in _resizes(value, counts, factors):
        centres = resize.centres(dtype(value), align_corners)
        before, past = ops.cast(floor(centres), I64), sub(centres, floor(centres))
        taps = [
            resize.weighted(value, add(before, tap), _cubic_weight(absolute(sub(past, tap)), -0.75))
            for tap in (-1, 0, 1, 2)
        ]
        value = functools.reduce(add, taps)
    return value


@float_function
def antialiased(
    value: ir.Value,
    counts: Sequence[Size],
    factors: Sequence[float | None],
    align_corners: bool,
    is_cubic: bool,
) -> ir.Value:
    """Linear or cubic resizing whose kernel widens when it shrinks an axis."""
    radius = 2 if is_cubic else 1
    for resize in _resizes(value, counts, factors):
        if resize.new == resize.old:
            continue
        step = ops.cast(resize.step(dtype(value), align_corners), F64)
        width = maximum(step, 1)
        centres = mul(add(ops.cast(ops.iota([resize.new, 1], 0), F64), 0.5), step)
        first = maximum(ops.cast(add(sub(centres, mul(width, radius)), 0.5), I64), 0)
        widest = scope.quotient(resize.old, scope.larger(resize.new - 1, 1)) + 1
        places = add(first, creation.positions(scope.smaller(2 * radius * widest + 1, resize.old)))
        distance = absolute(div(add(sub(places, centres), 0.5), width))
        weights = _cubic_weight(distance, -0.5) if is_cubic else sub(1, distance)
        weights = where(logical_and(lt(distance, radius), lt(places, resize.old)), weights, 0)
        weights = ops.cast(div(weights, reductions.total(weights, 1, keepdims=True)), dtype(value))
        value = reductions.total(resize.weighted(value, places, weights), resize.axis + 1)
    return value
