"""Ops that see the same bits as another type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import arith

from oarlock_dialects import scalars
from oarlock_dialects.dtypes import F4E2M1FN, U8, Array, DType
from oarlock_dialects.operations import build
from oarlock_dialects.ops.pointwise import elementwise, permuted_elementwise, same_position
from oarlock_dialects.ops.slices import slice
from oarlock_dialects.ops.sources import full_like, result_shape
from oarlock_dialects.ops.views import materialize, reshape
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import Signature, factors_for, signature, unsplit
from oarlock_dialects.tensors import dtype, shape


def bitcast(value: ir.Value, new_dtype: DType) -> ir.Value:
    return build("bitcast", [value], shape(value), new_dtype)


def _bitcast_scalar(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    result = scalars.scalar_type(dtype(op.result))
    if dtype(op.operands[0]) == F4E2M1FN:
        return arith.extui(result, arith.bitcast(ir.IntegerType.get_signless(4), values[0]))
    return arith.bitcast(result, values[0])


define(
    "bitcast",
    Rules(
        Kind.ELEMENTWISE,
        lambda op, operands, _: operands[0].view(dtype(op.result)),
        same_position,
        _bitcast_scalar,
        permuted=permuted_elementwise,
    ),
)


def pack(codes: ir.Value) -> ir.Value:
    """4-bit codes, two to a byte along the last axis, whose size is even."""
    *outer, count = shape(codes)
    pairs = reshape(bitcast(codes, U8), [*outer, count // 2, 2])
    low, high = (
        reshape(
            slice(pairs, [0] * len(outer) + [0, half], [*outer, count // 2, 1]), shape(pairs)[:-1]
        )
        for half in (0, 1)
    )
    return elementwise("or", low, elementwise("shl", high, full_like(high, 4)))


def unpack(packed: ir.Value) -> ir.Value:
    *outer, count = shape(packed)
    return build("unpack", [packed], [*outer, 2 * count], F4E2M1FN)


def through_bytes(codes: ir.Value) -> ir.Value:
    """The same 4-bit codes, held in memory two to a byte."""
    return unpack(materialize(pack(codes)))


def _unpack_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    halves = np.stack([operands[0] & 0xF, operands[0] >> 4], -1)
    return halves.reshape(result_shape(op, dimensions)).view(F4E2M1FN)


def _unpack_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    return [Read((*index[:-1], loops.ranges.apply("floordiv", index[-1], 2)))]


def _unpack_signature(op: ir.Operation) -> Signature:
    pairs = factors_for(op.operands[0])
    return signature(pairs, [*pairs[:-1], (pairs[-1], unsplit(2))])


define("unpack", Rules(Kind.VIEW, _unpack_reference, _unpack_reads, signature=_unpack_signature))
