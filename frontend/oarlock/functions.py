"""The public functions of tensors. Names follow NumPy, and results PyTorch.

Wherever a tensor is expected, a NumPy array may stand, and becomes a weight.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from oarlock import recording
from oarlock.functional import (
    activations,
    arithmetic,
    convolution,
    creation,
    normalization,
    ordering,
    padding,
    pooling,
    products,
    reductions,
    transcendental,
    views,
)
from oarlock.functional import attention as attending
from oarlock.functional.convolution import PerAxis
from oarlock.functional.promotion import convert, dtype_of
from oarlock.tensor import Axes, DynamicSize, Tensor, TensorLike, apply, unwrap, with_aliases
from oarlock_dialects.dtypes import Array, DType

Data = Tensor | Array
Length = int | DynamicSize
Shape = Length | Sequence[Length]


def _dtype(kind: DTypeLike | None) -> DType | None:
    return None if kind is None else np.dtype(kind)


def _listed(shape: Shape) -> Sequence[Length]:
    return shape if isinstance(shape, Sequence) else [shape]


def asarray(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from an array, a number, a size or nested lists. Python floats become float32."""
    if isinstance(x, np.generic):
        x = np.asarray(x)
    elif isinstance(x, list | tuple):
        data = np.array(x, dtype)
        x = data.astype(np.float32) if dtype is None and data.dtype == np.float64 else data
    if isinstance(x, Tensor) and (dtype is None or x.dtype == dtype):
        return x

    def build(item: Any) -> ir.Value:
        return convert(item, dtype_of(item) if dtype is None else np.dtype(dtype))

    return apply("asarray", build, x, tensor_count=0)


def full(shape: Shape, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    return apply("full", creation.full, _listed(shape), fill_value, _dtype(dtype), tensor_count=0)


def zeros(shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    return full(shape, 0.0, dtype)


def ones(shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    return full(shape, 1.0, dtype)


def arange(
    start: Length | float,
    stop: Length | float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    bounds = (0, start) if stop is None else (start, stop)
    return apply("arange", creation.arange, *bounds, step, _dtype(dtype), tensor_count=0)


def _elementwise(
    name: str, build: Callable[[ir.Value], ir.Value]
) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike, /) -> Tensor:
        return apply(name, build, asarray(x))

    function.__name__ = function.__qualname__ = name
    return function


abs = _elementwise("abs", arithmetic.absolute)
floor = _elementwise("floor", arithmetic.floor)
isnan = _elementwise("isnan", arithmetic.isnan)
sqrt = _elementwise("sqrt", transcendental.sqrt)
exp = _elementwise("exp", transcendental.exp)
log = _elementwise("log", transcendental.log)
sin = _elementwise("sin", transcendental.sin)
cos = _elementwise("cos", transcendental.cos)
tanh = _elementwise("tanh", transcendental.tanh)
erf = _elementwise("erf", transcendental.erf)
relu = _elementwise("relu", activations.relu)
sigmoid = _elementwise("sigmoid", activations.sigmoid)
silu = _elementwise("silu", activations.silu)


def gelu(x: Data, /, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    return apply("gelu", activations.gelu, x, approximate)


def maximum(x: TensorLike, y: TensorLike, /) -> Tensor:
    return apply("maximum", arithmetic.maximum, x, y, tensor_count=0)


def minimum(x: TensorLike, y: TensorLike, /) -> Tensor:
    return apply("minimum", arithmetic.minimum, x, y, tensor_count=0)


def clip(x: Data, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    return apply("clip", arithmetic.clamp, x, min, max)


def where(condition: Data, x: TensorLike, y: TensorLike, /) -> Tensor:
    return apply("where", arithmetic.where, condition, x, y)


sum, prod, mean, any, all = Tensor.sum, Tensor.prod, Tensor.mean, Tensor.any, Tensor.all
max, min, argmax, argmin = Tensor.max, Tensor.min, Tensor.argmax, Tensor.argmin


@with_aliases
def var(x: Data, /, axis: Axes = None, *, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """The divisor is the count less `ddof`, which is 0 by default, as in NumPy."""
    return apply("var", reductions.variance, x, axis, keepdims, ddof)


@with_aliases
def cumsum(x: Data, /, axis: int) -> Tensor:
    return apply("cumsum", reductions.cumsum, x, axis)


@with_aliases
def sort(x: Data, /, axis: int = -1, *, descending: bool = False) -> Tensor:
    return apply("sort", lambda *arguments: ordering.sort(*arguments)[0], x, axis, descending)


@with_aliases
def argsort(x: Data, /, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Equal elements keep their order, and NaN is the largest value."""
    return apply("argsort", ordering.argsort, x, axis, descending)


def reshape(x: Data, /, shape: Shape) -> Tensor:
    return asarray(x).reshape(_listed(shape))


def transpose(x: Data, /, axes: Sequence[int] | None = None) -> Tensor:
    return asarray(x).transpose(axes)


def broadcast_to(x: Data, /, shape: Shape) -> Tensor:
    """A new tensor, not a view."""
    return apply("broadcast_to", views.broadcast_to, x, _listed(shape))


@with_aliases
def concatenate(tensors: Sequence[Data], /, axis: int = 0) -> Tensor:
    pieces = list(map(asarray, tensors))
    return apply("concatenate", creation.concatenate, pieces, axis, tensor_count=0)


cat = concatenate


@with_aliases
def stack(tensors: Sequence[Data], /, axis: int = 0) -> Tensor:
    return apply("stack", creation.stack, list(map(asarray, tensors)), axis, tensor_count=0)


def pad(
    x: Data, /, pad_width: Sequence[tuple[Length, Length]], constant_values: float = 0
) -> Tensor:
    """`pad_width` has a pair (before, after) for each axis."""
    if len(pad_width) != x.ndim:
        recording.refuse("pad", f"got {len(pad_width)} pair(s) of widths for rank {x.ndim}")
    return apply("pad", padding.pad, x, pad_width, "constant", constant_values)


def matmul(x: Data, y: Data, /) -> Tensor:
    return apply("matmul", products.matmul, x, y, tensor_count=2)


def einsum(subscripts: str, /, *operands: Data) -> Tensor:
    return apply(
        "einsum", products.einsum, subscripts, list(map(asarray, operands)), tensor_count=0
    )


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


def _pool(name: str, build: Callable[..., ir.Value], x: Data, *geometry: Any) -> Tensor:
    if x.ndim < 3:
        recording.refuse(name, f"expected [batch, channels, space...], but got rank {x.ndim}")
    return apply(name, lambda value: build(value, pooling.windows(x.ndim - 2, *geometry)), x)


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
    with recording.operation("attention"):
        return (
            tuple(map(Tensor, attending.with_log_sum(*unwrap([result, query]))))
            if return_lse
            else result
        )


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
        from oarlock.torch_ops import call_flashmask_attention

        results = call_flashmask_attention(*arguments)
    else:
        tensors = [None if x is None else asarray(x) for x in arguments[:4]]
        with recording.operation("flashmask_attention"):
            results = list(
                map(Tensor, attending.flashmask_attention(*unwrap([*tensors, *arguments[4:]])))
            )
    return tuple(results) if return_lse else results[0]
