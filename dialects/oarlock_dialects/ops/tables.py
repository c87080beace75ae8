"""Weights that are part of an algorithm and not of a model, such as an FFT's roots of unity."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.rules import Kind, kind_of

TABLE_PREFIX = "exact#"


def reads_exact_table(op: ir.Operation) -> bool:
    """No precision or recipe may round the operands of such an op."""
    return any(map(_is_table, op.operands))


def _is_table(value: ir.Value) -> bool:
    while (op := producer(value)) and kind_of(op) == Kind.VIEW:
        value = op.operands[0]
    is_weight = op is not None and op.name == "oar.weight"
    return is_weight and attribute(op, "name").startswith(TABLE_PREFIX)
