"""ATen's matrix products, convolutions, pooling, resizing, norms and attention."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from mlir import ir

from oarlock.op_builders import (
    attention,
    complexes,
    convolution,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
    scope,
    views,
)
from oarlock.op_builders.arithmetic import add, eq, masked_fill
from oarlock.op_builders.convolution import PerAxis
from oarlock.op_builders.placement import constrain
from oarlock.op_builders.promotion import Scalar, widen
from oarlock.op_builders.transcendental import rsqrt
from oarlock.torch_import.lowerings.randomness import dropped_share
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import ops
from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

lower("matmul mm bmm mv dot", products.matmul)
lower("vdot", lambda left, right: products.matmul(complexes.conj(left), right))
lower("linear", products.linear)
lower("einsum", products.einsum)
lower("transformers::grouped_mm_fallback", products.grouped_matmul)


@lowers("_grouped_mm")
def _grouped_matmul(
    left: ir.Value, right: ir.Value, ends: ir.Value | None, bias: ir.Value | None, _: DType | None
) -> ir.Value:
    if bias is not None:
        raise CompileError("is not supported with a bias")
    return (
        products.matmul(left, right) if ends is None else products.grouped_matmul(left, right, ends)
    )


@lowers("bilinear")
def _bilinear(left: ir.Value, right: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
    result = products.einsum("...i,oij,...j->...o", [left, weight, right])
    return result if bias is None else add(result, bias)


@lowers("addmm addmv baddbmm")
def _add_matmul(
    addend: ir.Value, left: ir.Value, right: ir.Value, beta: Scalar, alpha: Scalar
) -> ir.Value:
    return products.add_matmul(addend, left, right, beta, alpha)


@lowers("addbmm")
def _add_summed_matmuls(
    addend: ir.Value, left: ir.Value, right: ir.Value, beta: Scalar, alpha: Scalar
) -> ir.Value:
    rows, columns = views.flatten(views.swap_axes(left, 0, 1), 1), views.flatten(right, 0, 1)
    return products.add_matmul(addend, rows, columns, beta, alpha)


lower("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding", convolution.convolve)
lower(
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
    convolution.convolve_transposed,
)


@lowers("convolution")
def _convolution(
    image: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    transposed: bool,
    output_padding: PerAxis,
    groups: int,
) -> ir.Value:
    if transposed:
        geometry = (stride, padding, output_padding, groups, dilation)
        return convolution.convolve_transposed(image, weight, bias, *geometry)
    return convolution.convolve(image, weight, bias, stride, padding, dilation, groups)


def _pooling(count: int) -> None:
    @lowers(f"max_pool{count}d")
    def maxima(value: ir.Value, *geometry: Any) -> ir.Value:
        return pooling.max_pool(value, pooling.windows(count, *geometry))

    @lowers(f"max_pool{count}d_with_indices")
    def maxima_and_offsets(value: ir.Value, *geometry: Any) -> tuple[ir.Value, ir.Value]:
        offsets = pooling.max_pool_offsets(value, pooling.windows(count, *geometry))
        return maxima(value, *geometry), offsets

    @lowers(f"avg_pool{count}d")
    def averages(
        value: ir.Value,
        size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> ir.Value:
        geometry = pooling.windows(count, size, stride, padding, 1, ceil_mode)
        return pooling.average_pool(value, geometry, count_padding, divisor)

    lower(f"adaptive_avg_pool{count}d", pooling.adaptive_average_pool)
    lower(f"adaptive_max_pool{count}d", pooling.adaptive_max_pool)


for axis_count in (1, 2, 3):
    _pooling(axis_count)
lower("_adaptive_avg_pool2d _adaptive_avg_pool3d", pooling.adaptive_average_pool)


def _scaled(extent: Size, factor: float) -> Size:
    if isinstance(extent, int):
        return math.floor(extent * factor)
    numerator, denominator = Fraction(factor).limit_denominator().as_integer_ratio()
    return scope.quotient(extent * numerator, denominator)


def _resizing(names: str, resize: Callable[..., ir.Value], takes_corners: bool) -> None:
    """Each op has an overload with the new sizes, and one with either sizes or factors."""

    def by_sizes(value: ir.Value, counts: Sequence[Size], *rest: Any) -> ir.Value:
        return resize(value, counts, rest[takes_corners:], *rest[:takes_corners])

    def by_either(value: ir.Value, counts: Sequence[Size] | None, *rest: Any) -> ir.Value:
        *corners, factors = rest
        if counts is not None:
            return resize(value, counts, [None] * len(counts), *corners)
        return resize(value, list(map(_scaled, shape(value)[2:], factors)), factors, *corners)

    for name in names.split():
        lower(name, by_sizes)
        lower(f"{name}.vec", by_either)


_resizing("upsample_nearest1d upsample_nearest2d upsample_nearest3d", resampling.nearest, False)
_resizing(
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    functools.partial(resampling.nearest, exact=True),
    False,
)
_resizing("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", resampling.linear, True)
_resizing("upsample_bicubic2d", resampling.cubic, True)
_resizing(
    "_upsample_bilinear2d_aa", functools.partial(resampling.antialiased, is_cubic=False), True
)
_resizing("_upsample_bicubic2d_aa", functools.partial(resampling.antialiased, is_cubic=True), True)


@lowers("grid_sampler_3d")
def _sample_volume(
    value: ir.Value, grid: ir.Value, mode: int, padding: int, align_corners: bool
) -> ir.Value:
    outside = ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(value, grid, mode == 1, outside, align_corners)


def _along_axis(name: str, function: Callable[[ir.Value, int], ir.Value]) -> None:
    @lowers(f"{name}.int")
    def cast_first(value: ir.Value, axis: int, kind: DType | None) -> ir.Value:
        return function(value if kind is None else ops.cast(value, kind), axis)

    lower(f"_{name}", lambda value, axis, widens: function(widen(value) if widens else value, axis))


_along_axis("softmax", normalization.softmax)
_along_axis("log_softmax", normalization.log_softmax)


@lowers("_safe_softmax")
def _safe_softmax(value: ir.Value, axis: int, kind: DType | None) -> ir.Value:
    hidden = reductions.all_true(eq(value, -math.inf), axis, keepdims=True)
    result = normalization.softmax(value if kind is None else ops.cast(value, kind), axis)
    return masked_fill(result, hidden, 0)


def _last(normalized: Sequence[Size]) -> range:
    return range(-len(normalized), 0)


lower(
    "layer_norm", lambda x, normalized, *rest: normalization.layer_norm(x, _last(normalized), *rest)
)
lower("rms_norm", lambda x, normalized, *rest: normalization.rms_norm(x, _last(normalized), *rest))
lower("group_norm", normalization.group_norm)


def _statistics(
    value: ir.Value, axes: Sequence[int], epsilon: float, keep: bool
) -> tuple[ir.Value, ir.Value]:
    """The mean and the reciprocal deviation, which ATen's native norms return too."""
    scale = rsqrt(add(reductions.variance(widen(value), axes, keep, correction=0), epsilon))
    return reductions.mean(value, axes, keep), ops.cast(scale, dtype(value))


@lowers("native_layer_norm")
def _native_layer_norm(
    value: ir.Value,
    normalized: Sequence[Size],
    weight: ir.Value | None,
    bias: ir.Value | None,
    epsilon: float,
) -> list[ir.Value]:
    result = normalization.layer_norm(value, _last(normalized), weight, bias, epsilon)
    return [result, *_statistics(value, _last(normalized), epsilon, keep=True)]


@lowers("native_group_norm")
def _native_group_norm(
    value: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    batch: Size,
    channels: Size,
    space: Size,
    groups: int,
    epsilon: float,
) -> list[ir.Value]:
    grouped = views.reshape(value, [batch, groups, channels // groups * space])
    result = normalization.group_norm(value, groups, weight, bias, epsilon)
    return [result, *_statistics(grouped, [2], epsilon, keep=False)]


@lowers("batch_norm")
def _batch_norm(
    value: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    mean: ir.Value,
    variance: ir.Value,
    training: bool,
    _momentum: float,
    epsilon: float,
) -> ir.Value:
    """One that updates running statistics has been functionalized, and never comes here."""
    if training:
        axes = [0, *range(2, rank(value))]
        mean = reductions.mean(widen(value), axes)
        variance = reductions.variance(widen(value), axes, correction=0)
    return normalization.batch_norm(value, mean, variance, weight, bias, epsilon)


@lowers("_native_batch_norm_legit_no_training")
def _inference_batch_norm(
    value: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    mean: ir.Value,
    variance: ir.Value,
    _momentum: float,
    epsilon: float,
) -> list[ir.Value]:
    nothing = ops.full([0], 0, dtype(mean))
    return [
        normalization.batch_norm(value, mean, variance, weight, bias, epsilon),
        nothing,
        nothing,
    ]


@lowers("instance_norm")
def _instance_norm(
    value: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    mean: ir.Value,
    variance: ir.Value,
    own_statistics: bool,
    _momentum: float,
    epsilon: float,
) -> ir.Value:
    if own_statistics:
        channels = scope.static(shape(value)[1], "the number of channels")
        return normalization.group_norm(value, channels, weight, bias, epsilon)
    return normalization.batch_norm(value, mean, variance, weight, bias, epsilon)


@lowers("scaled_dot_product_attention")
def _attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None,
    probability: float,
    causal: bool,
    scale: Scalar | None,
    enable_gqa: bool,
) -> ir.Value:
    settings = (mask, causal, scale, enable_gqa)
    return attention.attention(query, key, value, *settings, dropout=dropped_share(probability))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    probability: float,
    causal: bool,
    attn_mask: ir.Value | None,
    scale: Scalar | None,
) -> list[ir.Value | None]:
    return [_attention(query, key, value, attn_mask, probability, causal, scale, True), None]


@lowers("oarlock::shard")
def _shard(x: ir.Value, sharding: str) -> ir.Value:
    return constrain(x, json.loads(sharding))


@lowers("oarlock::flashmask_attention")
def _flashmask_attention(*arguments: Any) -> list[ir.Value]:
    return attention.flashmask_attention(*arguments)
