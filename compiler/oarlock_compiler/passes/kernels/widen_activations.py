from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.graph.layer_codes import before_reshape
from oarlock_compiler.passes.placement import DevicePass, is_fallback, placed_like
from oarlock_compiler.passes.remarks import explain
from oarlock_compiler.passes.rewriting import rewrite_if_any
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.dtypes import F4E2M1FN, F32, I8, I16, I32, U8
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.scaled_products import Factor, factors_of
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES

_INTEGERS = {"i16": I16, "i8": I8, "u8": U8}


@dataclass(frozen=True)
class WidenActivations(DevicePass):
    """Holds the left factor of each `oar.scaled_matmul` in a type that a CPU multiplies.

    Float codes become the f32 values that they stand for, in the kernel that quantizes: a tile
    would otherwise widen each of them once for every panel. Integer codes become `integers`. A
    product that has no constant codes on its right becomes a plain `oar.matmul`.
    """

    name = "widen-activations"
    # `i16`, `i8`, or `u8`, to which 128 is added.
    integers: str = "i16"

    def __post_init__(self) -> None:
        if self.integers not in _INTEGERS:
            raise CompileError(f"integers must be one of {', '.join(_INTEGERS)}")

    def run(self, program: Program) -> None:
        streamed: set[ir.Value] = set()
        for function in program.entry_points():
            products = [op for op in self.own_ops(function) if op.name == "oar.scaled_matmul"]
            constants = find_constants(function) if products else set()
            streamed |= {op.operands[1] for op in products if _can_stream(op, constants)}
            if function == program.main():
                wide = [op for op in products if op.operands[1] not in streamed]
                causes = [_cause(op, constants) for op in wide if op.result not in constants]
                explain(program, self.name, causes)
        rewrite_if_any(program, "oar.scaled_matmul", lambda op: self._widen(op, streamed))

    def _widen(self, op: ir.Operation, streamed: set[ir.Value]) -> ir.Value | None:
        if is_fallback(op) != bool(self.fallback):
            return None
        left, right = factors_of(op)
        if right.values not in streamed and tensors.dtype(op.result) == F32:
            return ops.matmul(_wide(left), _wide(right))
        if right.values not in streamed:
            decompose = RULES[op.name].decompose
            assert decompose is not None
            return decompose(op)
        element = tensors.dtype(left.values)
        if tensors.dtype(op.result) == I32:
            return None if element == _INTEGERS[self.integers] else self._integers(op, left, right)
        if left.scales is None and dtypes.is_float(element) and element.itemsize > 1:
            return None
        return placed_like(
            op, ops.scaled_matmul(Factor(_wide(left)), right, attribute(op, "tf32", False))
        )

    def _integers(self, op: ir.Operation, left: Factor, right: Factor) -> ir.Value:
        held = _INTEGERS[self.integers]
        if tensors.dtype(left.values) != I8 and held != I16:
            return ops.matmul(ops.cast(left.values, I32), ops.cast(right.values, I32))
        if held != U8:
            widened = _stored(left.values, lambda v: ops.cast(v, held))
            return placed_like(op, ops.scaled_matmul(Factor(widened), right))

        def shifted(codes: ir.Value) -> ir.Value:
            return ops.cast(ops.elementwise("xor", codes, ops.full_like(codes, -128)), U8)

        product = placed_like(op, ops.scaled_matmul(Factor(_stored(left.values, shifted)), right))
        sums = ops.reduce("sum", ops.cast(right.values, I32), [0])
        excess = ops.elementwise("mul", sums, ops.full_like(sums, 128))
        shape = tensors.shape(product)
        return ops.elementwise("sub", product, ops.broadcast(excess, shape, [len(shape) - 1]))


def _can_stream(op: ir.Operation, constants: set[ir.Value]) -> bool:
    right = factors_of(op)[1]
    # Two 4-bit codes share a byte, and must then share a scale.
    splits_pairs = right.block and right.block[0] % 2 and tensors.dtype(right.values) == F4E2M1FN
    is_constant = all(v in constants for v in (right.values, right.scales) if v is not None)
    return is_constant and op.result not in constants and not splits_pairs


def _cause(op: ir.Operation, constants: set[ir.Value]) -> tuple[str, str]:
    right = factors_of(op)[1]
    if right.values not in constants:
        reason = "they are not constant"
    elif right.scales not in constants:
        reason = "their scales are known only at run time, as when a device's share cuts a block"
    else:
        reason = "a block ends between two 4-bit codes"
    return operations.where(op), f"widens its right factor's codes in every call, since {reason}"


def _stored(codes: ir.Value, convert: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Before any reshape of the rows, so that all who read the codes share one result."""
    return ops.reshape(convert(before_reshape(codes)), tensors.shape(codes))


def _wide(factor: Factor) -> ir.Value:
    """In the order in which the codes lie, so that their own kernel can give the values."""
    if transpose := producer(factor.values, "oar.transpose"):
        order = attribute(transpose, "permutation")
        scales = factor.scales and ops.transpose(factor.scales, inverse(order))
        block = factor.block and tuple(factor.block[axis] for axis in inverse(order))
        return ops.transpose(_wide(Factor(transpose.operands[0], scales, block)), order)
    if factor.scales is None or factor.block is None:
        return _stored(factor.values, lambda codes: ops.cast(codes, F32))
    if set(factor.block[:-1]) != {1}:
        return factor.wide()
    scales, terms = factor.scales, factor.block[-1]

    def dequantized(codes: ir.Value) -> ir.Value:
        rows = tensors.shape(codes)[:-1]
        each = ops.reshape(scales, [*rows, tensors.shape(scales)[-1]])
        return ops.dequantize(codes, each, (*[1] * len(rows), terms))

    return _stored(factor.values, dequantized)
