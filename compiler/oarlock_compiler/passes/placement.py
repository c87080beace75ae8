"""Marks what runs on the CPU because the backend does not take it. The mark holds the reason."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

FALLBACK = "oar.fallback"
# On a launch that falls back: the ops behind that, for the user.
REFUSALS = "oar.refusals"


def is_fallback(op: ir.Operation) -> bool:
    return FALLBACK in op.attributes


def mark_fallback(op: ir.Operation, reason: str = "") -> None:
    op.attributes[FALLBACK] = operations.to_attribute(reason or True)


def mark_launch(launch: ir.Operation, refusals: Iterable[tuple[str, str, str]]) -> None:
    """Each refusal is an op's name, its place in the model, and the reason."""
    mark_fallback(launch)
    entries = [{"op": op, "where": where, "reason": reason} for op, where, reason in refusals]
    launch.attributes[REFUSALS] = operations.to_attribute(entries)


def refusals_in(function: ir.Operation) -> list[dict[str, str]]:
    body = operations.ops_in(operations.body(function))
    return [dict(entry) for op in body for entry in operations.attribute(op, REFUSALS, ())]


def joins_any_kernel(op: ir.Operation) -> bool:
    return kind_of(op) == Kind.VIEW or op.name == "oar.full"


def placed_like(op: ir.Operation, replacement: ir.Value) -> ir.Value:
    """An op that has been prepared for the CPU must run there, whatever it has become."""
    if is_fallback(op):
        replacement.owner.attributes[FALLBACK] = op.attributes[FALLBACK]
    return replacement


@dataclass(frozen=True)
class DevicePass(Pass):
    """Prepares ops for one device's kernels, and leaves the other's alone."""

    # 1 for the ops that fall back to the CPU.
    fallback: int = field(default=0, kw_only=True)

    def apply(self, program: Program) -> None:
        if not self.fallback or any(map(self.own_ops, program.entry_points())):
            super().apply(program)

    def own_ops(self, function: ir.Operation) -> list[ir.Operation]:
        body = operations.ops_in(operations.body(function))
        return [op for op in body if is_fallback(op) == bool(self.fallback)]
