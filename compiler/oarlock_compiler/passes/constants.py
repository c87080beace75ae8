"""Finds the values that depend only on weights, and can therefore be computed ahead of time."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import operations, tensors
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.ranks import mentioned_dimensions
from oarlock_dialects.rules import Kind, kind_of

# A result is worth storing if it is small, or no more than twice the weights that it comes from.
_SMALL = 1 << 16


def find_constants(function: ir.Operation) -> set[ir.Value]:
    # For each constant, the elements of the weights behind it.
    weight_counts: dict[ir.Value, int] = {}
    for op in operations.ops_in(operations.body(function)):
        kind = kind_of(op)
        if kind in (None, Kind.CUSTOM) or op.name == "oar.state":
            continue
        count = tensors.element_count(op.result)
        if not isinstance(count, int) or not all(v in weight_counts for v in op.operands):
            continue
        if not all(map(is_coordinate, mentioned_dimensions(op))):
            continue
        behind = count if kind == Kind.STORED else sum(weight_counts[v] for v in op.operands)
        is_free = kind in (Kind.VIEW, Kind.GENERATED, Kind.PIECEWISE, Kind.BARRIER)
        if is_free or count <= max(_SMALL, 2 * behind):
            weight_counts[op.result] = behind
    return set(weight_counts)
