"""One device's part of a routed matmul, whose matrices may be on other devices.

Partitioning only marks such a product. `route_rows` then takes all that share their choices
together, so that the rows stay with their experts from the first product to the last.
"""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.sharding.local_ops import Split, same_op
from oarlock_compiler.passes.sharding.routes import Dispatch, InPlace
from oarlock_dialects import layouts, operations, ops, tensors
from oarlock_dialects.mesh import Axes
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.ranks import mentioned_dimensions
from oarlock_dialects.rules import RULES, Kind, kind_of, signature_of
from oarlock_dialects.signatures import Role, factors_in

# On a marked product: the axes that split its matrices, their number on all devices together, and
# whether those axes split the rows too.
_MARK = "oar.route"


def local_routed_matmul(split: Split) -> ir.Value:
    assert split.signature.dispatch is not None
    rows, experts = (layouts.axes_of(split.assignment.get(f, ())) for f in split.signature.dispatch)
    if not experts:
        return same_op(split)
    # A row of padding chooses nothing, and so does not travel.
    choices = split.supplier.local(split.op.operands[2], split.sharding(2), -1)
    mark = {
        "axes": [axis.name for axis in experts],
        "experts": tensors.sizes_attribute(tensors.shape(split.op.operands[1])[:1]),
        "travels": experts[0] in rows,
    }
    operands = [split.operand(0), split.operand(1), choices]
    return rebuild(split.op, operands, split.shape, **{_MARK: mark})


def route_rows(function: ir.Operation, mesh: Axes) -> None:
    """Equal values must have been merged."""
    body = operations.ops_in(operations.body(function))
    visits: dict[tuple[ir.Value, ir.Attribute], _Visit] = {}
    uniform: dict[Axes, set[ir.Value]] = {}
    for op in [op for op in body if _MARK in op.attributes]:
        mark, (rows, matrices, choices) = attribute(op, _MARK), op.operands
        axes = tuple(axis for name in mark["axes"] for axis in mesh if axis.name == name)
        key = (choices, op.attributes[_MARK])
        with ir.InsertionPoint(op), op.location:
            if axes not in uniform:
                uniform[axes] = _find_uniform(body, axes)
            if key not in visits:
                kind = Dispatch if "travels" in mark else InPlace
                route = kind(choices, axes, mark["experts"][0], tensors.shape(matrices)[0])
                visits[key] = _Visit(route, uniform[axes])
            op.result.replace_all_uses_with(visits[key].multiply(op, rows, matrices))


def _find_uniform(body: list[ir.Operation], axes: Axes) -> set[ir.Value]:
    """Some values that are surely the same along these axes: those that come from no input."""
    uniform: set[ir.Value] = set()
    coordinates = {axis.coordinate for axis in axes}
    for op in body:
        is_own = op.name not in RULES or not coordinates.isdisjoint(mentioned_dimensions(op))
        if not is_own and uniform.issuperset(op.operands):
            uniform.add(op.result)
    return uniform


class _Visit:
    """The work that is done on some rows while they are with their experts."""

    def __init__(self, route: Dispatch | InPlace, uniform: set[ir.Value]) -> None:
        self._route, self._uniform = route, uniform
        # For values that have a row for each choice, those rows as the experts' devices have them.
        self._there: dict[ir.Value, ir.Value] = {}

    def multiply(self, op: ir.Operation, rows: ir.Value, matrices: ir.Value) -> ir.Value:
        route = self._route
        there = self._repeat(rows) or self._there.setdefault(rows, route.send(rows))
        shape = [tensors.shape(there)[0], tensors.shape(op.result)[1]]
        product = rebuild(op, [there, matrices, route.local_choices], shape, **{_MARK: None})
        result = route.bring_back(product)
        if isinstance(route, Dispatch):
            self._there[result] = product
            return result
        for user in operations.users(op.result):
            if route.sums_over_experts(user):
                self._there[user.result] = product
        return result

    def _repeat(self, value: ir.Value) -> ir.Value | None:
        """Computes it again from what is there, unless that needs more rows to be sent."""
        steps, pending = {}, [value]
        while self._there and pending:
            each = pending.pop()
            if each in self._there or each in steps:
                continue
            op = producer(each)
            by_row = op and _operands_by_row(op)
            if op is None or by_row is None or not self._has_the_rest(op, by_row):
                return None
            steps[each] = (op, by_row)
            pending += (op.operands[number] for number in by_row)
        return self._build(value, steps) if self._there else None

    def _has_the_rest(self, op: ir.Operation, by_row: list[int]) -> bool:
        others = (value for number, value in enumerate(op.operands) if number not in by_row)
        return self._uniform.issuperset(others)

    def _build(
        self, value: ir.Value, steps: dict[ir.Value, tuple[ir.Operation, list[int]]]
    ) -> ir.Value:
        if value not in self._there:
            op, by_row = steps[value]
            operands = [
                self._build(operand, steps) if number in by_row else operand
                for number, operand in enumerate(op.operands)
            ]
            shape = [tensors.shape(self._route.local_choices)[0], *tensors.shape(value)[1:]]
            with op.location:
                self._there[value] = rebuild(op, operands, shape)
        return self._there[value]


def _operands_by_row(op: ir.Operation) -> list[int] | None:
    """Those that have a row for each of the result's. None unless each row is computed alike, from
    only its own, and by an op that no row can make fail."""
    if op.name not in RULES or kind_of(op) == Kind.STORED or RULES[op.name].check(op):
        return None
    if kind_of(op) == Kind.GENERATED or has_factors(op):
        return [] if ops.splat_value(op.result) is not None else None
    *operands, (rows, *_) = signature_of(op).tensors
    if not isinstance(rows, tuple) or any(factor.role != Role.PARALLEL for factor in rows):
        return None
    by_row = [number for number, each in enumerate(operands) if each[:1] == (rows,)]
    others = (d for number, each in enumerate(operands) for d in each[number in by_row :])
    return by_row if all(set(rows).isdisjoint(factors_in(d)) for d in others) else None
