"""Ops that are defined by their decomposition, which is both their lowering and their oracle."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import dtypes, sizes
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.arithmetic import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.sources import full, full_like, iota, size
from oarlock_dialects.ops.views import broadcast, reshape, slice
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Role, Signature, alike
from oarlock_dialects.tensors import dtype, rank, shape


def _define(name: str, decomposition: Callable[..., ir.Value]) -> None:
    """The decomposition takes the op and its operands, and works on wide floats."""

    def decompose(op: ir.Operation) -> ir.Value:
        operands = [cast(operand, dtypes.widened(dtype(operand))) for operand in op.operands]
        return cast(decomposition(op, *operands), dtype(op.result))

    define(name, Rules(Kind.FUSED, decompose=decompose, signature=_signature))


def _signature(op: ir.Operation) -> Signature:
    if op.name == "oar.rotary":
        return alike(op, [rank(op.result) - 1])
    return alike(op, attribute(op, "axes", [attribute(op, "axis")]), Role.DECOMPOSED)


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
