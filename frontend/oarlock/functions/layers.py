"""The functions that neural networks are made of."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from mlir import ir

from oarlock.functions.creation import as_data
from oarlock.op_builders import (
    arithmetic,
    convolution,
    indexing,
    normalization,
    pooling,
    reductions,
    views,
)
from oarlock.op_builders import attention as attending
from oarlock.op_builders.convolution import PerAxis
from oarlock.op_builders.promotion import float_function
from oarlock.tensors import recording
from oarlock.tensors.keyword_aliases import with_aliases
from oarlock.tensors.routines import Builder
from oarlock.tensors.tensor import Axes, Data, Tensor, apply, apply_all
from oarlock_dialects import dtypes, ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.tensors import dtype, rank, shape


@with_aliases
def softmax(x: Data, /, axis: int = -1) -> Tensor:
    return apply("softmax", normalization.softmax, x, axis)


@with_aliases
def log_softmax(x: Data, /, axis: int = -1) -> Tensor:
    return apply("log_softmax", normalization.log_softmax, x, axis)


@with_aliases
def layer_norm(
    x: Data,
    /,
    weight: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Tensor:
    return apply("layer_norm", normalization.layer_norm, x, axis, weight, bias, eps)


@with_aliases
def rms_norm(
    x: Data, /, weight: Data | None = None, *, axis: Axes = -1, eps: float = 1e-6
) -> Tensor:
    return apply("rms_norm", normalization.rms_norm, x, axis, weight, eps)


def conv(
    x: Data,
    /,
    weight: Data,
    bias: Data | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`[batch, channels, space...]` by a weight of `[features, channels / groups, window...]`."""
    geometry = (stride, padding, dilation, groups)
    return apply("conv", convolution.convolve, x, weight, bias, *geometry, tensor_count=2)


def max_pool(
    x: Data, /, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Tensor:
    """Over the spatial axes of `[batch, channels, space...]`."""
    return _pool("max_pool", pooling.max_pool, x, kernel_size, stride, padding)


def avg_pool(
    x: Data, /, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Tensor:
    """Over the spatial axes of `[batch, channels, space...]`. The padding's zeros count."""
    return _pool("avg_pool", pooling.average_pool, x, kernel_size, stride, padding)


def _pool(name: str, build: Builder, x: Data, *geometry: Any) -> Tensor:
    if x.ndim < 3:
        recording.refuse(name, f"expected [batch, channels, space...], but got rank {x.ndim}")
    return apply(name, _pooled, x, build, geometry)


def _pooled(value: ir.Value, build: Builder, geometry: Sequence[Any]) -> ir.Value:
    return build(value, pooling.windows(rank(value) - 2, *geometry))


@with_aliases
def cross_entropy(
    logits: Data,
    labels: Data,
    /,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The classes lie along `axis`. `labels` are integers without that axis, or probabilities.

    `reduction` is "mean", over the labels that are not ignored, "sum" or "none".
    """
    settings = (axis, ignore_index, reduction)
    return apply("cross_entropy", _cross_entropy, logits, labels, *settings, tensor_count=2)


@float_function
def _cross_entropy(
    logits: ir.Value, labels: ir.Value, axis: int, ignored: int, reduction: str
) -> ir.Value:
    if reduction not in ("mean", "sum", "none"):
        raise CompileError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    scores, axis = normalization.log_softmax(logits, axis), views.resolve_axis(axis, rank(logits))
    if dtypes.is_float(dtype(labels)):
        labels = views.respell(labels, shape(logits))
        losses = arithmetic.neg(reductions.total(arithmetic.mul(scores, labels), axis))
        counted = ops.full(shape(losses), True, dtypes.BOOL)
    else:
        labels = views.respell(ops.cast(labels, dtypes.I64), views.replaced(shape(logits), axis))
        counted = arithmetic.ne(labels, ignored)
        positions = views.unsqueeze(arithmetic.where(counted, labels, 0), axis)
        picked = views.squeeze(indexing.take_along_axis(scores, positions, axis), axis)
        losses = arithmetic.where(counted, arithmetic.neg(picked), 0)
    if reduction == "none":
        return losses
    total = reductions.total(losses)
    return total if reduction == "sum" else arithmetic.div(total, reductions.total(counted))


def attention(
    query: Data,
    key: Data,
    value: Data,
    /,
    mask: Data | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * query @ key.mT + mask) @ value`, on `[..., heads, positions, depth]`.

    A mask of bools is true where a key is visible. Keys and values may have fewer heads than the
    queries. The scale is `1 / sqrt(depth)` by default. With `return_lse`, the result is paired with
    each query's log-sum-exp.
    """
    grouped = query.ndim > 3 and key.ndim > 3 and query.shape[-3] != key.shape[-3]
    settings = (mask, causal, scale, grouped and query.shape[-3] != 1, return_lse)
    result = apply("attention", attending.attention, query, key, value, *settings, tensor_count=3)
    if return_lse:
        return tuple(apply_all("attention", attending.with_log_sum, result, query))
    return result


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention on `[batch, positions, heads, depth]`, under ranges of hidden queries for each key.

    It takes Oarlock's tensors or PyTorch's. `oarlock.masks` builds the usual ranges, and
    docs/attention.md defines them. Causality is anchored at the last query and key.
    """
    arguments = (query, key, value, startend_row_indices, bool(causal), scale, bool(return_lse))
    torch = sys.modules.get("torch")
    results: Sequence[Any]
    if torch and isinstance(query, torch.Tensor):
        from oarlock.torch_import.torch_ops import call_flashmask_attention

        results = call_flashmask_attention(*arguments)
    else:
        tensors = [None if x is None else as_data(x) for x in arguments[:4]]
        build = attending.flashmask_attention
        results = apply_all("flashmask_attention", build, *tensors, *arguments[4:])
    return tuple(results) if return_lse else results[0]
