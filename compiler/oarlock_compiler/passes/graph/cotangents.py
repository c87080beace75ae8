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


def _sum_what_was_picked(op: ir.Operation) -> ir.Value | None:
    """A line of a pick's cotangent has one term. The logits' cotangent is then elementwise."""
    if op.name != "oar.reduce" or attribute(op, "kind") != "sum" or len(attribute(op, "axes")) != 1:
        return None
    (axis,), negation = attribute(op, "axes"), producer(op.operands[0], "oar.neg")
    choice = producer((negation or op).operands[0], "oar.select")
    if choice is None or ops.splat_value(choice.operands[2]) != 0:
        return None
    term = producer(choice.operands[1], "oar.broadcast", "oar.full")
    axes = () if term is None else attribute(term, "axes", ())
    if term is None or axis in axes or not _is_true_once(choice.operands[0], axis):
        return None
    kept = {"axes": tuple(a - (a > axis) for a in axes)} if term.operands else {}
    total = operations.rebuild(term, list(term.operands), tensors.shape(op.result), **kept)
    return ops.elementwise("neg", total) if negation else total


def _is_true_once(condition: ir.Value, axis: int) -> bool:
    """In each line: it compares the positions with one that was looked up among them."""
    test = producer(condition, "oar.compare")
    if test is None or attribute(test, "predicate") != "eq":
        return False
    ramp, index = (
        producer(test.operands[0], "oar.iota"),
        producer(test.operands[1], "oar.broadcast"),
    )
    if not ramp or not index or attribute(ramp, "axis") != axis or axis in attribute(index, "axes"):
        return False
    flat = producer(index.operands[0], "oar.reshape") or index
    lookup = producer(flat.operands[0], "oar.gather")
    table = lookup and producer(lookup.operands[0], "oar.iota")
    return table is not None and tensors.shape(table.result) == (tensors.shape(condition)[axis],)


COTANGENT_PATTERNS = (
    _scatter_into_addend,
    _join_pieces,
    _pick_before_computing,
    _sum_what_was_picked,
)
