"""Bounds on a tensor's values within each tile, without computing the tensor.

This is interval arithmetic over the graph. A part that varies only with the query, or only with the
key, is reduced to its least and greatest value in each tile, which takes linear time. Comparing
such bounds gives the range of queries that each tile of keys hides. An op with no rule is reduced
over whole tiles, element by element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mlir import ir

from oarlock_dialects import dtypes, operations, ops, sizes
from oarlock_dialects.dtypes import BOOL, DType
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.attending import TILE
from oarlock_dialects.ops.reductions import identity
from oarlock_dialects.ops.views import axis_groups
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape

Axes = frozenset[int]


class Bounds(NamedTuple):
    """For bools, whether all are true and whether any may be. NaN means that nothing is known."""

    low: ir.Value
    high: ir.Value

    def map(self, change: Callable[[ir.Value], ir.Value]) -> Bounds:
        return Bounds(change(self.low), change(self.high))


def _tiled(value: ir.Value, axes: Axes) -> list[Size]:
    return [
        sizes.ceil_div(size, TILE) if axis in axes else size
        for axis, size in enumerate(shape(value))
    ]


class TileBounds:
    def __init__(self) -> None:
        self._known: dict[tuple[ir.Value, Axes], Bounds] = {}

    def of(self, value: ir.Value, axes: Axes) -> Bounds:
        """In the value's shape, but with one entry for each tile along the axes."""
        axes = frozenset(axis for axis in axes if shape(value)[axis] != 1)
        if not axes:
            return Bounds(value, value)
        if (value, axes) not in self._known:
            op = producer(value)
            self._known[value, axes] = (op and self._by_rule(op, axes)) or _by_reduction(
                value, axes
            )
        return self._known[value, axes]

    def _by_rule(self, op: ir.Operation, axes: Axes) -> Bounds | None:
        tiled = _tiled(op.result, axes)
        if kind_of(op) == Kind.GENERATED:
            first = operations.rebuild(op, [], tiled)
            if attribute(op, "axis") not in axes:
                return Bounds(first, first)
            first = ops.elementwise("mul", first, ops.full_like(first, TILE))
            last = ops.elementwise("add", first, ops.full_like(first, TILE - 1))
            end = ops.size(shape(op.result)[attribute(op, "axis")] - 1, tiled)
            return Bounds(first, ops.elementwise("min", last, end))
        if (sources := _source_axes(op)) is not None:
            if op.name == "oar.reshape" and not axes <= sources.keys():
                return None
            inner = self.of(op.operands[0], frozenset(sources[a] for a in axes if a in sources))
            return inner.map(lambda bound: operations.rebuild(op, [bound], tiled))
        if len(axes) > 1 and _has_rule(op):
            return _RULES[op.name](op, *(self.of(operand, axes) for operand in op.operands))
        return None


def _source_axes(op: ir.Operation) -> Mapping[int, int] | None:
    """For the axes of a view that are axes of its source."""
    if op.name == "oar.transpose":
        return dict(enumerate(attribute(op, "permutation")))
    if op.name == "oar.broadcast":
        return {axis: source for source, axis in enumerate(attribute(op, "axes"))}
    if op.name != "oar.reshape":
        return None
    kept = {}
    for group in axis_groups(op):
        before, after = (
            [axis for axis in run if shape(value)[axis] != 1]
            for run, value in zip(group, (op.operands[0], op.result), strict=True)
        )
        if len(before) == len(after) == 1:
            kept[after[0]] = before[0]
    return kept


def _by_reduction(value: ir.Value, axes: Axes) -> Bounds:
    tiled = _tiled(value, axes)
    split: list[Size] = []
    inner, spare = [], []
    for axis, (size, count) in enumerate(zip(shape(value), tiled, strict=True)):
        length = 1 if axis not in axes else size if count == 1 else TILE
        split += [count, length]
        inner.append(2 * axis + 1)
        spare.append(count * length - size)

    def extreme(kind: str) -> ir.Value:
        padded = ops.pad(value, [0] * len(spare), spare, identity(kind, dtype(value)))
        return ops.reduce(kind, ops.reshape(padded, split), inner)

    return Bounds(extreme("min"), extreme("max"))


def _has_rule(op: ir.Operation) -> bool:
    if op.name not in _RULES:
        return False
    source, result = dtype(op.operands[-1]), dtype(op.result)
    if op.name in ("oar.and", "oar.or", "oar.not"):
        return result == BOOL
    if op.name == "oar.mul":
        return dtypes.is_float(result)
    if op.name in ("oar.add", "oar.sub", "oar.neg", "oar.abs"):
        return result.kind != "u"
    return op.name != "oar.cast" or result == BOOL or _keeps_order(source, result)


def _keeps_order(source: DType, result: DType) -> bool:
    if dtypes.is_float(result) or dtypes.is_float(source):
        return dtypes.is_float(result)
    (lowest, highest), (low, high) = dtypes.value_range(result), dtypes.value_range(source)
    return lowest <= low and high <= highest


def _monotone(op: ir.Operation, *operands: Bounds) -> Bounds:
    return Bounds(
        *(operations.rebuild(op, ends, shape(ends[0])) for ends in zip(*operands, strict=True))
    )


def _not(value: ir.Value) -> ir.Value:
    return ops.elementwise("not", value)


def _negation(bounds: Bounds) -> Bounds:
    return Bounds(_not(bounds.high), _not(bounds.low))


def _less(left: Bounds, right: Bounds, strictly: bool) -> Bounds:
    always = ops.compare("lt" if strictly else "le", left.high, right.low)
    never = ops.compare("ge" if strictly else "gt", left.low, right.high)
    return Bounds(always, _not(never))


def _comparison(predicate: str, left: Bounds, right: Bounds) -> Bounds:
    if predicate in ("eq", "ne"):
        pairs = zip(_less(left, right, False), _less(right, left, False), strict=True)
        equal = Bounds(*(ops.elementwise("and", *pair) for pair in pairs))
        return equal if predicate == "eq" else _negation(equal)
    left, right = (left, right) if predicate[0] == "l" else (right, left)
    return _less(left, right, predicate[1] == "t")


def _cast(op: ir.Operation, source: Bounds) -> Bounds:
    if dtype(op.result) != BOOL:
        return _monotone(op, source)
    return _comparison("ne", source, source.map(lambda bound: ops.full_like(bound, 0)))


def _select(_: ir.Operation, condition: Bounds, on_true: Bounds, on_false: Bounds) -> Bounds:
    def end(kind: str, first: ir.Value, second: ir.Value) -> ir.Value:
        is_bool = dtype(first) == BOOL
        either = ops.elementwise(
            {"min": "and", "max": "or"}[kind] if is_bool else kind, first, second
        )
        return ops.select(condition.low, first, ops.select(condition.high, either, second))

    return Bounds(end("min", on_true.low, on_false.low), end("max", on_true.high, on_false.high))


def _product(_: ir.Operation, left: Bounds, right: Bounds) -> Bounds:
    corners = [ops.elementwise("mul", a, b) for a in left for b in right]
    ends = (functools.partial(ops.elementwise, kind) for kind in ("min", "max"))
    return Bounds(*(functools.reduce(end, corners) for end in ends))


def _sum(op: ir.Operation, *operands: Bounds) -> Bounds:
    """Of add, sub, neg or abs. Nothing is known of integers that are large enough to wrap."""
    *others, last = operands
    if op.name == "oar.abs":
        negated = last.map(functools.partial(ops.elementwise, "neg"))
        low = ops.elementwise(
            "max", ops.elementwise("max", last.low, negated.high), ops.full_like(last.low, 0)
        )
        result = Bounds(low, ops.elementwise("max", last.high, negated.low))
    else:
        result = _monotone(
            op, *others, last if op.name == "oar.add" else Bounds(last.high, last.low)
        )
    if dtypes.is_float(dtype(op.result)):
        return result
    lowest, highest = dtypes.value_range(dtype(op.result))
    small = [
        ops.compare(predicate, bound, ops.full_like(bound, limit // 2))
        for operand in operands
        for predicate, bound, limit in (("gt", operand.low, lowest), ("lt", operand.high, highest))
    ]
    is_safe = functools.reduce(functools.partial(ops.elementwise, "and"), small)
    ends = zip(result, (lowest, highest), strict=True)
    return Bounds(*(ops.select(is_safe, end, ops.full_like(end, limit)) for end, limit in ends))


_RULES: Mapping[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("oar.and", "oar.or", "oar.min", "oar.max"), _monotone),
    **dict.fromkeys(("oar.add", "oar.sub", "oar.neg", "oar.abs"), _sum),
    "oar.not": lambda _, operand: _negation(operand),
    "oar.compare": lambda op, left, right: _comparison(attribute(op, "predicate"), left, right),
    "oar.cast": _cast,
    "oar.select": _select,
    "oar.mul": _product,
}
