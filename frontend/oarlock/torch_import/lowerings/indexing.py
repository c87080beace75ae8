"""ATen's reads and writes by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir

from oarlock.importing import import_mode
from oarlock.op_builders import arithmetic, creation, indexing, ordering, reductions, scope, views
from oarlock.op_builders.promotion import Computed, Operand, Scalar
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.dtypes import BOOL, F64, I64
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, element_count, rank, shape

_COMBINERS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}

lower("index.Tensor _unsafe_index.Tensor", indexing.index)
lower("index_select", indexing.index_select)
lower("gather", lambda value, axis, indices: indexing.take_along_axis(value, indices, axis))
lower("take", lambda value, indices: indexing.index(views.flatten(value), [indices]))
lower("one_hot", indexing.one_hot)
lower("index_put _unsafe_index_put", indexing.index_put)
lower("masked_scatter", indexing.masked_scatter)
lower("slice_scatter", indexing.replace_slice)
lower("index_copy", indexing.scatter_slices)
lower(
    "index_fill.int_Scalar index_fill.int_Tensor",
    lambda base, axis, indices, fill: indexing.scatter_slices(base, axis, indices, fill, wrap=True),
)


@lowers("embedding")
def _embedding(
    table: ir.Value,
    ids: ir.Value,
    padding_id: int,
    scales_gradients: bool,
    _is_sparse: bool = False,
) -> ir.Value:
    """The padding's row gets no gradient. A scaled one is divided by how often its row is used."""
    rows = indexing.take(table, ids, 0)
    if not (import_mode.current().trains and dtypes.is_inexact(dtype(table))):
        return rows
    if scales_gradients:
        counts = indexing.scatter_slices(
            ops.full(shape(table)[:1], 0, I64), 0, views.flatten(ids), 1, "sum"
        )
        fixed, uses = ops.stop_gradient(rows), views.unsqueeze(indexing.take(counts, ids, 0), -1)
        rows = arithmetic.add(fixed, arithmetic.div(arithmetic.sub(rows, fixed), uses))
    if padding_id < 0:
        return rows
    is_padding = views.unsqueeze(arithmetic.eq(ids, padding_id), -1)
    return arithmetic.where(is_padding, ops.stop_gradient(rows), rows)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    base: ir.Value,
    axis: int,
    indices: ir.Value,
    updates: Operand,
    reduce: str = "replace",
    include_self: bool = True,
) -> ir.Value:
    combiner = _COMBINERS.get(reduce, reduce)
    return indexing.scatter_along_axis(base, axis, indices, updates, combiner, include_self)


lower("scatter_add", lambda base, axis, indices, x: _scatter(base, axis, indices, x, "sum"))


@lowers("index_add")
def _index_add(
    base: ir.Value, axis: int, indices: ir.Value, updates: ir.Value, alpha: Scalar
) -> ir.Value:
    scaled = updates if alpha == 1 else arithmetic.mul(updates, alpha)
    return indexing.scatter_slices(base, axis, indices, scaled, "sum")


@lowers("index_reduce")
def _index_reduce(
    base: ir.Value, axis: int, indices: ir.Value, updates: ir.Value, reduce: str, include_self: bool
) -> ir.Value:
    combiner = _COMBINERS.get(reduce, reduce)
    return indexing.scatter_slices(base, axis, indices, updates, combiner, include_self)


@lowers("diagonal_scatter")
def _diagonal_scatter(
    base: ir.Value, updates: ir.Value, offset: int, first: int, second: int
) -> ir.Value:
    offsets = views.diagonal(indexing.flat_positions(shape(base)), offset, first, second)
    return indexing.replace_view(base, updates, offsets)


def _strided(
    base: ir.Value, extents: Sequence[Size], strides: Sequence[Size], start: Size | None
) -> ir.Value:
    start = 0 if start is None else start
    reach = sizes.total((size - 1) * stride for size, stride in zip(extents, strides, strict=True))
    if 0 not in extents:
        problem = "the strides reach beyond the tensor"
        scope.require_at_most(start + reach + 1, element_count(base), problem)
    return indexing.strided_offsets(extents, strides, start)


lower(
    "as_strided as_strided_copy",
    lambda base, *layout: indexing.take(views.flatten(base), _strided(base, *layout), 0),
)
lower(
    "as_strided_scatter",
    lambda base, updates, *layout: indexing.replace_view(base, updates, _strided(base, *layout)),
)


@lowers("repeat_interleave.Tensor")
def _run_numbers(counts: ir.Value, output_size: Size) -> ir.Value:
    ends = reductions.cumsum(counts, 0)
    return ops.cast(
        ordering.searchsorted(ends, creation.positions(output_size), True), dtype(counts)
    )


@lowers("nonzero_static")
def _first_nonzeros(value: ir.Value, size: Size, fill_value: int) -> ir.Value:
    if 0 in shape(value) or rank(value) == 0:
        return ops.full([size, rank(value)], fill_value, I64)
    found = views.flatten(arithmetic.ne(value, 0))
    # The zeros, and what does not fit, go to a spare row.
    rows = arithmetic.where(found, arithmetic.sub(reductions.cumsum(found, 0), 1), size)
    axes = [views.flatten(ops.iota(shape(value), axis)) for axis in range(rank(value))]
    table = ops.full([size + 1, rank(value)], fill_value, I64)
    table = indexing.scatter_slices(
        table, 0, arithmetic.minimum(rows, size), creation.stack(axes, 1)
    )
    return views.narrow(table, 0, 0, size)


@lowers("put")
def _put(base: ir.Value, places: ir.Value, updates: ir.Value, accumulate: bool) -> ir.Value:
    flat, places, updates = map(views.flatten, (base, places, updates))
    return ops.reshape(indexing.index_put(flat, [places], updates, accumulate), shape(base))


@lowers("embedding_renorm")
def _renormalize(table: ir.Value, ids: ir.Value, most: float, order: float) -> ir.Value:
    """Shrinks those of the named rows whose norm is too large."""
    unused = ops.full([shape(table)[0], 1], False, BOOL)
    used = indexing.scatter_slices(unused, 0, views.flatten(ids), True, wrap=True)
    norms = ops.cast(reductions.vector_norm(table, order, 1, keepdims=True), F64)
    factors = ops.cast(
        arithmetic.div(most, arithmetic.add(norms, 1e-7)), dtypes.widened(dtype(table))
    )
    shrunk = ops.cast(arithmetic.mul(table, factors), dtype(table))
    return arithmetic.where(arithmetic.logical_and(used, arithmetic.gt(norms, most)), shrunk, table)


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: ir.Value,
    ids: ir.Value,
    starts: ir.Value,
    scales_gradients: bool,
    mode: int,
    _is_sparse: bool,
    factors: ir.Value | None,
    has_last_end: bool,
    padding_id: int | None = None,
) -> list[ir.Value | None]:
    """The other three results serve only the gradient."""
    count, width = shape(starts)[0] - int(has_last_end), shape(table)[1]
    rows = _embedding(table, ids, -1, scales_gradients)
    rows = rows if factors is None else arithmetic.mul(rows, views.unsqueeze(factors, 1))
    bags = arithmetic.sub(ordering.searchsorted(starts, creation.positions(shape(ids)[0]), True), 1)
    if padding_id is not None:
        bags = arithmetic.masked_fill(bags, arithmetic.eq(ids, padding_id), count)
    # What belongs to no bag goes to a spare one.
    empty, combiner = ops.full([count + 1, width], 0, dtype(table)), ("sum", "mean", "max")[mode]
    filled = indexing.scatter_slices(empty, 0, bags, rows, combiner, include_base=mode == 0)
    return [views.narrow(filled, 0, 0, count), None, None, None]


@lowers("embedding_bag embedding_bag.padding_idx")
def _public_embedding_bag(table: ir.Value, *arguments: Any) -> list[ir.Value | None]:
    """Here a negative padding id counts from the end. To the private ops, it means none."""
    if len(arguments) == 8 and arguments[-1] is not None and arguments[-1] < 0:
        arguments = (*arguments[:-1], arguments[-1] + shape(table)[0])
    return _embedding_bag(table, *arguments)


@lowers("select.int select_copy.int")
def _select(value: ir.Value, axis: int, position: Size | Computed) -> ir.Value:
    if not isinstance(position, Computed):
        return views.select(value, axis, position)
    return indexing.index(value, [*[None] * views.resolve_axis(axis, rank(value)), position.value])


@lowers("select_scatter")
def _select_scatter(
    base: ir.Value, updates: ir.Value, axis: int, position: Size | Computed
) -> ir.Value:
    if not isinstance(position, Computed):
        return indexing.replace_index(base, updates, axis, position)
    return indexing.scatter_slices(
        base, axis, position.value, views.unsqueeze(updates, axis), wrap=True
    )
