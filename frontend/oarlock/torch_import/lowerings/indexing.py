"""ATen's reads and writes by position."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.functional import arithmetic, creation, indexing, ordering, reductions, scope, views
from oarlock.functional.promotion import Operand, Scalar
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import ops, sizes
from oarlock_dialects.dtypes import BOOL, I64
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, element_count, shape

_COMBINERS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}

lower("embedding", lambda table, ids, *_for_gradients: indexing.take(table, ids, 0))
lower("index.Tensor _unsafe_index.Tensor", indexing.index)
lower("index_select", indexing.index_select)
lower("gather", lambda value, axis, indices: indexing.take_along_axis(value, indices, axis))
lower("take", lambda value, indices: indexing.index(views.flatten(value), [indices]))
lower("one_hot", indexing.one_hot)
lower("index_put _unsafe_index_put", indexing.index_put)
lower("masked_scatter", indexing.masked_scatter)
lower("slice_scatter", indexing.replace_slice)
lower("select_scatter", indexing.replace_index)
lower("index_copy", indexing.scatter_slices)
lower(
    "index_fill.int_Scalar index_fill.int_Tensor",
    lambda base, axis, indices, fill: indexing.scatter_slices(base, axis, indices, fill, wrap=True),
)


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


@lowers("_assert_async _assert_async.msg")
def _assert_on_data(condition: ir.Value, _message: str = "") -> ir.Value:
    """A false condition becomes an index out of range, which is how a kernel can fail a call."""
    failed = ops.cast(arithmetic.logical_not(views.reshape(condition, [])), I64)
    return indexing.take(ops.full([1], True, BOOL), failed, 0)
