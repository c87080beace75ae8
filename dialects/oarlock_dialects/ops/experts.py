"""Products in which the data chooses each row's matrix, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, tensors
from oarlock_dialects.dtypes import I64, Array
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.arithmetic import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import argsort, reduce
from oarlock_dialects.ops.sources import full_like, iota, size
from oarlock_dialects.ops.views import broadcast
from oarlock_dialects.rules import Kind, Rules, define, kind_of
from oarlock_dialects.signatures import Factor, Role, Signature, factors_for, signature, unsplit
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape

ROUTED, GROUPED = "oar.routed_matmul", "oar.grouped_matmul"


def has_factors(op: ir.Operation) -> bool:
    """Whether it sums products of its first two operands."""
    return kind_of(op) == Kind.CONTRACTION or op.name in (ROUTED, GROUPED)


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
        signature=_routed_signature,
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
