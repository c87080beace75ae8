"""Patterns that spare a backward sweep its largest temporaries."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.operations import attribute, producer, users
from oarlock_dialects.ops.indexing import picked_axis
from oarlock_dialects.ops.sources import fill_value
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.sizes import Size

_MOST_PIECES = 16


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


def _join_pieces(op: ir.Operation) -> ir.Value | None:
    """The cotangents of the parts of a split are put side by side, and not added among zeros."""
    if op.name != "oar.add":
        return None
    whole, addends = tensors.shape(op.result), list(op.operands)
    # Each piece, by where it starts.
    pieces: dict[tuple[Size, ...], ir.Value] = {}
    while addends:
        step = producer(addends.pop(), "oar.add", "oar.pad")
        if step is None or len(users(step.result)) > 1 or len(addends) > _MOST_PIECES:
            return None
        if step.name == "oar.add":
            addends += step.operands
        elif (
            fill_value(step) or any(attribute(step, "interior")) or attribute(step, "low") in pieces
        ):
            return None
        else:
            pieces[attribute(step, "low")] = step.operands[0]
    cut = {
        a for p in pieces.values() for a, size in enumerate(tensors.shape(p)) if size != whole[a]
    }
    if len(cut) != 1:
        return None
    (axis,) = cut
    ordered, start = [], list[Size]([0] * len(whole))
    while (piece := pieces.pop(tuple(start), None)) is not None:
        ordered.append(piece)
        start[axis] += tensors.shape(piece)[axis]
    return None if pieces or start[axis] != whole[axis] else ops.concat(ordered, axis)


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


COTANGENT_PATTERNS = (_scatter_into_addend, _join_pieces, _pick_before_computing)
