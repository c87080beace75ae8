"""Pooling over the last axes of a tensor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock.op_builders import creation, indexing, reductions, scope, views
from oarlock.op_builders.arithmetic import (
    add,
    clamp,
    div,
    eq,
    floor_divide,
    ge,
    isnan,
    logical_and,
    lt,
    minimum,
    mul,
    sub,
    trunc_divide,
    where,
)
from oarlock.op_builders.convolution import PerAxis, per_axis
from oarlock.op_builders.promotion import Operand, float_function, widen
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.dtypes import I64, Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape


@dataclass(frozen=True)
class Window:
    """How windows slide along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int
    # A last window that overhangs the padding is kept, if it starts before the padding.
    ceil_mode: bool

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: Size) -> Size:
        room = extent + 2 * self.padding - self.span + (self.stride - 1) * self.ceil_mode
        scope.require_at_most(0, room, f"a window of {self.span} exceeds a size of {extent}")
        count = room // self.stride + 1
        started = sizes.ceil_div(extent + self.padding, self.stride)
        return scope.smaller(count, started) if self.ceil_mode else count

    def padding_after(self, extent: Size) -> Size:
        if not self.ceil_mode:
            return self.padding
        end = (self.count(extent) - 1) * self.stride + self.span - self.padding
        return scope.larger(end - extent, 0)

    def clipped(self, extent: Size) -> Window:
        """A lone window that overhangs the padding, without the part that holds nothing."""
        padded = extent + 2 * self.padding
        if not (self.ceil_mode and isinstance(padded, int) and 0 < padded < self.span):
            return self
        return dataclasses.replace(self, size=-(-padded // self.dilation), stride=padded)

    def covered(self, extent: Size, with_padding: bool) -> Operand:
        """How many elements each window holds."""
        if not self.ceil_mode and (with_padding or not self.padding):
            return self.size
        margin = self.padding if with_padding else 0
        starts = sub(mul(creation.positions(self.count(extent)), self.stride), self.padding)
        return sub(minimum(add(starts, self.size), extent + margin), clamp(starts, -margin))


def windows(
    count: int,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> list[Window]:
    """The geometry of `count` axes. Without a stride, windows abut."""
    settings = {"window": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    columns = [per_axis(setting, count, name) for name, setting in settings.items()]
    if min(*columns[0], *columns[1], *columns[3]) < 1:
        raise CompileError("the window, the stride and the dilation must be positive")
    return [Window(a, b, c, d, ceil_mode) for a, b, c, d in zip(*columns, strict=True)]


def _first_pooled(value: ir.Value, count: int) -> int:
    if rank(value) < count:
        raise CompileError(f"cannot pool {count} axes of a tensor of rank {rank(value)}")
    return rank(value) - count


def slide(value: ir.Value, geometry: Sequence[Window], fill: Number) -> ir.Value:
    """`[outer..., space...]` as `[outer..., windows..., positions within a window...]`."""
    first = _first_pooled(value, len(geometry))
    axes = list(zip(geometry, shape(value)[first:], strict=True))
    counts = [window.count(extent) for window, extent in axes]
    axes = [(window.clipped(extent), extent) for window, extent in axes]
    low = [*[0] * first, *(window.padding for window in geometry)]
    high = [*[0] * first, *(window.padding_after(extent) for window, extent in axes)]
    padded = ops.pad(value, low, high, fill) if any(n != 0 for n in (*low, *high)) else value
    within, strides, dilations = zip(
        *((w.size, w.stride, w.dilation) for w, _ in axes), strict=True
    )
    result = ops.windows(padded, range(first, rank(value)), within, strides, dilations)
    return views.respell(result, [*shape(value)[:first], *counts, *within])


def max_pool(value: ir.Value, geometry: Sequence[Window]) -> ir.Value:
    patches = slide(value, geometry, dtypes.value_range(dtype(value))[0])
    return ops.reduce("max", patches, range(rank(value), rank(patches)))


def _peak_offsets(patches: ir.Value, offsets: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The last NaN of each window, or else its first maximum. Padding has the offset -1."""
    peaks = reductions.extreme("max", patches, axes, keepdims=True)
    attained = logical_and(eq(patches, peaks), ge(offsets, 0))
    first = reductions.extreme("min", where(attained, offsets, dtypes.value_range(I64)[1]), axes)
    last_nan = reductions.extreme("max", where(isnan(patches), offsets, -1), axes)
    return where(ge(last_nan, 0), last_nan, first)


def max_pool_offsets(value: ir.Value, geometry: Sequence[Window]) -> ir.Value:
    """Where each maximum lies, as a row-major offset within the pooled axes."""
    patches = slide(value, geometry, dtypes.value_range(dtype(value))[0])
    offsets = slide(indexing.flat_positions(shape(value)[-len(geometry) :]), geometry, -1)
    return _peak_offsets(patches, offsets, range(-len(geometry), 0))


def average_pool(
    value: ir.Value,
    geometry: Sequence[Window],
    count_padding: bool = True,
    divisor: int | None = None,
) -> ir.Value:
    patches = slide(widen(value), geometry, 0)
    sums = ops.reduce("sum", patches, range(rank(value), rank(patches)))
    counts: list[Operand] = []
    for axis, window in enumerate(geometry):
        covered = window.covered(shape(value)[axis - len(geometry)], count_padding)
        is_tensor = isinstance(covered, ir.Value)
        counts.append(views.align(covered, axis, len(geometry)) if is_tensor else covered)
    divide = div if dtypes.is_float(dtype(value)) else trunc_divide
    return ops.cast(divide(sums, divisor or functools.reduce(mul, counts)), dtype(value))


def adaptive_bounds(index: ir.Value, extent: Size, count: Size) -> tuple[ir.Value, ir.Value]:
    """Where these of `count` windows start and end."""
    scaled = mul(index, extent)
    return floor_divide(scaled, count), floor_divide(add(scaled, extent + count - 1), count)


def _adaptive_windows(value: ir.Value, axis: int, count: Size) -> tuple[ir.Value, ir.Value | None]:
    """Splits an axis into windows and the positions within them.

    If windows differ in size, the short ones repeat their last element. A mask of the positions
    that are no repeats is then returned too.
    """
    extent = shape(value)[axis]
    scope.require_at_most(1, extent, "an empty axis cannot be pooled")
    even = scope.quotient(extent, count) if count != 0 else 1
    if even * count == extent:
        return views.unflatten(value, axis, [count, even]), None
    starts, ends = adaptive_bounds(ops.iota([count, 1], 0), extent, count)
    places = add(starts, creation.positions(scope.smaller(even + 2, extent)))
    return indexing.take(value, minimum(places, sub(ends, 1)), axis), lt(places, ends)


def _adaptive_patches(
    value: ir.Value, counts: Sequence[Size]
) -> tuple[ir.Value, ir.Value | None, range]:
    """The windows of every axis, their mask if they need one, and the axes within a window."""
    first, mask = _first_pooled(value, len(counts)), None
    for number, count in enumerate(counts):
        value, real = _adaptive_windows(value, first + 2 * number, count)
        if real is not None:
            real = views.align(real, 2 * number, 2 * len(counts))
            mask = real if mask is None else logical_and(mask, real)
    return value, mask, range(1 - 2 * len(counts), 0, 2)


@float_function
def adaptive_average_pool(value: ir.Value, counts: Sequence[Size]) -> ir.Value:
    if all(count == 1 for count in counts):
        return reductions.mean(value, range(-len(counts), 0), keepdims=True)
    patches, mask, axes = _adaptive_patches(value, counts)
    if mask is None:
        return reductions.mean(patches, axes)
    mask = views.broadcast_to(mask, shape(patches)[-2 * len(counts) :])
    return div(reductions.total(where(mask, patches, 0), axes), reductions.total(mask, axes))


def adaptive_max_pool(value: ir.Value, counts: Sequence[Size]) -> tuple[ir.Value, ir.Value]:
    """The maxima, and their offsets as in `max_pool_offsets`."""
    patches, _, axes = _adaptive_patches(value, counts)
    offsets, _, _ = _adaptive_patches(indexing.flat_positions(shape(value)[-len(counts) :]), counts)
    return reductions.extreme("max", patches, axes), _peak_offsets(patches, offsets, axes)
