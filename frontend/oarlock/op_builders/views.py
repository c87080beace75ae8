"""Reshaping, reordering, broadcasting and slicing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import scope
from oarlock_dialects import ops, sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Shape, Size, format_shape
from oarlock_dialects.tensors import element_count, rank, shape

# One axis, several, or None for all.
Axes = int | Sequence[int] | None


def resolve_axis(axis: int, count: int) -> int:
    """An axis counted from 0. A 0-d tensor accepts 0 and -1."""
    bound = max(count, 1)
    if not isinstance(axis, int) or not -bound <= axis < bound:
        raise CompileError(f"axis {axis} is out of range for a tensor of rank {count}")
    return axis % bound


def resolve_axes(axes: Axes, count: int) -> list[int]:
    """Distinct axes counted from 0, in the given order. A 0-d tensor has none."""
    if axes is None:
        return list(range(count))
    listed = [axes] if isinstance(axes, int) else list(axes)
    resolved = [resolve_axis(axis, count) for axis in listed]
    if len(set(resolved)) < len(resolved):
        raise CompileError(f"the axes {listed} name an axis twice")
    return resolved if count else []


def length(value: ir.Value, axis: int) -> Size:
    return (shape(value) or (1,))[resolve_axis(axis, rank(value))]


def replaced(entries: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    return [*entries[:axis], *new, *entries[axis + 1 :]]


def at_least_1d(value: ir.Value) -> ir.Value:
    return ops.reshape(value, shape(value) or [1])


def respell(value: ir.Value, new_shape: Sequence[Size]) -> ir.Value:
    """The same tensor, with sizes that are equal to its own but may be written differently."""
    if shape(value) == tuple(new_shape):
        return value
    problem = f"expected the shape {format_shape(new_shape)}, but got {format_shape(shape(value))}"
    if rank(value) != len(new_shape):
        raise CompileError(problem)
    for old, new in zip(shape(value), new_shape, strict=True):
        scope.require_equal(old, new, problem)
    return ops.slice(value, [0] * rank(value), new_shape)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """Only a static 1 stretches, never a dynamic size."""
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in column if size != 1] or [1]
        for other in others:
            if other != first:
                listed = " and ".join(map(format_shape, shapes))
                scope.require_equal(first, other, f"the shapes {listed} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


def broadcast_to(value: ir.Value, new_shape: Sequence[Size]) -> ir.Value:
    """A size of -1 keeps the axis as it is."""
    added = len(new_shape) - rank(value)
    if added < 0:
        raise CompileError(
            f"{format_shape(shape(value))} does not broadcast to {format_shape(new_shape)}"
        )
    pairs = list(zip(shape(value), new_shape[added:], strict=True))
    target = [*new_shape[:added], *(old if new == -1 else new for old, new in pairs)]
    value = respell(value, [old if old == 1 or new == -1 else new for old, new in pairs])
    return ops.broadcast(value, target, range(added, len(target)))


def reshape(value: ir.Value, new_shape: Sequence[Size]) -> ir.Value:
    """One size may be -1, for whatever remains."""
    count, target = element_count(value), list(new_shape)
    problem = f"{format_shape(shape(value))} cannot be reshaped to {format_shape(new_shape)}"
    if -1 in target:
        known = sizes.product(size for size in target if size != -1)
        if known == 0 or target.count(-1) > 1:
            raise CompileError(problem)
        target[target.index(-1)] = scope.quotient(count, known)
    if (wanted := sizes.product(target)) != count:
        scope.require_equal(count, wanted, problem)
        value = respell(ops.reshape(value, [count]), [wanted])
    return ops.reshape(value, target)


def flatten(value: ir.Value, first: int = 0, last: int = -1) -> ir.Value:
    first, last = (resolve_axis(axis, rank(value)) for axis in (first, last))
    if first > last:
        raise CompileError(f"cannot flatten from axis {first} back to axis {last}")
    old = shape(value)
    return ops.reshape(
        value, [*old[:first], sizes.product(old[first : last + 1]), *old[last + 1 :]]
    )


def unflatten(value: ir.Value, axis: int, parts: Sequence[Size]) -> ir.Value:
    axis = resolve_axis(axis, rank(value))
    known = sizes.product(part for part in parts if part != -1)
    parts = [scope.quotient(length(value, axis), known) if part == -1 else part for part in parts]
    return reshape(value, replaced(shape(value), axis, *parts))


def unsqueeze(value: ir.Value, axis: int) -> ir.Value:
    axis = resolve_axis(axis, rank(value) + 1)
    return ops.reshape(value, [*shape(value)[:axis], 1, *shape(value)[axis:]])


def squeeze(value: ir.Value, axes: Axes = None) -> ir.Value:
    """Drops those of the axes whose size is a static 1."""
    chosen = resolve_axes(axes, rank(value))
    kept = [size for axis, size in enumerate(shape(value)) if size != 1 or axis not in chosen]
    return ops.reshape(value, kept)


def align(vector: ir.Value, axis: int, count: int) -> ir.Value:
    """Appends axes of size 1, so that the first axis broadcasts onto `axis` of `count` axes."""
    return ops.reshape(vector, [*shape(vector), *[1] * (count - axis - rank(vector))])


def permute(value: ir.Value, order: Sequence[int]) -> ir.Value:
    return ops.transpose(value, resolve_axes(order, rank(value)))


def swap_axes(value: ir.Value, first: int, second: int) -> ir.Value:
    first, second = (resolve_axis(axis, rank(value)) for axis in (first, second))
    swaps = {first: second, second: first}
    return ops.transpose(value, [swaps.get(axis, axis) for axis in range(rank(value))])


def move_axes(value: ir.Value, sources: Axes, destinations: Axes) -> ir.Value:
    sources, destinations = (resolve_axes(axes, rank(value)) for axes in (sources, destinations))
    if len(sources) != len(destinations):
        raise CompileError(f"cannot move the axes {sources} to {destinations}")
    order = [axis for axis in range(rank(value)) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return ops.transpose(value, order)


def _take(value: ir.Value, axis: int, start: Size, count: Size, step: int = 1) -> ir.Value:
    if (start, count, step) == (0, shape(value)[axis], 1):
        return value
    steps = [step if other == axis else 1 for other in range(rank(value))]
    starts = replaced([0] * rank(value), axis, start)
    return ops.slice(value, starts, replaced(shape(value), axis, count), steps)


def _real_axis(value: ir.Value, axis: int) -> int:
    if rank(value) == 0:
        raise CompileError("a 0-d tensor cannot be indexed")
    return resolve_axis(axis, rank(value))


def slice_bounds(
    extent: Size, start: Size | None, stop: Size | None, step: int
) -> tuple[Size, Size]:
    """The first position and the count of a Python slice with a positive step."""

    def clamp(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        if isinstance(position, int) and abs(position) >= 2**62:
            return extent if position > 0 else 0
        if scope.is_negative(position):
            return scope.larger(position + extent, 0)
        return scope.smaller(position, extent)

    if scope.static(step, "the step of a slice") < 1:
        raise CompileError(f"the step of a slice must be positive, but is {step}")
    first = clamp(start, 0)
    return first, scope.quotient(scope.larger(clamp(stop, extent) - first, 0) + step - 1, step)


def slice_axis(
    value: ir.Value, axis: int, start: Size | None, stop: Size | None, step: int = 1
) -> ir.Value:
    axis = _real_axis(value, axis)
    return _take(value, axis, *slice_bounds(shape(value)[axis], start, stop, step), step)


def narrow(value: ir.Value, axis: int, start: Size, count: Size) -> ir.Value:
    """Unlike a slice, it must lie within the axis."""
    axis = _real_axis(value, axis)
    extent = shape(value)[axis]
    problem = f"{count} element(s) from index {start} are out of range for size {extent}"
    start = start + extent if scope.is_negative(start) else start
    for low, high in ((0, start), (0, count), (start + count, extent)):
        scope.require_at_most(low, high, problem)
    return _take(value, axis, start, count)


def select(value: ir.Value, axis: int, index: Size) -> ir.Value:
    return squeeze(narrow(value, axis, index, 1), axis)


def flip(value: ir.Value, axes: Axes) -> ir.Value:
    for axis in resolve_axes(axes, rank(value)):
        if (extent := shape(value)[axis]) not in (0, 1):
            value = _take(value, axis, extent - 1, extent, -1)
    return value


def split(value: ir.Value, counts: Size | Sequence[Size], axis: int = 0) -> list[ir.Value]:
    """Pieces of the given sizes, or of one size with the remainder in the last."""
    extent = length(value, axis)
    if not isinstance(counts, Sequence):
        whole = scope.larger(scope.quotient(extent + counts - 1, counts), 1) if extent != 0 else 1
        pieces = scope.builder().ranges.example(whole)
        scope.require_equal(whole, pieces, "the number of pieces changes")
        counts = [*[counts] * (pieces - 1), extent - counts * (pieces - 1)]
    problem = f"pieces of {format_shape(counts)} do not make up an axis of size {extent}"
    scope.require_equal(sizes.total(counts), extent, problem)
    starts = itertools.accumulate(counts, initial=0)
    return [narrow(value, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def chunk(value: ir.Value, pieces: int, axis: int = 0) -> list[ir.Value]:
    extent = length(value, axis)
    if extent == 0:
        return [value] * pieces
    return split(value, scope.quotient(extent + pieces - 1, pieces), axis)


def unbind(value: ir.Value, axis: int = 0) -> list[ir.Value]:
    count = scope.static(length(value, axis), "the size of an axis that is taken apart")
    return [select(value, axis, index) for index in range(count)]


def _repeat(value: ir.Value, counts: Sequence[Size], each: bool) -> ir.Value:
    """Repeats each element, or else the whole, along every axis."""
    spread: list[Size] = []
    axes = []
    for size, count in zip(shape(value), counts, strict=True):
        axes.append(len(spread) + (count != 1 and not each))
        spread += [size] if count == 1 else [size, count] if each else [count, size]
    merged = [size * count for size, count in zip(shape(value), counts, strict=True)]
    return ops.reshape(ops.broadcast(value, spread, axes), merged)


def tile(value: ir.Value, counts: Sequence[Size]) -> ir.Value:
    value = ops.reshape(value, [*[1] * (len(counts) - rank(value)), *shape(value)])
    return _repeat(value, [*[1] * (rank(value) - len(counts)), *counts], each=False)


def repeat_each(value: ir.Value, count: Size, axis: int | None = None) -> ir.Value:
    value, axis = (flatten(value), 0) if axis is None else (value, _real_axis(value, axis))
    return _repeat(value, replaced([1] * rank(value), axis, count), each=True)


def unfold(value: ir.Value, axis: int, window: int, step: int) -> ir.Value:
    """Sliding windows along an axis, with the positions within a window as a new last axis."""
    if rank(value) == 0:
        return narrow(at_least_1d(value), 0, 0, window)
    axis, extent = resolve_axis(axis, rank(value)), length(value, axis)
    scope.require_at_most(window, extent, f"a window of {window} exceeds an axis of size {extent}")
    if scope.static(window, "the size of a window") == 0:
        counts = replaced(shape(value), axis, extent // step + 1)
        return ops.reshape(narrow(value, axis, 0, 0), [*counts, 0])
    return ops.windows(value, [axis], [window], [scope.static(step, "a window's step")], [1])


def diagonal(value: ir.Value, offset: int = 0, first: int = 0, second: int = 1) -> ir.Value:
    value = move_axes(value, [first, second], [-2, -1])
    rows, columns = shape(value)[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    count = scope.larger(scope.smaller(rows - row, columns - column), 0)
    if isinstance(columns, int):
        start = 0 if count == 0 else row * columns + column
        return _take(flatten(value, -2), rank(value) - 2, start, count, columns + 1)
    domain = [*shape(value)[:-2], count]
    steps = ops.iota(domain, len(domain) - 1)
    indices = [ops.elementwise("add", steps, ops.full_like(steps, by)) for by in (row, column)]
    return ops.gather(value, [*range(len(domain) - 1), *indices])
