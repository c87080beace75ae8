"""Ops that are defined by their decomposition, which is both their lowering and their oracle."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import dtypes, sizes
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.arithmetic import cast, compare, elementwise, select
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.sources import full, full_like, iota, size
from oarlock_dialects.ops.views import broadcast, reshape, slice, transpose
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.tensors import dtype, rank, shape


def _define(name: str, decomposition: Callable[..., ir.Value]) -> None:
    """The decomposition takes the op and its operands, and works on wide floats."""

    def decompose(op: ir.Operation) -> ir.Value:
        operands = [cast(operand, dtypes.widened(dtype(operand))) for operand in op.operands]
        return cast(decomposition(op, *operands), dtype(op.result))

    define(name, Rules(Kind.FUSED, decompose=decompose))


def _spread(reduced: ir.Value, like: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Puts back the axes that a reduction dropped."""
    return broadcast(reduced, shape(like), [axis for axis in range(rank(like)) if axis not in axes])


def _reciprocal(value: ir.Value) -> ir.Value:
    return elementwise("div", full_like(value, 1), value)


def _mean(value: ir.Value, axes: Sequence[int]) -> ir.Value:
    total = reduce("sum", value, axes)
    count = size(sizes.product(shape(value)[axis] for axis in axes), shape(total))
    return elementwise("div", total, cast(count, dtype(total)))


def softmax(value: ir.Value, axis: int) -> ir.Value:
    return build("softmax", [value], shape(value), dtype(value), axis=axis)


def _softmax(op: ir.Operation, value: ir.Value) -> ir.Value:
    axes = [attribute(op, "axis")]
    peak = _spread(reduce("max", value, axes), value, axes)
    powers = elementwise("exp", elementwise("sub", value, peak))
    return elementwise(
        "mul", powers, _spread(_reciprocal(reduce("sum", powers, axes)), value, axes)
    )


_define("softmax", _softmax)


def _norm(name: str, value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    ordered = tuple(sorted(axes))
    return build(name, [value], shape(value), dtype(value), axes=ordered, epsilon=float(epsilon))


def rms_norm(value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return _norm("rms_norm", value, axes, epsilon)


def layer_norm(value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return _norm("layer_norm", value, axes, epsilon)


def _rms_norm(op: ir.Operation, value: ir.Value) -> ir.Value:
    axes = attribute(op, "axes")
    power = _mean(elementwise("mul", value, value), axes)
    root = elementwise(
        "sqrt", elementwise("add", power, full_like(power, attribute(op, "epsilon")))
    )
    return elementwise("mul", value, _spread(_reciprocal(root), value, axes))


def _layer_norm(op: ir.Operation, value: ir.Value) -> ir.Value:
    axes = attribute(op, "axes")
    return _rms_norm(op, elementwise("sub", value, _spread(_mean(value, axes), value, axes)))


_define("rms_norm", _rms_norm)
_define("layer_norm", _layer_norm)


def rotary(value: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    return build("rotary", [value, cos, sin], shape(value), dtype(value))


def _rotary(op: ir.Operation, value: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    # Reversing an axis of two halves swaps them, and keeps every access strided.
    *outer, width = shape(value)
    halves, axis = [*outer, 2, width // 2], len(outer)
    swapped = slice(reshape(value, halves), [0] * axis + [1, 0], halves, [1] * axis + [-1, 1])
    is_first = compare("eq", iota(halves, axis), full(halves, 0, dtypes.I64))
    turned = reshape(select(is_first, elementwise("neg", swapped), swapped), shape(value))
    return elementwise("add", elementwise("mul", value, cos), elementwise("mul", turned, sin))


_define("rotary", _rotary)


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None,
    scale: float,
    causal: bool = False,
) -> ir.Value:
    """All operands have the same batch axes, and the mask has the whole shape of the scores."""
    operands = [query, key, value, *([] if mask is None else [mask])]
    result = [*shape(query)[:-1], *shape(value)[-1:]]
    return build("attention", operands, result, dtype(query), scale=float(scale), causal=causal)


def _attention(op: ir.Operation) -> ir.Value:
    query, key, value, mask = [*op.operands, None][:4]
    last, tf32 = rank(query) - 1, attribute(op, "tf32", False)
    scores = matmul(query, transpose(key, [*range(last - 1), last, last - 1]), True, tf32)
    scores = elementwise("mul", scores, full_like(scores, attribute(op, "scale")))
    hidden = full_like(scores, -math.inf)
    if mask is not None and dtype(mask) == dtypes.BOOL:
        scores = select(mask, scores, hidden)
    elif mask is not None:
        scores = elementwise("add", scores, cast(mask, dtype(scores)))
    if attribute(op, "causal"):
        visible = compare("le", iota(shape(scores), last), iota(shape(scores), last - 1))
        scores = select(visible, scores, hidden)

    # A finite peak turns a row that is all hidden into zeros, not NaN.
    peak = reduce("max", scores, [last])
    peak = elementwise("max", peak, full_like(peak, -dtypes.largest_finite(dtype(peak))))
    powers = elementwise("exp", elementwise("sub", scores, _spread(peak, scores, [last])))
    powers = elementwise("round_tf32", powers) if tf32 else cast(powers, dtype(value))
    # Any other row sums to at least 1. Dividing last spares a second pass of exp.
    total = reduce("sum", cast(powers, dtype(scores)), [last])
    total = elementwise("max", total, full_like(total, 0.5))
    result = matmul(powers, value, True, tf32)
    result = elementwise("mul", result, _spread(_reciprocal(total), result, [last]))
    return cast(result, dtype(op.result))


define("attention", Rules(Kind.FUSED, decompose=_attention))
