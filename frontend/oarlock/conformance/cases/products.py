"""Matmuls, convolutions, attention, and the ops of quantization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mlir import ir

from oarlock.conformance.cases.drafting import Draft, add
from oarlock.conformance.cases.values import any_bits, between, label, sprinkled
from oarlock.conformance.comparison import Match
from oarlock_compiler.features.recipes import SCHEMES
from oarlock_dialects import ops
from oarlock_dialects.differentiation import pull_back
from oarlock_dialects.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U8, DType
from oarlock_dialects.formats import Format
from oarlock_dialects.ops.quantizing import quantize_within
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.tensors import shape


def _add(name: str, build: Callable[[Draft], ir.Value | Sequence[ir.Value]]) -> None:
    add(name, build, Match.SUMMED)


def _linear(dtype: DType, t: Draft) -> ir.Value:
    return ops.matmul(t.input([t.n, 72], dtype), t.weight([72, 83], dtype))


def _epilogue(t: Draft) -> ir.Value:
    product = ops.matmul(t.input([t.n, 64]), ops.transpose(t.weight([48, 64]), [1, 0]))
    biased = ops.elementwise("add", product, ops.broadcast(t.weight([48]), shape(product), [1]))
    return ops.elementwise("max", biased, ops.full_like(biased, 0))


def _batched(t: Draft) -> ir.Value:
    return ops.matmul(t.input([3, t.n, 17]), ops.transpose(t.input([3, t.m, 17]), [0, 2, 1]))


def _tf32(t: Draft) -> ir.Value:
    factors = (ops.elementwise("round_tf32", t.input(size)) for size in ([t.n, 40], [40, 24]))
    return ops.matmul(next(factors), next(factors), tf32=True)


def _with_specials(t: Draft) -> ir.Value:
    """They must not spread to other rows, as they do through a tile's padding."""
    left = t.input([t.n, 35], fill=sprinkled([np.nan, np.inf]))
    return ops.matmul(left, t.input([35, 21], fill=between(1, 2)))


def _routed(t: Draft) -> ir.Value:
    choices = t.input([t.n], I64, between(-1, 5))
    return ops.routed_matmul(t.input([t.n, 24]), t.weight([4, 24, 40]), choices)


def _add_matmuls() -> None:
    for dtype in (F32, BF16, F16, F64, I32):
        _add(f"matmul.{label(dtype)}", partial(_linear, dtype))
    _add("matmul.dynamic", lambda t: ops.matmul(t.input([t.m, t.n]), t.input([t.n, t.m])))
    _add("matmul.whole_tiles", lambda t: ops.matmul(t.input([128, 128]), t.input([128, 128])))
    _add("matmul.one_row", lambda t: ops.matmul(t.input([1, 517]), t.weight([517, 130])))
    _add("matmul.one_column", lambda t: ops.matmul(t.input([t.n, 33]), t.input([33, 1])))
    _add("matmul.batched", _batched)
    _add("matmul.epilogue", _epilogue)
    _add("matmul.nan", _with_specials)
    _add("matmul.tf32", _tf32)
    _add(
        "matmul.wide_sums",
        lambda t: ops.matmul(t.input([t.n, 64], BF16), t.input([64, 40], BF16), wide=True),
    )
    _add("routed_matmul", _routed)


def _conv(
    window: tuple[int, ...],
    t: Draft,
    *,
    channels: int = 6,
    features: int = 20,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    dtype: DType = F32,
) -> ir.Value:
    rank = len(window)
    image = t.input([2, t.m + 4, *[7] * (rank - 1), channels], dtype)
    kernel = t.weight([*window, channels // groups, features], dtype)
    low, high = [size // 2 for size in window], [size // 3 for size in window]
    return ops.conv(image, kernel, [stride] * rank, [dilation] * rank, low, high, groups)


def _add_convolutions() -> None:
    _add("conv.3x3", partial(_conv, (3, 3)))
    _add("conv.1x1", partial(_conv, (1, 1), channels=16, stride=2))
    _add("conv.dilated", partial(_conv, (3,), stride=2, dilation=2))
    _add("conv.grouped", partial(_conv, (2, 3), channels=8, features=32, groups=2))
    _add("conv.depthwise", partial(_conv, (3, 3), features=6, groups=6))
    _add("conv.bf16", partial(_conv, (3,), channels=16, dtype=BF16))


def _attention(t: Draft, dtype: DType = F32, depth: int = 32, **settings: Any) -> ir.Value:
    query, key, value = (t.input([2, rows, depth], dtype) for rows in (t.n, t.m, t.m))
    return ops.attention(query, key, value, depth**-0.5, **settings)


def _masked(t: Draft) -> ir.Value:
    """With one key, some queries see none."""
    return _attention(t, mask=t.input([2, t.n, t.m], BOOL), bias=t.input([2, t.n, t.m]))


def _one_query(t: Draft) -> ir.Value:
    query, key, value = (t.input([3, rows, 16]) for rows in (1, 4 * t.m, 4 * t.m))
    return ops.attention(query, key, value, 0.25)


def _attention_gradients(t: Draft) -> list[ir.Value]:
    """With a single key, two of them would be nothing but cancellation."""
    factors = [t.input([2, rows, 32]) for rows in (t.n, t.m + 3, t.m + 3)]
    result = ops.attention(factors[0], factors[1], factors[2], 32**-0.5)
    return list(pull_back([(result, t.input([2, t.n, 32]))], factors).values())


def _add_attention() -> None:
    _add("attention.f32", partial(_attention, depth=20, softcap=3.0))
    _add("attention.causal", partial(_attention, causal=True))
    _add("attention.masked", _masked)
    _add("attention.bf16", partial(_attention, dtype=BF16, depth=64, causal=True))
    _add("attention.one_query", _one_query)
    _add("attention.gradients", _attention_gradients)


def _quantize(form: Format, t: Draft) -> list[ir.Value]:
    scaled = ops.quantize_as(t.input([t.n, 160]), form)
    return [scaled.codes, scaled.scales, scaled.wide()]


def _scaled_matmul(recipe: str, t: Draft) -> ir.Value:
    """Small integers are exact in any code, so the sums do not depend on a chip's accumulator."""
    scheme = SCHEMES[recipe]
    left = ops.cast(t.input([t.n, 256], I32, between(-2, 3)), F32)
    weights = ops.cast(t.weight([256, 48], I32, between(-2, 3)), F32)
    right = ops.quantize_as(weights, scheme.weights, 0)
    if scheme.activations is None:
        return right.times_tensor_scale(ops.scaled_matmul(Factor(left), Factor.of(right)))
    return ops.scaled_matmul(Factor.of(ops.quantize_as(left, scheme.activations)), Factor.of(right))


def _quantize_randomly(t: Draft) -> ir.Value:
    x, form = t.input([t.n, 70]), SCHEMES["nvfp4"].weights
    noise = ops.cast(t.input([t.n, 70], I32, between(0, 256)), F32)
    noise, block = ops.elementwise("div", noise, ops.full_like(noise, 256)), form.block_for(2)
    return quantize_within(x, ops.amax(x, block), form, block, strict=True, noise=noise).wide()


def _weight_gradient(recipe: str, t: Draft) -> ir.Value:
    """Neither factor is constant, and the sum runs along the rows of both."""
    forms = {48: SCHEMES[recipe].gradients, 32: SCHEMES[recipe].activations}
    left, right = (
        ops.quantize_as(ops.cast(t.input([t.n, width], I32, between(-2, 3)), F32), form, 0)
        for width, form in forms.items()
        if form is not None
    )
    return ops.scaled_matmul(Factor.of(left.transposed([1, 0])), Factor.of(right))


def _add_quantization() -> None:
    for recipe in ("fp8", "mxfp8", "nvfp4", "int8"):
        form = SCHEMES[recipe].activations
        assert form is not None
        add(f"quantize.{recipe}", partial(_quantize, form))
    add("quantize.randomly", _quantize_randomly)
    add("amax", lambda t: ops.amax(t.input([t.n, 70]), (8, 32)))
    add("unpack", lambda t: ops.cast(ops.unpack(t.input([t.n, 9], U8, any_bits)), F32))
    for recipe in ("fp8", "int8", "nvfp4-weights"):
        _add(f"scaled_matmul.{recipe}", partial(_scaled_matmul, recipe))
    for recipe in ("fp8", "fp8-tensor"):
        _add(f"scaled_matmul.gradient.{recipe}", partial(_weight_gradient, recipe))


_add_matmuls()
_add_convolutions()
_add_attention()
_add_quantization()
