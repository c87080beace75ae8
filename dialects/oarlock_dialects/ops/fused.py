"""Ops that are defined by their decomposition, which is both their lowering and their oracle."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import dtypes
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.pointwise import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.slices import slice
from oarlock_dialects.ops.sources import full, iota
from oarlock_dialects.ops.views import reshape
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Role, Signature, alike
from oarlock_dialects.tensors import dtype, rank, shape


def _define(
    name: str, decomposition: Callable[..., ir.Value], slope: Callable[..., Term] | None = None
) -> None:
    """Both work on wide floats. The decomposition takes the op and its operands, and the slope of
    a unary op takes the op, the cotangent, the result and the operand."""

    def gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
        assert slope is not None
        terms = (Term(value).wide() for value in (cotangent, op.result, op.operands[0]))
        return slope(op, *terms).cast(dtype(cotangent)).value

    def decompose(op: ir.Operation) -> ir.Value:
        operands = [cast(operand, dtypes.widened(dtype(operand))) for operand in op.operands]
        return cast(decomposition(op, *operands), dtype(op.result))

    define(
        name,
        Rules(
            Kind.FUSED,
            decompose=decompose,
            gradient=gradient if slope else None,
            has_smooth_decomposition=True,
            signature=_signature,
        ),
    )


def _signature(op: ir.Operation) -> Signature:
    if op.name == "oar.rotary":
        return alike(op, [rank(op.result) - 1])
    return alike(op, attribute(op, "axes", [attribute(op, "axis")]), Role.DECOMPOSED)


def softmax(value: ir.Value, axis: int) -> ir.Value:
    return build("softmax", [value], shape(value), dtype(value), axis=axis)


def _softmax(op: ir.Operation, value: ir.Value) -> ir.Value:
    axes, x = [attribute(op, "axis")], Term(value)
    powers = (x - Term(reduce("max", value, axes)).spread(x, axes)).apply("exp")
    return (powers * (1 / powers.sum(axes)).spread(x, axes)).value


def _softmax_slope(op: ir.Operation, dy: Term, y: Term, _: Term) -> Term:
    axes = [attribute(op, "axis")]
    return y * (dy - (dy * y).sum(axes).spread(y, axes))


_define("softmax", _softmax, _softmax_slope)


def _norm(name: str, value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    ordered = tuple(sorted(axes))
    return build(name, [value], shape(value), dtype(value), axes=ordered, epsilon=float(epsilon))


def rms_norm(value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return _norm("rms_norm", value, axes, epsilon)


def layer_norm(value: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return _norm("layer_norm", value, axes, epsilon)


def _inverse_rms(op: ir.Operation, x: Term) -> Term:
    axes = attribute(op, "axes")
    epsilon: float = attribute(op, "epsilon")
    return (1 / ((x * x).mean(axes) + epsilon).apply("sqrt")).spread(x, axes)


def _centred(op: ir.Operation, x: Term) -> Term:
    axes = attribute(op, "axes")
    return x - x.mean(axes).spread(x, axes)


def _rms_norm(op: ir.Operation, value: ir.Value) -> ir.Value:
    return (Term(value) * _inverse_rms(op, Term(value))).value


def _layer_norm(op: ir.Operation, value: ir.Value) -> ir.Value:
    return _rms_norm(op, _centred(op, Term(value)).value)


def _rms_norm_slope(op: ir.Operation, dy: Term, y: Term, x: Term) -> Term:
    axes = attribute(op, "axes")
    return (dy - y * (dy * y).mean(axes).spread(y, axes)) * _inverse_rms(op, x)


def _layer_norm_slope(op: ir.Operation, dy: Term, y: Term, x: Term) -> Term:
    return _rms_norm_slope(op, _centred(op, dy), y, _centred(op, x))


_define("rms_norm", _rms_norm, _rms_norm_slope)
_define("layer_norm", _layer_norm, _layer_norm_slope)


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
