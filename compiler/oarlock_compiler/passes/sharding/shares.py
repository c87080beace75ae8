"""Builds what relates one device's share of a dimension to the whole of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mlir import ir

from oarlock_dialects import layouts, mesh, ops, sizes
from oarlock_dialects.dtypes import I64, Number
from oarlock_dialects.layouts import Layout, Run
from oarlock_dialects.mesh import device_count
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape


def _with_axis(value: ir.Value, axis: int, new: Sequence[Size], count: int = 1) -> ir.Value:
    """Reshapes `count` axes."""
    return ops.reshape(value, [*shape(value)[:axis], *new, *shape(value)[axis + count :]])


def _at(axis: int, item: Size, others: Sequence[Size]) -> list[Size]:
    return [*others[:axis], item, *others[axis + 1 :]]


def narrow(value: ir.Value, axis: int, start: Size, count: Size, step: int = 1) -> ir.Value:
    if (start, count, step) == (0, shape(value)[axis], 1):
        return value
    steps = [step if each == axis else 1 for each in range(rank(value))]
    return ops.slice(
        value, _at(axis, start, [0] * rank(value)), _at(axis, count, shape(value)), steps
    )


def widen(value: ir.Value, axis: int, low: Size, high: Size, fill: Number = 0) -> ir.Value:
    if (low, high) == (0, 0):
        return value
    zeros = [0] * rank(value)
    return ops.pad(value, _at(axis, low, zeros), _at(axis, high, zeros), fill)


def _padded_runs(value: ir.Value, axis: int, layout: Layout) -> ir.Value:
    value = _with_axis(value, axis, [run.size for run in layout])
    for number, run in enumerate(layout, axis):
        value = widen(value, number, 0, run.padded - run.size)
    return value


def _starts(run: Run) -> list[Size]:
    """Of a device's chunks."""
    place = mesh.position(run.axes)
    mirrored = 2 * device_count(run.axes) - 1 - place
    return [chunk * run.chunk for chunk in (place, mirrored)[: 1 + run.folded]]


def take_share(value: ir.Value, axis: int, layout: Layout) -> ir.Value:
    """Its padding is zeros."""
    value = _padded_runs(value, axis, layout)
    for number, run in enumerate(layout, axis):
        chunks = [narrow(value, number, start, run.chunk) for start in _starts(run)]
        value = ops.concat(chunks, number) if run.folded else chunks[0]
    return _with_axis(value, axis, [layouts.local_size(layout, 0)], len(layout))


def _turn_second_half(value: ir.Value, axis: int) -> ir.Value:
    """Of the axes `[2, devices]`. Doing it twice changes nothing."""
    devices = shape(value)[axis + 1]
    first, second = (narrow(value, axis, half, 1) for half in (0, 1))
    return ops.concat([first, narrow(second, axis + 1, devices - 1, devices, -1)], axis)


def _grid(layout: Layout) -> list[Size]:
    return [n for run in layout for n in (1 + run.folded, device_count(run.axes), run.chunk)]


def _devices_first(axis: int, layout: Layout, total: int) -> list[int]:
    devices = [axis + 3 * number + 1 for number in range(len(layout))]
    return [*devices, *(each for each in range(total) if each not in devices)]


def _turn_folds(grid: ir.Value, axis: int, layout: Layout) -> ir.Value:
    for number, run in enumerate(layout):
        grid = _turn_second_half(grid, axis + 3 * number) if run.folded else grid
    return grid


def stack_shares(value: ir.Value, axis: int, layout: Layout) -> ir.Value:
    """Every device's share, along a new first axis."""
    share = _at(axis, layouts.local_size(layout, 0), shape(value))
    grid = _with_axis(_padded_runs(value, axis, layout), axis, _grid(layout), len(layout))
    grid = ops.transpose(_turn_folds(grid, axis, layout), _devices_first(axis, layout, rank(grid)))
    return ops.reshape(grid, [device_count(layouts.axes_of(layout)), *share])


def join_shares(stacked: ir.Value, axis: int, layout: Layout) -> ir.Value:
    """The inverse of `stack_shares`."""
    share = shape(stacked)[1:]
    grid_shape = [*share[:axis], *_grid(layout), *share[axis + 1 :]]
    order = _devices_first(axis, layout, len(grid_shape))
    grid = ops.transpose(ops.reshape(stacked, [grid_shape[n] for n in order]), inverse(order))
    padded = [run.padded for run in layout]
    value = _with_axis(_turn_folds(grid, axis, layout), axis, padded, 3 * len(layout))
    for number, run in enumerate(layout, axis):
        value = narrow(value, number, 0, run.size)
    return _with_axis(value, axis, [sizes.product(run.size for run in layout)], len(layout))


def _places(layout: Layout) -> list[ir.Value]:
    """For each run, the position in it of each element of a device's share."""
    grid, places = [run.local for run in layout], []
    for number, run in enumerate(layout):
        index, (first, *second) = ops.iota([run.local], 0), _starts(run)
        offset = ops.size(first, [run.local])
        if second:
            is_first = ops.compare("lt", index, ops.size(run.chunk, [run.local]))
            offset = ops.select(is_first, offset, ops.size(second[0] - run.chunk, [run.local]))
        place = ops.broadcast(ops.elementwise("add", index, offset), grid, [number])
        places.append(ops.reshape(place, [sizes.product(grid)]))
    return places


def positions(layout: Layout, size: Size) -> ir.Value:
    """Where each element of a device's share lies in the dimension."""
    if not layout:
        return ops.iota([size], 0)
    result, *minor = _places(layout)
    for run, place in zip(layout[1:], minor, strict=True):
        scaled = ops.elementwise("mul", result, ops.size(run.size, shape(result)))
        result = ops.elementwise("add", scaled, place)
    return result


def is_real(layout: Layout) -> ir.Value:
    """Which elements of a device's share are not padding. The layout must have some."""
    inside = (
        ops.compare("lt", place, ops.size(run.size, shape(place)))
        for run, place in zip(layout, _places(layout), strict=True)
        if run.padded != run.size
    )
    return functools.reduce(functools.partial(ops.elementwise, "and"), inside)


def fill_padding(value: ir.Value, sharding: Sharding, fill: Number) -> ir.Value:
    for axis, layout in enumerate(sharding.dimensions):
        if layouts.is_padded(layout):
            real = ops.broadcast(is_real(layout), shape(value), [axis])
            value = ops.select(real, value, ops.full_like(value, fill))
    return value


def local_index(index: ir.Value, layout: Layout) -> tuple[ir.Value, ir.Value]:
    """Where a device's share has some positions of a dimension, and whether it has them at all."""

    def number(size: Size) -> ir.Value:
        return ops.size(size, shape(index))

    result, is_held = ops.full(shape(index), 0, I64), []
    for count, run in enumerate(layout, 1):
        place, stride = index, sizes.product(minor.size for minor in layout[count:])
        if stride != 1:
            place = ops.elementwise("div", place, number(stride))
        if count > 1:
            place = ops.elementwise("rem", place, number(run.size))
        first, *second = _starts(run)
        offset = ops.elementwise("sub", place, number(first))
        limit = number(run.chunk)
        if second:
            is_late = ops.compare("ge", place, number(second[0]))
            late = ops.elementwise("sub", place, number(second[0] - run.chunk))
            offset, limit = (
                ops.select(is_late, late, offset),
                ops.select(is_late, number(run.local), limit),
            )
        is_held += [ops.compare("ge", offset, number(0)), ops.compare("lt", offset, limit)]
        result = ops.elementwise("add", ops.elementwise("mul", result, number(run.local)), offset)
    return result, functools.reduce(functools.partial(ops.elementwise, "and"), is_held)
