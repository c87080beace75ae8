"""ATen's reductions, running totals and sorts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.op_builders import arithmetic, indexing, ordering, reductions, scope, views
from oarlock.op_builders.promotion import Operand, convert, result_type
from oarlock.op_builders.views import Axes
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import dtypes, ops, tensors
from oarlock_dialects.dtypes import DType

Reduction = Callable[[ir.Value, Axes, bool], ir.Value]


def _axes(axes: Axes) -> Axes:
    """To most of ATen, an empty list of axes means all of them."""
    return None if isinstance(axes, Sequence) and not axes else axes


def _as(value: ir.Value, dtype: DType | None) -> ir.Value:
    return value if dtype is None else ops.cast(value, dtype)


@lowers("sum sum.dim_IntList")
def _sum(
    value: ir.Value, axes: Axes = None, keep: bool = False, *, dtype: DType | None
) -> ir.Value:
    return reductions.total(value, _axes(axes), keep, dtype)


@lowers("prod prod.dim_int")
def _prod(
    value: ir.Value, axes: Axes = None, keep: bool = False, *, dtype: DType | None
) -> ir.Value:
    return reductions.product(value, axes, keep, dtype)


@lowers("mean mean.dim")
def _mean(
    value: ir.Value, axes: Axes = None, keep: bool = False, *, dtype: DType | None
) -> ir.Value:
    result = reductions.mean(
        _as(value, None if dtype is None else dtypes.widened(dtype)), _axes(axes), keep
    )
    return _as(result, dtype)


def _spread(name: str, measure: Callable[..., ir.Value], with_mean: bool) -> None:
    def corrected(
        value: ir.Value, axes: Axes, correction: float | None, keepdim: bool
    ) -> ir.Value | tuple[ir.Value, ir.Value]:
        result = measure(value, _axes(axes), keepdim, 1 if correction is None else correction)
        return (result, reductions.mean(value, _axes(axes), keepdim)) if with_mean else result

    lower(name, lambda value, unbiased: corrected(value, None, unbiased, False))
    lower(f"{name}.dim {name}.correction", corrected)


_spread("var", reductions.variance, with_mean=False)
_spread("std", reductions.deviation, with_mean=False)
_spread("var_mean", reductions.variance, with_mean=True)
_spread("std_mean", reductions.deviation, with_mean=True)


def _extremes(name: str) -> None:
    extreme = functools.partial(reductions.extreme, name)
    position = functools.partial(reductions.arg_extreme, name)
    lower(name, extreme)
    lower(f"a{name}", lambda value, axes, keep: extreme(value, _axes(axes), keep))
    lower(f"arg{name}", position)
    lower(f"{name}.dim", lambda *arguments: (extreme(*arguments), position(*arguments)))
    lower(f"cum{name}", functools.partial(reductions.running_extreme, name))


_extremes("max")
_extremes("min")


def _truth(
    reduction: Reduction, value: ir.Value, axes: Axes = None, keep: bool = False
) -> ir.Value:
    """For historical reasons uint8 stays uint8."""
    kind = tensors.dtype(value)
    return _as(reduction(value, axes, keep), kind if kind.name == "uint8" else None)


lower("any any.dim any.dims", functools.partial(_truth, reductions.any_true))
lower("all all.dim all.dims", functools.partial(_truth, reductions.all_true))
lower("logsumexp", lambda value, axes, keep: reductions.logsumexp(value, _axes(axes), keep))
lower("logcumsumexp", reductions.logcumsumexp)
lower("cumsum", lambda value, axis, dtype: reductions.cumsum(value, axis, dtype))
lower("cumprod", lambda value, axis, dtype: reductions.cumprod(value, axis, dtype))


@lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _norm(
    value: ir.Value,
    order: float | None,
    axes: Axes = None,
    keep: bool = False,
    dtype: DType | None = None,
) -> ir.Value:
    return reductions.vector_norm(
        _as(value, dtype), 2 if order is None else order, _axes(axes), keep
    )


@lowers("cdist _cdist_forward")
def _distances(
    left: ir.Value, right: ir.Value, order: float, _method: int | None = None
) -> ir.Value:
    offsets = arithmetic.sub(views.unsqueeze(left, -2), views.unsqueeze(right, -3))
    return reductions.vector_norm(offsets, order, -1)


@lowers("pdist _pdist_forward")
def _pair_distances(points: ir.Value, order: float) -> ir.Value:
    count = scope.static(tensors.shape(points)[0], "the number of points")
    pairs = map(scope.builder().constant, np.triu_indices(count, 1))
    offsets = arithmetic.sub(*(indexing.take(points, ends, 0) for ends in pairs))
    return reductions.vector_norm(offsets, order, -1)


def _own_range(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """If all the elements are equal, it reaches 1 further each way."""
    low, high = (
        ops.elementwise("finite", reductions.extreme(end, value)) for end in ("min", "max")
    )
    margin = arithmetic.eq(low, high)
    return arithmetic.sub(low, margin), arithmetic.add(high, margin)


@lowers("histc")
def _histogram(value: ir.Value, bins: int, low: Any, high: Any) -> ir.Value:
    flat = views.flatten(value)
    low, high = _own_range(flat) if low == high and tensors.shape(flat) != (0,) else (low, high)
    width = high - low if isinstance(low, int | float) else arithmetic.sub(high, low)
    place = arithmetic.div(arithmetic.mul(arithmetic.sub(flat, low), bins), width)
    inside = arithmetic.logical_and(arithmetic.ge(flat, low), arithmetic.le(flat, high))
    chosen = arithmetic.where(inside, arithmetic.minimum(ops.cast(place, dtypes.I64), bins - 1), 0)
    counts = indexing.scatter_slices(ops.full([bins], 0, dtypes.I64), 0, chosen, inside, "sum")
    return ops.cast(counts, tensors.dtype(value))


lower("sort", ordering.sort)
lower("sort.stable", lambda value, dim, descending: ordering.sort(value, dim, descending))
lower("argsort", ordering.argsort)
lower("argsort.stable", lambda value, dim, descending: ordering.argsort(value, dim, descending))
lower("topk", ordering.topk)
lower("kthvalue", ordering.kth_smallest)
lower("mode", ordering.mode)
lower("median.dim", ordering.median)
lower("median", lambda value: ordering.median(views.flatten(value), 0)[0])
lower("nanmedian.dim", ordering.nanmedian)
lower("nanmedian", lambda value: ordering.nanmedian(views.flatten(value), 0)[0])


def _quantile(
    skips_nan: bool,
    value: ir.Value,
    shares: Operand,
    axis: int | None,
    keep: bool,
    interpolation: str,
) -> ir.Value:
    shares = convert(shares, tensors.dtype(value))
    source, along = (views.flatten(value), 0) if axis is None else (value, axis)
    found = ordering.quantile(source, views.at_least_1d(shares), along, interpolation, skips_nan)
    gone = views.resolve_axes(axis, tensors.rank(value))
    sizes = enumerate(tensors.shape(value))
    kept = [1 if other in gone else size for other, size in sizes if keep or other not in gone]
    return ops.reshape(views.move_axes(found, -1, 0), [*tensors.shape(shares), *kept])


lower("quantile quantile.scalar", functools.partial(_quantile, False))
lower("nanquantile nanquantile.scalar", functools.partial(_quantile, True))


@lowers("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    ordered: ir.Value,
    values: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: ir.Value | None = None,
) -> ir.Value:
    ordered = ordered if sorter is None else indexing.take_along_axis(ordered, sorter, -1)
    values = convert(values, result_type(ordered, values))
    found = ordering.searchsorted(ordered, values, right or side == "right")
    return _as(found, dtypes.I32 if out_int32 else None)


lower(
    "bucketize.Tensor bucketize.Scalar",
    lambda values, ordered, out_int32, right: _searchsorted(ordered, values, out_int32, right),
)
