"""Products in which the data chooses each row's matrix, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import I64, Array
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.indexing import gather, scatter
from oarlock_dialects.ops.piecewise import pad
from oarlock_dialects.ops.pointwise import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import argsort, reduce, scan
from oarlock_dialects.ops.slices import slice
from oarlock_dialects.ops.sources import full, full_like, iota, result_shape, size
from oarlock_dialects.ops.views import broadcast, transpose
from oarlock_dialects.rules import Kind, Rules, define, kind_of
from oarlock_dialects.signatures import Factor, Role, Signature, factors_for, signature, unsplit
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape

ROUTED, OUTER, GROUPED = "oar.routed_matmul", "oar.routed_outer", "oar.grouped_matmul"


def has_factors(op: ir.Operation) -> bool:
    """Whether it sums products of its first two operands."""
    return kind_of(op) == Kind.CONTRACTION or op.name in (ROUTED, OUTER, GROUPED)


def routed_matmul(rows: ir.Value, matrices: ir.Value, choices: ir.Value) -> ir.Value:
    """Row `i` of `[m, k]` times matrix `choices[i]` of `[experts, k, n]`, or zeros if none."""
    result = [*shape(rows)[:1], *shape(matrices)[-1:]]
    return build("routed_matmul", [rows, matrices, choices], result, dtype(rows))


def _multiply_chosen(op: ir.Operation, rows: Array, matrices: Array, choices: Array) -> Array:
    wide = dtypes.widened(rows.dtype)
    result = np.zeros((len(rows), matrices.shape[-1]), wide)
    for expert, matrix in enumerate(matrices):
        if (chosen := choices == expert).any():
            result[chosen] = rows[chosen].astype(wide) @ matrix.astype(wide)
    return dtypes.convert(result, dtype(op.result))


def _zeros_if_empty(op: ir.Operation) -> ir.Value | None:
    return full_like(op.result, 0) if tensors.element_count(op.operands[1]) == 0 else None


def _sort_by_choice(choices: ir.Value, experts: Size) -> tuple[ir.Value, ir.Value]:
    """The `order` and the `ends` of a grouped matmul."""
    last = size(experts, shape(choices))
    is_negative = compare("lt", choices, full_like(choices, 0))
    keys = select(is_negative, last, elementwise("min", choices, last))
    pairs = [experts, *shape(choices)]
    is_counted = compare("le", broadcast(keys, pairs, [1]), iota(pairs, 0))
    return argsort(keys, 0), reduce("sum", cast(is_counted, I64), [1])


def _decompose_routed(op: ir.Operation) -> ir.Value:
    rows, matrices, choices = op.operands
    operands = [rows, matrices, *_sort_by_choice(choices, shape(matrices)[0])]
    tf32 = attribute(op, "tf32")
    return build("grouped_matmul", operands, shape(op.result), dtype(op.result), tf32=tf32)


def _routed_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    rows, matrices, choices = op.operands
    cotangent = cast(cotangent, dtype(rows))
    if position == 0:
        return routed_matmul(cotangent, transpose(matrices, [0, 2, 1]), choices)
    return routed_outer(rows, cotangent, choices, shape(matrices)[0])


def _routed_signature(op: ir.Operation) -> Signature:
    """A device gives zeros for the rows whose matrices it lacks, unless the rows travel."""
    rows, columns = factors_for(op.result)
    experts, terms, _ = factors_for(op.operands[1], [0, 1], Role.REDUCED)
    found = signature([rows, terms], [experts, terms, columns], [rows], [rows, columns])
    return Signature(found.tensors, dispatch=(rows, experts))


define(
    "routed_matmul",
    Rules(
        Kind.FUSED,
        lambda op, operands, _: _multiply_chosen(op, *operands),
        simplify=_zeros_if_empty,
        decompose=_decompose_routed,
        gradient=_routed_gradient,
        signature=_routed_signature,
    ),
)


def routed_outer(left: ir.Value, right: ir.Value, choices: ir.Value, experts: Size) -> ir.Value:
    """For each expert, `left.T @ right` over the rows that have chosen it."""
    result = [experts, *shape(left)[-1:], *shape(right)[-1:]]
    return build("routed_outer", [left, right, choices], result, dtype(left))


def _outer_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    left, right = (x.astype(dtypes.widened(x.dtype)) for x in operands[:2])
    result = np.zeros(result_shape(op, dimensions), left.dtype)
    for expert in range(len(result)):
        result[expert] = left[operands[2] == expert].T @ right[operands[2] == expert]
    return dtypes.convert(result, dtype(op.result))


def _blocks(choices: ir.Value, experts: Size) -> tuple[ir.Value, ir.Value]:
    """Each expert's rows in blocks of the average count, of which two for each expert suffice.

    Returns each block's expert, and its rows. A spare place has the row after the last.
    """
    (count,), blocks = shape(choices), 2 * experts
    height = sizes.maximum(sizes.ceil_div(count, experts), 1)
    order, ends = _sort_by_choice(choices, experts)
    starts, step = Term(slice(pad(ends, [1], [0]), [0], [experts])), Term(size(height, [experts]))
    needed = (Term(ends) - starts + step - 1) / step
    block_ends = Term(scan("sum", needed.value, 0))
    pairs = [blocks, experts]
    is_past = compare("le", broadcast(block_ends.value, pairs, [1]), iota(pairs, 0))
    owners = elementwise("min", reduce("sum", cast(is_past, I64), [1]), size(experts - 1, [blocks]))

    def of_owner(values: ir.Value) -> Term:
        return Term(broadcast(gather(values, [owners]), [blocks, height], [0]))

    block, within = (Term(iota([blocks, height], axis)) for axis in (0, 1))
    origin = of_owner((starts - (block_ends - needed) * step).value)
    place = origin + block * Term(size(height, [blocks, height])) + within
    is_taken, spare = place < of_owner(ends), Term(size(count, [blocks, height]))
    rows = gather(pad(order, [0], [1]), [place.where(is_taken, spare).value])
    return owners, Term(rows).where(is_taken, spare).value


def _decompose_outer(op: ir.Operation) -> ir.Value:
    """However the rows are routed, it takes about twice the multiplications that are needed."""
    if tensors.element_count(op.result) == 0:
        return full_like(op.result, 0)
    owners, members = _blocks(op.operands[2], shape(op.result)[0])

    def in_blocks(value: ir.Value) -> ir.Value:
        indices = broadcast(members, [*shape(members), shape(value)[1]], [0, 1])
        return gather(pad(value, [0, 0], [1, 0]), [indices, 2])

    left, right = map(in_blocks, list(op.operands)[:2])
    sums = matmul(transpose(left, [0, 2, 1]), right, wide=True, tf32="tf32" in op.attributes)
    positions: list[ir.Value | int] = [broadcast(owners, shape(sums), [0]), 1, 2]
    zeros = full(shape(op.result), 0, dtype(sums))
    return cast(scatter("sum", zeros, sums, positions), dtype(op.result))


def _outer_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    left, right, choices = op.operands
    cotangent = cast(cotangent, dtype(left))
    if position == 0:
        return routed_matmul(right, transpose(cotangent, [0, 2, 1]), choices)
    return routed_matmul(left, cotangent, choices)


def _outer_signature(op: ir.Operation) -> Signature:
    rows = Factor(shape(op.operands[0])[0], Role.REDUCED)
    experts, height, width = factors_for(op.result)
    return signature([rows, height], [rows, width], [rows], [experts, height, width])


define(
    "routed_outer",
    Rules(
        Kind.FUSED,
        _outer_reference,
        decompose=_decompose_outer,
        gradient=_outer_gradient,
        signature=_outer_signature,
    ),
)


def _grouped_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    rows, matrices, order, ends = operands
    choices = np.full(len(rows), len(matrices))
    rising = np.maximum.accumulate(ends)
    choices[order.clip(0, len(rows) - 1)] = np.searchsorted(rising, np.arange(len(rows)), "right")
    return _multiply_chosen(op, rows, matrices, choices)


def _grouped_signature(op: ir.Operation) -> Signature:
    experts, terms, columns = shape(op.operands[1])
    rows, groups = unsplit(shape(op.result)[0]), unsplit(experts)
    depth, width = Factor(terms, Role.REDUCED), Factor(columns)
    return signature([rows, depth], [groups, depth, width], [rows], [groups], [rows, width])


define(
    "grouped_matmul",
    Rules(
        Kind.SEQUENTIAL, _grouped_reference, simplify=_zeros_if_empty, signature=_grouped_signature
    ),
)
