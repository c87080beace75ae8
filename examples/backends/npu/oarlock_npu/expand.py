"""Rewrites of the graph, which let the chip take more of it."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import PatternPass
from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.rules import RULES


def _negate_by_multiplying(op: ir.Operation) -> ir.Value | None:
    if op.name != "oar.neg" or tensors.dtype(op.result) != F32:
        return None
    return ops.elementwise("mul", op.operands[0], ops.full_like(op.result, -1))


def _decompose_attention(op: ir.Operation) -> ir.Value | None:
    if (
        op.name not in ("oar.attention", "oar.attention_gradient")
        or tensors.dtype(op.result) != F32
    ):
        return None
    decompose = RULES[op.name].decompose
    return decompose(op) if decompose else None


@dataclass(frozen=True)
class Expand(PatternPass):
    """Spells out negation, and attention, whose products the matrix unit can then take."""

    name = "npu-expand"
    patterns = (_negate_by_multiplying, _decompose_attention)
