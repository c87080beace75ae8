"""Patterns that spare a backward sweep its largest temporaries."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.operations import attribute, producer, users
from oarlock_dialects.ops.indexing import picked_axis
from oarlock_dialects.rules import RULES, Kind, kind_of


def _scatter_into_addend(op: ir.Operation) -> ir.Value | None:
    """An embedding's rows go into the rest of its gradient, and not into zeros that are added."""
    if op.name != "oar.add":
        return None
    for value, other in (list(op.operands), list(op.operands)[::-1]):
        scatter = producer(value, "oar.scatter")
        if scatter is None or attribute(scatter, "kind") != "sum" or len(users(value)) > 1:
            continue
        base, *rest = scatter.operands
        if ops.splat_value(base) == 0:
            return operations.rebuild(scatter, [other, *rest], tensors.shape(value))
    return None


def _pick_before_computing(op: ir.Operation) -> ir.Value | None:
    """A label's log-probability comes from its logit, so the others are never stored."""
    if op.name != "oar.gather" or picked_axis(op) is None:
        return None
    source, *indices = op.operands
    step = producer(source)
    if step is None or kind_of(step) != Kind.ELEMENTWISE or RULES[step.name].check(step):
        return None
    large = [value for value in step.operands if not producer(value, "oar.broadcast", "oar.full")]
    if len(large) != 1 or len(users(large[0])) == 1:
        return None
    shape = tensors.shape(op.result)
    picked = [
        operations.rebuild(op, [value, *indices], shape, tensors.dtype(value))
        if (fill := producer(value, "oar.full")) is None
        else operations.rebuild(fill, [], shape)
        for value in step.operands
    ]
    return operations.rebuild(step, picked, shape)


COTANGENT_PATTERNS = (_scatter_into_addend, _pick_before_computing)
