from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of


@dataclass(frozen=True)
class Simplify(Pass):
    """Folds constants, merges views, drops what changes nothing and merges equal ops.

    Elementwise work on broadcast operands moves before the broadcast. No rounding is lost.
    """

    name = "simplify"

    def run(self, program: Program) -> None:
        on_one_device = [] if program.mesh() else [_drop_constraint]
        rewrite(program, *SIMPLIFICATIONS, *on_one_device)


def _drop_constraint(op: ir.Operation) -> ir.Value | None:
    return op.operands[0] if kind_of(op) == Kind.CONSTRAINT else None


def _fold_empty(op: ir.Operation) -> ir.Value | None:
    if (
        op.name in ("oar.full", "oar.state", "oar.variable")
        or tensors.element_count(op.result) != 0
    ):
        return None
    return ops.full_like(op.result, 0)


def _fold_splats(op: ir.Operation) -> ir.Value | None:
    rules = RULES[op.name]
    is_plain_view = rules.kind == Kind.VIEW and op.name != "oar.unpack"
    if is_plain_view and (source := producer(op.operands[0], "oar.full", "oar.size")):
        return operations.rebuild(source, [], tensors.shape(op.result))
    if rules.kind != Kind.ELEMENTWISE or rules.reference is None or rules.check(op):
        return None
    values = [ops.splat_value(operand) for operand in op.operands]
    if None in values:
        return None
    operands = [np.asarray(v, tensors.dtype(o)) for v, o in zip(values, op.operands, strict=True)]
    with np.errstate(all="ignore"):
        result = rules.reference(op, operands, {})
    return ops.full_like(op.result, result.astype(dtypes.widened(result.dtype)).item())


def _apply_own_rule(op: ir.Operation) -> ir.Value | None:
    simplify = RULES[op.name].simplify
    return None if simplify is None else simplify(op)


def _compute_before_broadcast(op: ir.Operation) -> ir.Value | None:
    if kind_of(op) != Kind.ELEMENTWISE:
        return None
    sources = [producer(value, "oar.broadcast", "oar.full", "oar.size") for value in op.operands]
    found = [source for source in sources if source is not None]
    if len(found) < len(sources) or all(source.name != "oar.broadcast" for source in found):
        return None
    shape = tensors.shape(op.result)
    axes = sorted({axis for source in found for axis in attribute(source, "axes", ())})
    if all(size == 1 for axis, size in enumerate(shape) if axis not in axes):
        return None
    small = [shape[axis] for axis in axes]
    operands = [
        ops.broadcast(source.operands[0], small, [axes.index(a) for a in attribute(source, "axes")])
        if source.name == "oar.broadcast"
        else operations.rebuild(source, [], small)
        for source in found
    ]
    return ops.broadcast(operations.rebuild(op, operands, small), shape, axes)


# Other passes run these beside their own patterns, so that what they build is folded at once.
SIMPLIFICATIONS = (_fold_empty, _fold_splats, _apply_own_rule, _compute_before_broadcast)
