"""Functions along axes: reductions, running totals and sorting."""

from __future__ import annotations

from mlir import ir

from oarlock.op_builders import arithmetic, ordering, reductions, views
from oarlock.tensors.keyword_aliases import with_aliases
from oarlock.tensors.tensor import Axes, Data, Tensor, apply
from oarlock_dialects.dtypes import BOOL
from oarlock_dialects.errors import CompileError
from oarlock_dialects.tensors import dtype

sum, prod, mean, var, std = Tensor.sum, Tensor.prod, Tensor.mean, Tensor.var, Tensor.std
max, min, argmax, argmin = Tensor.max, Tensor.min, Tensor.argmax, Tensor.argmin
any, all = Tensor.any, Tensor.all


@with_aliases
def logsumexp(x: Data, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return apply("logsumexp", reductions.logsumexp, x, axis, keepdims)


@with_aliases
def cumsum(x: Data, /, axis: int | None = None) -> Tensor:
    """Without an axis, along the flattened tensor."""
    return apply("cumsum", reductions.cumsum, *_along(x, axis))


@with_aliases
def cumprod(x: Data, /, axis: int | None = None) -> Tensor:
    """Without an axis, along the flattened tensor."""
    return apply("cumprod", reductions.cumprod, *_along(x, axis))


def _along(x: Data, axis: int | None) -> tuple[Data, int]:
    return (apply("flatten", views.flatten, x), 0) if axis is None else (x, axis)


def _differences(value: ir.Value, order: int, axis: int) -> ir.Value:
    if not isinstance(order, int) or order < 0:
        raise CompileError(f"n must be an integer of at least 0, not {order!r}")
    subtract = arithmetic.ne if dtype(value) == BOOL else arithmetic.sub
    for _ in range(order):
        value = subtract(*(views.slice_axis(value, axis, *x) for x in ((1, None), (None, -1))))
    return value


@with_aliases
def diff(x: Data, /, n: int = 1, axis: int = -1) -> Tensor:
    return apply("diff", _differences, x, n, axis)


def _sorted(value: ir.Value, axis: int, descending: bool) -> ir.Value:
    return ordering.sort(value, axis, descending)[0]


@with_aliases
def sort(x: Data, /, axis: int = -1, *, descending: bool = False) -> Tensor:
    return apply("sort", _sorted, x, axis, descending)


@with_aliases
def argsort(x: Data, /, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Equal elements keep their order, and NaN is the largest value."""
    return apply("argsort", ordering.argsort, x, axis, descending)
