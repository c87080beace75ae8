"""ATen's backward ops that have no decomposition."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import (
    activations,
    arithmetic,
    attention,
    gradients,
    pooling,
    reductions,
    scope,
)
from oarlock.op_builders.convolution import PerAxis
from oarlock.op_builders.promotion import Scalar
from oarlock.torch_import.lowerings.table import lowers
from oarlock_dialects import ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape


@lowers("convolution_backward")
def _convolution(
    gradient: ir.Value,
    image: ir.Value,
    weight: ir.Value,
    _bias_shape: Sequence[Size] | None,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    transposed: bool,
    _output_padding: PerAxis,
    groups: int,
    _wanted: Sequence[bool],
) -> list[ir.Value]:
    """The gradients that nothing reads are dropped later."""
    window = [scope.static(size, "the size of a filter") for size in shape(weight)[2:]]
    layer = gradients.Convolution(
        pooling.windows(len(window), window, stride, padding, dilation), groups
    )
    of_image = layer.result if transposed else layer.image_gradient
    return [
        of_image(gradient, weight, shape(image)[2:]),
        layer.weight_gradient(*((image, gradient) if transposed else (gradient, image))),
        reductions.total(gradient, [0, *range(2, rank(gradient))]),
    ]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(
    gradient: ir.Value,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    _result: ir.Value | None,
    _log_sums: ir.Value | None,
    probability: float,
    causal: bool,
    attn_mask: ir.Value | None,
    scale: Scalar | None,
) -> list[ir.Value]:
    """By the rule of `oar.attention`, so that the scores are never stored."""
    if probability:
        raise CompileError("is not supported with dropout")
    # The model's own variables are numbered from 0.
    factors = [ops.variable(x, -1 - number) for number, x in enumerate((query, key, value))]
    result = attention.attention(factors[0], factors[1], factors[2], attn_mask, causal, scale, True)
    return [ops.gradient([result], [gradient], factor) for factor in factors]


@lowers("log_sigmoid_backward")
def _log_sigmoid(gradient: ir.Value, value: ir.Value, _buffer: ir.Value | None) -> ir.Value:
    return arithmetic.mul(gradient, activations.sigmoid(arithmetic.neg(value)))


def _pooling(count: int) -> None:
    @lowers(f"avg_pool{count}d_backward")
    def averages(
        gradient: ir.Value,
        image: ir.Value,
        size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> ir.Value:
        geometry = pooling.windows(count, size, stride, padding, 1, ceil_mode)
        extents = shape(image)[-count:]
        return gradients.average_pool_gradient(gradient, extents, geometry, count_padding, divisor)

    @lowers(f"_adaptive_avg_pool{count}d_backward")
    def adaptive_averages(gradient: ir.Value, image: ir.Value) -> ir.Value:
        return gradients.adaptive_average_pool_gradient(gradient, shape(image)[-count:])


_pooling(2)
_pooling(3)
