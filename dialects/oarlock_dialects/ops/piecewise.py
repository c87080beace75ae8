"""Ops that put a tensor together from pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import Array, Number
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops import slices
from oarlock_dialects.ops.sources import fill_value, full_like, result_shape
from oarlock_dialects.ops.views import in_source_order, inverse, transpose
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import (
    Dimension,
    Factor,
    Signature,
    factors_for,
    signature,
    unsplit,
    windowed,
)
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape


def pad(
    value: ir.Value,
    low: Sequence[Size],
    high: Sequence[Size],
    fill: Number | complex = 0,
    interior: Sequence[int] | None = None,
) -> ir.Value:
    interior = tuple(interior or [0] * len(low))
    result = [
        before + length + (0 if length == 0 else (length - 1) * between) + after
        for length, before, after, between in zip(shape(value), low, high, interior, strict=True)
    ]
    return build(
        "pad",
        [value],
        result,
        dtype(value),
        low=tensors.sizes_attribute(low),
        high=tensors.sizes_attribute(high),
        interior=interior,
        value=operations.scalar_attribute(fill, dtype(value)),
    )


def _pad_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    result = np.full(result_shape(op, dimensions), fill_value(op), operands[0].dtype)
    lows = [sizes.evaluate(low, dimensions) for low in attribute(op, "low")]
    axes = zip(lows, operands[0].shape, attribute(op, "interior"), strict=True)
    result[tuple(slice(low, low + n * (gap + 1), gap + 1) for low, n, gap in axes)] = operands[0]
    return result


def _pad_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    position: list[Size] = []
    guards: list[Size] = []
    names = ("low", "high", "interior")
    for outer, length, low, high, gap in zip(
        index, shape(op.operands[0]), *(attribute(op, name) for name in names), strict=True
    ):
        inner = loops.ranges.apply("floordiv", outer - low, gap + 1)
        position.append(inner)
        guards += [outer - low] if low != 0 else []
        guards += [length - 1 - inner] if high != 0 else []
        guards += [inner * (gap + 1) - (outer - low)] if gap else []
    return [Read(tuple(position), tuple(guards))]


def _simplify_pad(op: ir.Operation) -> ir.Value | None:
    if tensors.element_count(op.operands[0]) == 0:
        return full_like(op.result, fill_value(op))
    return op.operands[0] if op.operands[0].type == op.result.type else None


def _permuted_pad(op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]) -> ir.Value:
    low, high = (in_source_order(attribute(op, name), order) for name in ("low", "high"))
    interior = [attribute(op, "interior")[axis] for axis in inverse(order)]
    return transpose(pad(values[0], low, high, fill_value(op), interior), order)


def _pad_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    steps = [gap + 1 for gap in attribute(op, "interior")]
    return slices.slice(cotangent, attribute(op, "low"), shape(op.operands[0]), steps)


def _pad_signature(op: ir.Operation) -> Signature:
    result = factors_for(op.result)
    source: list[Factor | Dimension] = list(result)
    for axis, lengths in enumerate(zip(shape(op.operands[0]), shape(op.result), strict=True)):
        if attribute(op, "interior")[axis]:
            source[axis], result[axis] = map(unsplit, lengths)
        elif lengths[0] != lengths[1]:
            offset = -attribute(op, "low")[axis]
            source[axis], result[axis] = windowed(*lengths, offset, fill=fill_value(op))
    return signature(source, result)


define(
    "pad",
    Rules(
        Kind.PIECEWISE,
        _pad_reference,
        _pad_reads,
        simplify=_simplify_pad,
        permuted=_permuted_pad,
        gradient=_pad_gradient,
        signature=_pad_signature,
    ),
)


def concat(values: Sequence[ir.Value], axis: int) -> ir.Value:
    result = list(shape(values[0]))
    result[axis] = sizes.total(shape(value)[axis] for value in values)
    return build("concat", values, result, dtype(values[0]), axis=axis)


def _concat_reads(op: ir.Operation, index: Index, _: Loops) -> list[Read]:
    axis, last = attribute(op, "axis"), len(op.operands) - 1
    reads = []
    inner = index[axis]
    for number, operand in enumerate(op.operands):
        length = shape(operand)[axis]
        guards = [inner] * (number > 0) + [length - 1 - inner] * (number < last)
        reads.append(Read((*index[:axis], inner, *index[axis + 1 :]), tuple(guards)))
        inner -= length
    return reads


def _simplify_concat(op: ir.Operation) -> ir.Value | None:
    axis = attribute(op, "axis")
    kept = [operand for operand in op.operands if shape(operand)[axis] != 0]
    if len(kept) == 1:
        return kept[0]
    return concat(kept, axis) if 0 < len(kept) < len(op.operands) else None


def _concat_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    axis = attribute(op, "axis")
    before = sizes.total(shape(value)[axis] for value in list(op.operands)[:position])
    starts = [before * (other == axis) for other in range(tensors.rank(cotangent))]
    return slices.slice(cotangent, starts, shape(op.operands[position]))


def _concat_signature(op: ir.Operation) -> Signature:
    axis, shared = attribute(op, "axis"), factors_for(op.result)
    lengths = [shape(value)[axis] for value in (*op.operands, op.result)]
    joined: list[Factor | Dimension] = list(map(unsplit, lengths))
    if len(set(lengths[:-1])) == 1 and lengths[0] != 0:
        # Equal parts are split alike.
        part = Factor(lengths[0])
        joined = [*[part] * len(op.operands), (unsplit(len(op.operands)), part)]
    return signature(*([*shared[:axis], each, *shared[axis + 1 :]] for each in joined))


define(
    "concat",
    Rules(
        Kind.PIECEWISE,
        lambda op, operands, _: np.concatenate(operands, attribute(op, "axis")),
        _concat_reads,
        simplify=_simplify_concat,
        gradient=_concat_gradient,
        signature=_concat_signature,
        permuted=lambda op, values, order: transpose(
            concat(values, order[attribute(op, "axis")]), order
        ),
    ),
)
