"""Marks what runs on the CPU because the backend does not take it. The mark holds the reason."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations

FALLBACK = "oar.fallback"


def is_fallback(op: ir.Operation) -> bool:
    return FALLBACK in op.attributes


def mark_fallback(op: ir.Operation, reason: str = "") -> None:
    op.attributes[FALLBACK] = operations.to_attribute(reason or True)


def placed_like(op: ir.Operation, replacement: ir.Value) -> ir.Value:
    if is_fallback(op):
        replacement.owner.attributes[FALLBACK] = op.attributes[FALLBACK]
    return replacement


@dataclass(frozen=True)
class DevicePass(Pass):
    """Prepares ops for one device's kernels, and leaves the other's alone."""

    # 1 for the ops that fall back to the CPU.
    fallback: int = field(default=0, kw_only=True)

    def own_ops(self, function: ir.Operation) -> list[ir.Operation]:
        body = operations.ops_in(operations.body(function))
        return [op for op in body if is_fallback(op) == bool(self.fallback)]
