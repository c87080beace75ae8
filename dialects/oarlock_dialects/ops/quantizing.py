"""Between wide values and scaled codes. The order of the arithmetic here decides the codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
from mlir import ir

from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import F8E4M3FN, F8E5M2, F32, I32, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import SCALE_TYPES, WHOLE, Block, Format, block_counts, largest_code
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.bits import bitcast
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.ops.pointwise import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.sources import full_like
from oarlock_dialects.ops.views import broadcast, reshape, transpose
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import (
    Blocks,
    Dimension,
    Factor,
    Role,
    Signature,
    factors_for,
    signature,
    unsplit,
)
from oarlock_dialects.tensors import dtype, element_count, rank, shape

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Scaled:
    """A value is its code, times its block's scale, times the tensor's scale if there is one."""

    codes: ir.Value
    scales: ir.Value
    block: Block
    # Of rank 0.
    tensor_scale: ir.Value | None = None

    def wide(self) -> ir.Value:
        return self.times_tensor_scale(dequantize(self.codes, self.scales, self.block))

    def times_tensor_scale(self, value: ir.Value) -> ir.Value:
        if self.tensor_scale is None:
            return value
        return elementwise("mul", value, _everywhere(self.tensor_scale, value))

    def transposed(self, order: Sequence[int]) -> Scaled:
        codes, scales = transpose(self.codes, order), transpose(self.scales, order)
        return Scaled(codes, scales, tuple(self.block[axis] for axis in order), self.tensor_scale)


def quantize_as(
    value: ir.Value,
    form: Format,
    terms_axis: int = -1,
    must_be_finite: bool = False,
    least_amax: float = 0,
) -> Scaled:
    value, block = cast(value, F32), form.block_for(rank(value), terms_axis)
    maxima = amax(value, block)
    if must_be_finite:
        maxima = elementwise("finite", maxima)
    if least_amax:
        maxima = _where("lt", maxima, least_amax, least_amax)
    return quantize_within(value, maxima, form, block)


def quantize_within(
    value: ir.Value,
    block_maxima: ir.Value,
    form: Format,
    block: Block,
    strict: bool = False,
    noise: ir.Value | None = None,
) -> Scaled:
    """With scales that suit the given maxima. `strict` and `noise` are as for the ops."""
    maxima, tensor_scale = [block_maxima], None
    if form.has_tensor_scale:
        maxima.append(reshape(amax(maxima[0], (WHOLE,) * rank(value)), []))
        reach = largest_code(form.element) * largest_code(form.scale)
        tensor_scale = build("scales", maxima[1:], [], F32, rule="exact", largest=reach)
    largest, settings = largest_code(form.element), {"rule": form.rule, "strict": strict}
    scales = build("scales", maxima, shape(block_maxima), form.scale, largest=largest, **settings)
    name, given = ("quantize", [value]) if noise is None else ("quantize_randomly", [value, noise])
    codes = build(name, [*given, *maxima], shape(value), form.element, block=block, **settings)
    return Scaled(codes, scales, block, tensor_scale)


def amax(value: ir.Value, block: Block) -> ir.Value:
    if len(block) != rank(value):
        raise CompileError(f"a block of {list(block)} does not suit a tensor of rank {rank(value)}")
    return build("amax", [value], block_counts(shape(value), block), F32, block=block)


def dequantize(codes: ir.Value, scales: ir.Value, block: Block) -> ir.Value:
    return build("dequantize", [codes, scales], shape(codes), F32, block=block)


def straight_through(rounded: ir.Value, source: ir.Value) -> ir.Value:
    return build("straight_through", [rounded, source], shape(rounded), dtype(rounded))


def nan_unless_finite(value: ir.Value, witness: ir.Value) -> ir.Value:
    """The value, but NaN wherever the witness is NaN or infinite."""
    return elementwise("sub", value, elementwise("sub", witness, witness))


def _amax(op: ir.Operation) -> ir.Value:
    if element_count(op.operands[0]) == 0:
        return full_like(op.result, 0)
    blocking = Blocking(shape(op.operands[0]), attribute(op, "block"))
    maxima, axes = elementwise("abs", blocking.split(op.operands[0])), blocking.inner_axes
    if element_count(op.result) == 1 and len(axes) > 1:
        # Row by row first, so that many threads share the work.
        maxima, axes = reduce("max", maxima, axes[-1:]), axes[:-1]
    maxima = reduce("max", maxima, axes) if axes else maxima
    if not all(isinstance(size, int) for size in blocking.shape):
        maxima = elementwise("max", maxima, full_like(maxima, 0))
    return reshape(maxima, shape(op.result))


def _everywhere(scalar: ir.Value, like: ir.Value) -> ir.Value:
    return broadcast(scalar, shape(like), [])


def _where(predicate: str, value: ir.Value, bound: float, then: float) -> ir.Value:
    """The value, with `then` in place of each element that compares so."""
    return select(compare(predicate, value, full_like(value, bound)), full_like(value, then), value)


def _clamped(value: ir.Value, limit: float) -> ir.Value:
    return _where("lt", _where("gt", value, limit, limit), -limit, -limit)


def _over(number: float, value: ir.Value) -> ir.Value:
    return elementwise("div", full_like(value, number), value)


def _capped_over(number: float, value: ir.Value) -> ir.Value:
    limit = dtypes.largest_finite(F32)
    return _where("gt", _over(number, value), limit, limit)


def _stretch(maxima: ir.Value, largest: float) -> ir.Value:
    """What takes each maximum to the largest code, or 1 if it is 0 or not finite."""
    is_usable = elementwise(
        "and",
        compare("gt", maxima, full_like(maxima, 0)),
        compare("lt", maxima, full_like(maxima, math.inf)),
    )
    return select(is_usable, _capped_over(largest, maxima), full_like(maxima, 1))


def _tensor_stretch(overall: ir.Value, largest: float) -> ir.Value:
    return _stretch(overall, largest * largest_code(F8E4M3FN))


def _scales(op: ir.Operation, largest: float, maxima: ir.Value, *overall: ir.Value) -> ir.Value:
    rule = attribute(op, "rule")
    scales = _unrounded_scales(rule, largest, maxima, *overall)
    if attribute(op, "strict"):
        scales = nan_unless_finite(scales, maxima)
    return cast(scales, SCALE_TYPES[rule])


def _unrounded_scales(rule: str, largest: float, maxima: ir.Value, *overall: ir.Value) -> ir.Value:
    if rule == "integer":
        return elementwise("div", maxima, full_like(maxima, largest))
    if rule == "exact":
        return _over(1, _stretch(maxima, largest))
    if rule == "power_of_two":
        bits = bitcast(_stretch(maxima, largest), I32)
        return _over(1, bitcast(elementwise("and", bits, full_like(bits, _EXPONENT_BITS)), F32))
    factor = full_like(maxima, 1 / largest)
    if rule == "two_level":
        stretch = _tensor_stretch(overall[0], largest)
        factor = _everywhere(elementwise("mul", stretch, full_like(stretch, 1 / largest)), maxima)
    return elementwise("mul", maxima, factor)


def _multipliers(
    op: ir.Operation, largest: float, maxima: ir.Value, *overall: ir.Value
) -> ir.Value:
    """From the scales where that loses nothing, so that one kernel can give them with the codes."""
    rule = attribute(op, "rule")
    if rule == "exact":
        return _stretch(maxima, largest)
    scales = cast(_scales(op, largest, maxima, *overall), F32)
    if rule != "two_level":
        return _over(1, scales)
    tensor_scale = _everywhere(_over(1, _tensor_stretch(overall[0], largest)), scales)
    return _capped_over(1, elementwise("mul", scales, tensor_scale))


def _quantize(op: ir.Operation) -> ir.Value:
    value, *maxima = op.operands
    noise = maxima.pop(0) if op.name == "oar.quantize_randomly" else None
    rule, element = attribute(op, "rule"), dtype(op.result)
    blocking, largest = Blocking(shape(value), attribute(op, "block")), largest_code(element)
    value = blocking.split(value)
    if rule == "integer":
        value = elementwise("div", value, blocking.repeat(_scales(op, largest, *maxima)))
    else:
        value = elementwise("mul", value, blocking.repeat(_multipliers(op, largest, *maxima)))
    if noise is not None:
        value = _round_randomly(Term(value), Term(blocking.split(noise)), element).value
    if not dtypes.is_float(element):
        value = select(compare("eq", value, value), value, full_like(value, 0))
        value = elementwise("round", _clamped(value, largest))
    elif element == F8E5M2:
        # A cast to any of the others saturates by itself.
        value = _clamped(value, largest)
    return blocking.join(cast(value, element))


def _round_randomly(value: Term, noise: Term, element: DType) -> Term:
    """To one of the two nearest values of a float type. Every step is exact."""
    info = ml_dtypes.finfo(element)  # type: ignore[no-untyped-call]
    bits = Term(bitcast(value.apply("abs").apply("max", float(info.smallest_normal)).value, I32))
    spacing = Term(bitcast((bits & _EXPONENT_BITS).value, F32)) * float(info.eps)
    steps = value / spacing
    below = steps.apply("floor")
    return (below + 1).where(noise < steps - below, below) * spacing


def _dequantize(op: ir.Operation) -> ir.Value:
    codes, scales = op.operands
    blocking = Blocking(shape(codes), attribute(op, "block"))
    values = cast(blocking.split(codes, pads_with_zeros=False), F32)
    return blocking.join(elementwise("mul", values, blocking.repeat(cast(scales, F32))))


def _decompose_scales(op: ir.Operation) -> ir.Value:
    return _scales(op, attribute(op, "largest"), *op.operands)


def for_each_block(factors: Sequence[Factor], block: Block) -> list[Factor | Dimension]:
    """The dimensions of a tensor's scales."""
    return [
        unsplit(1) if extent == WHOLE else factor if extent == 1 else Blocks(factor, extent)
        for factor, extent in zip(factors, block, strict=True)
    ]


def _amax_signature(op: ir.Operation) -> Signature:
    block = attribute(op, "block")
    source = [
        Factor(size, Role.REDUCED, "max") if extent == WHOLE else Factor(size)
        for size, extent in zip(shape(op.operands[0]), block, strict=True)
    ]
    return signature(source, for_each_block(source, block))


def _scales_signature(op: ir.Operation) -> Signature:
    each = factors_for(op.result)
    return signature(each, *[[]] * (len(op.operands) - 1), each)


def _codes_signature(op: ir.Operation) -> Signature:
    codes = factors_for(op.result)
    scales = for_each_block(codes, attribute(op, "block"))
    alike = [codes] * (1 + (op.name == "oar.quantize_randomly"))
    return signature(*alike, scales, *[[]] * (len(op.operands) - len(alike) - 1), codes)


define("amax", Rules(Kind.FUSED, decompose=_amax, signature=_amax_signature))
define("scales", Rules(Kind.FUSED, decompose=_decompose_scales, signature=_scales_signature))
define("quantize", Rules(Kind.FUSED, decompose=_quantize, signature=_codes_signature))
define("quantize_randomly", Rules(Kind.FUSED, decompose=_quantize, signature=_codes_signature))
define("dequantize", Rules(Kind.FUSED, decompose=_dequantize, signature=_codes_signature))
define(
    "straight_through",
    Rules(
        Kind.DERIVATIVE,
        lambda op, operands, _: operands[0],
        gradient=lambda op, cotangent, position: cotangent if position else None,
    ),
)
