"""Reads and writes at positions that are data. An index out of range fails the call."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import creation, reductions, scope, views
from oarlock.op_builders.arithmetic import (
    add,
    div,
    eq,
    floor_divide,
    logical_not,
    maximum,
    mul,
    sub,
    where,
)
from oarlock.op_builders.promotion import Operand, convert, shape_of
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.dtypes import BOOL, I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.reductions import identity
from oarlock_dialects.sizes import Size, format_shape
from oarlock_dialects.tensors import dtype, rank, shape

# For each axis of the indexed tensor, its indices or the axis that it follows.
Positions = list[ir.Value | int]


def _as_index(index: ir.Value) -> ir.Value:
    if dtype(index) == BOOL:
        raise CompileError("indexing by a mask gives a size that depends on the data; use where")
    if dtypes.is_inexact(dtype(index)):
        raise CompileError(f"indices must be integers, but are {dtype(index)}")
    return ops.cast(index, I64)


def _advanced(value: ir.Value, indices: Sequence[ir.Value | None]) -> tuple[list[Size], Positions]:
    """NumPy's rule: the indices' axes stand where they did if they are adjacent, or else first."""
    if len(indices) > rank(value):
        raise CompileError(f"{len(indices)} indices are too many for rank {rank(value)}")
    given = {axis: _as_index(index) for axis, index in enumerate(indices) if index is not None}
    common = views.broadcast_shapes(*map(shape, given.values()))
    start = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for axis, size in enumerate(shape(value)) if axis not in given]
    domain = [*others[:start], *common, *others[start:]]
    followed = iter([*range(start), *range(start + len(common), len(domain))])
    positions: Positions = []
    for axis in range(rank(value)):
        if axis in given:
            index = views.broadcast_to(given[axis], common)
            positions.append(ops.broadcast(index, domain, range(start, start + len(common))))
        else:
            positions.append(next(followed))
    return domain, positions


def index(value: ir.Value, indices: Sequence[ir.Value | None]) -> ir.Value:
    """`value[indices]`, with None for a whole axis. Negative indices count from the end."""
    return ops.gather(value, _advanced(value, indices)[1], wrap=True)


def take(value: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """Replaces one axis by the axes of the indices, none of which may be negative."""
    before = [None] * views.resolve_axis(axis, rank(value))
    return ops.gather(value, _advanced(value, [*before, indices])[1])


def index_select(value: ir.Value, axis: int, indices: ir.Value) -> ir.Value:
    if rank(value) == 0:
        return take(views.at_least_1d(value), views.reshape(indices, []), axis)
    return take(value, views.at_least_1d(indices), axis)


def _corner(value: ir.Value, counts: Sequence[Size], but: int | None = None) -> ir.Value:
    if rank(value) != len(counts):
        raise CompileError(
            f"indices of {format_shape(counts)} do not suit a tensor of rank {rank(value)}"
        )
    for axis, count in enumerate(counts):
        value = value if axis == but else views.narrow(value, axis, 0, count)
    return value


def take_along_axis(value: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """`torch.gather`: on the other axes the indices may be shorter than the tensor."""
    axis, listed = views.resolve_axis(axis, rank(value)), views.at_least_1d(_as_index(indices))
    if 0 in shape(indices):
        return ops.full(shape(indices), 0, dtype(value))
    source = _corner(views.at_least_1d(value), shape(listed), but=axis)
    positions = [listed if other == axis else other for other in range(rank(source))]
    return ops.reshape(ops.gather(source, positions), shape(indices))


def checked(condition: ir.Value) -> ir.Value:
    """A 0-d true. A false condition makes an index out of range, which fails the call."""
    failed = ops.cast(logical_not(views.reshape(condition, [])), I64)
    return take(ops.full([1], True, BOOL), failed, 0)


def one_hot(indices: ir.Value, classes: Size) -> ir.Value:
    every = creation.positions(classes)
    # Looking each index up checks its range.
    return ops.cast(eq(views.unsqueeze(take(every, indices, 0), -1), every), I64)


def _combine(
    combiner: str,
    base: ir.Value,
    updates: ir.Value,
    positions: Positions,
    include_base: bool = True,
    wrap: bool = False,
) -> ir.Value:
    """`combiner` is replace, sum, prod, max, min or mean."""
    if combiner == "mean":
        sums = _combine("sum", base, updates, positions, include_base, wrap)
        start = ops.full(shape(base), int(include_base), I64)
        counts = _combine("sum", start, ops.full(shape(updates), 1, I64), positions, wrap=wrap)
        return (div if dtypes.is_float(dtype(base)) else floor_divide)(
            sums, ops.cast(maximum(counts, 1), dtype(base))
        )
    if dtype(base) == BOOL:
        combiner = {"sum": "max", "prod": "min"}.get(combiner, combiner)
    if not include_base:
        neutral = ops.full_like(updates, identity(combiner, dtype(base)))
        base = ops.scatter("replace", base, neutral, positions, wrap)
    return ops.scatter(combiner, base, updates, positions, wrap)


def scatter_along_axis(
    base: ir.Value,
    axis: int,
    indices: ir.Value,
    updates: Operand,
    combiner: str = "replace",
    include_base: bool = True,
) -> ir.Value:
    """`torch.scatter`: the indices may be shorter than the base and than the updates."""
    if 0 in shape(indices):
        return base
    axis, indices = views.resolve_axis(axis, rank(base)), views.at_least_1d(_as_index(indices))
    target, domain = views.at_least_1d(base), shape(indices)
    if isinstance(updates, ir.Value) and rank(updates):
        updates = _corner(updates, domain)
    positions: Positions = [
        indices if other == axis else other if size == domain[other] else ops.iota(domain, other)
        for other, size in enumerate(shape(target))
    ]
    updates = convert(updates, dtype(base), domain)
    return ops.reshape(_combine(combiner, target, updates, positions, include_base), shape(base))


def scatter_slices(
    base: ir.Value,
    axis: int,
    indices: ir.Value,
    updates: Operand,
    combiner: str = "replace",
    include_base: bool = True,
    wrap: bool = False,
) -> ir.Value:
    """The inverse of `index_select`."""
    target, axis = views.at_least_1d(base), views.resolve_axis(axis, rank(base))
    domain, positions = _advanced(target, [*[None] * axis, views.at_least_1d(indices)])
    updates = convert(updates, dtype(base), domain)
    result = _combine(combiner, target, updates, positions, include_base, wrap)
    return ops.reshape(result, shape(base))


def index_put(
    base: ir.Value, indices: Sequence[ir.Value | None], updates: ir.Value, accumulate: bool = False
) -> ir.Value:
    """`base[indices] = updates`, or `+=` with every repeat of an index counted."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    updates = ops.cast(updates, dtype(base))
    if len(given) == 1 and dtype(given[0][1]) == BOOL:
        return _put_masked(base, *given[0], updates, accumulate)
    domain, positions = _advanced(base, indices)
    updates = views.broadcast_to(_without_leading_ones(updates), domain)
    return _combine("sum" if accumulate else "replace", base, updates, positions, wrap=True)


def _without_leading_ones(value: ir.Value) -> ir.Value:
    first = next((axis for axis, size in enumerate(shape(value)) if size != 1), rank(value))
    return ops.reshape(value, shape(value)[first:])


def _put_masked(
    base: ir.Value, axis: int, mask: ir.Value, updates: ir.Value, accumulate: bool
) -> ir.Value:
    updates, after = _without_leading_ones(updates), rank(base) - axis - rank(mask)
    if rank(updates) > after:
        raise CompileError(
            "the number of elements that a mask selects depends on the data; "
            "assign one value to all of them, or use where"
        )
    chosen = views.align(mask, axis, rank(base))
    return where(chosen, add(base, updates) if accumulate else updates, base)


def masked_scatter(base: ir.Value, mask: ir.Value, source: ir.Value) -> ir.Value:
    """Fills the masked places with the source's elements, in row-major order."""
    common = views.broadcast_shapes(shape(base), shape(mask))
    if 0 in shape(source):
        return views.broadcast_to(base, common)
    taken = reductions.cumsum(views.flatten(views.broadcast_to(mask, common)), 0)
    found = take(views.flatten(source), maximum(sub(taken, 1), 0), 0)
    return where(mask, ops.reshape(found, common), base)


def replace_slice(
    base: ir.Value,
    updates: Operand,
    axis: int,
    start: Size | None,
    stop: Size | None,
    step: int = 1,
) -> ir.Value:
    """A copy of `base` after `base[start:stop:step] = updates` along an axis."""
    axis, extent = views.resolve_axis(axis, rank(base)), views.length(base, axis)
    first, count = views.slice_bounds(extent, start, stop, step)
    if count == 0:
        return base
    piece = convert(updates, dtype(base), views.replaced(shape(base), axis, count))
    if step != 1:
        return scatter_slices(base, axis, add(mul(creation.positions(count), step), first), piece)
    before, _, after = views.split(base, [first, count, extent - first - count], axis)
    pieces = [part for part in (before, piece, after) if shape_of(part)[axis] != 0]
    return views.respell(creation.concatenate(pieces, axis), shape(base))


def replace_index(base: ir.Value, updates: ir.Value, axis: int, position: Size) -> ir.Value:
    """A copy of `base` after `base[position] = updates` along an axis."""
    old = views.select(base, axis, position)
    first = position + views.length(base, axis) if scope.is_negative(position) else position
    piece = views.unsqueeze(views.broadcast_to(updates, shape(old)), axis)
    return replace_slice(base, piece, axis, first, first + 1)


def flat_positions(extents: Sequence[Size]) -> ir.Value:
    """Each element's row-major offset."""
    return ops.reshape(creation.positions(sizes.product(extents)), extents)


def replace_view(base: ir.Value, updates: ir.Value, offsets: ir.Value) -> ir.Value:
    """A copy of `base` with updates at row-major offsets: any view of `flat_positions`."""
    updates = convert(updates, dtype(base), shape(offsets))
    return ops.reshape(ops.scatter("replace", views.flatten(base), updates, [offsets]), shape(base))


def strided_offsets(extents: Sequence[Size], strides: Sequence[Size], start: Size) -> ir.Value:
    offsets = ops.size(start, extents)
    for axis, stride in enumerate(strides):
        offsets = add(offsets, mul(ops.iota(extents, axis), stride))
    return offsets
