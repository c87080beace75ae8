"""The matmul of scaled codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, scalars
from oarlock_dialects.dtypes import F32, I32, Array
from oarlock_dialects.formats import WHOLE, Block
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.contractions import matmul, matmul_factors
from oarlock_dialects.ops.pointwise import cast
from oarlock_dialects.ops.quantizing import Scaled, dequantize, for_each_block
from oarlock_dialects.ops.reductions import combine
from oarlock_dialects.ops.sources import full_like
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import Signature, signature
from oarlock_dialects.tensors import dtype, element_count, shape

_BLOCKS = ("lhs_block", "rhs_block")


@dataclass(frozen=True)
class Factor:
    """An operand of the op: codes or wide values, and perhaps scales."""

    values: ir.Value
    scales: ir.Value | None = None
    block: Block | None = None

    @staticmethod
    def of(scaled: Scaled) -> Factor:
        """The tensor's scale is left for the product."""
        return Factor(scaled.codes, scaled.scales, scaled.block)

    def wide(self) -> ir.Value:
        if self.scales is None or self.block is None:
            return cast(self.values, F32)
        return dequantize(self.values, self.scales, self.block)


def scaled_matmul(left: Factor, right: Factor, tf32: bool = False) -> ir.Value:
    scales = [factor.scales for factor in (left, right) if factor.scales is not None]
    is_float = scales or any(dtypes.is_float(dtype(factor.values)) for factor in (left, right))
    return build(
        "scaled_matmul",
        [left.values, right.values, *scales],
        [*shape(left.values)[:-1], shape(right.values)[-1]],
        F32 if is_float else I32,
        lhs_block=left.block,
        rhs_block=right.block,
        tf32=tf32,
    )


def _scaled_sides(op: ir.Operation) -> list[tuple[int, int, Block]]:
    """For each factor with scales: its position, theirs, and its block."""
    sides = [(side, attribute(op, name)) for side, name in enumerate(_BLOCKS)]
    present = [(side, block) for side, block in sides if block is not None]
    return [(side, 2 + number, block) for number, (side, block) in enumerate(present)]


def factors_of(op: ir.Operation) -> tuple[Factor, Factor]:
    factors = [Factor(op.operands[0]), Factor(op.operands[1])]
    for side, position, block in _scaled_sides(op):
        factors[side] = Factor(op.operands[side], op.operands[position], block)
    return factors[0], factors[1]


def _reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    # Integer sums are exact in f64, for which NumPy has a fast product.
    wide = F32 if dtype(op.result) == F32 else dtypes.F64
    factors = [operand.astype(wide) for operand in operands[:2]]
    for side, position, block in _scaled_sides(op):
        scales = operands[position].astype(F32)
        for axis, (size, extent) in enumerate(zip(factors[side].shape, block, strict=True)):
            if extent not in (WHOLE, 1):
                scales = scales.take(np.arange(size) // extent, axis)
        factors[side] *= scales
    product = np.asarray(factors[0] @ factors[1])
    return product if wide == F32 else product.astype(dtypes.I64).astype(I32)


def _reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    step = loops.reduce_over(shape(op.operands[0])[-1])
    positions = [(*index[:-1], step), (step, index[-1])]
    for side, _, block in _scaled_sides(op):
        axes = zip(positions[side], block, strict=True)
        positions.append(
            tuple(0 if n == WHOLE else loops.ranges.apply("floordiv", i, n) for i, n in axes)
        )
    return [Read(position) for position in positions]


def _multiply_add(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    wide = dtype(op.result)
    terms = [
        scalars.convert(value, dtype(operand), wide)
        for value, operand in zip(values[1:], op.operands, strict=True)
    ]
    for side, position, _ in _scaled_sides(op):
        terms[side] = combine("prod", wide, terms[side], terms[position])
    return combine("sum", wide, values[0], combine("prod", wide, terms[0], terms[1]))


def _decompose(op: ir.Operation) -> ir.Value:
    if dtype(op.result) == I32:
        return matmul(cast(op.operands[0], I32), cast(op.operands[1], I32))
    left, right = factors_of(op)
    return matmul(left.wide(), right.wide())


def _signature(op: ir.Operation) -> Signature:
    *factors, result = matmul_factors(op)
    scales = (for_each_block(factors[side], block) for side, _, block in _scaled_sides(op))
    return signature(*factors, *scales, result)


define(
    "scaled_matmul",
    Rules(
        Kind.CONTRACTION,
        _reference,
        _reads,
        _multiply_add,
        simplify=lambda op: full_like(op.result, 0) if element_count(op.operands[1]) == 0 else None,
        decompose=_decompose,
        signature=_signature,
    ),
)
