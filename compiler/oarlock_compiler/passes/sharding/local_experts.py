"""One device's part of a routed matmul, whose matrices may be on other devices.

Partitioning only marks such a product. `route_rows` then takes all that share their choices
together, so that the rows stay with their experts from the first product to the last.
"""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.rewriting import clean_up
from oarlock_compiler.passes.sharding import shares
from oarlock_compiler.passes.sharding.local_ops import Split, same_op
from oarlock_compiler.passes.sharding.routes import Dispatch, InPlace, Route
from oarlock_dialects import layouts, operations, ops, tensors
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program
from oarlock_dialects.ranks import mentioned_dimensions
from oarlock_dialects.rules import RULES, Kind, kind_of, signature_of
from oarlock_dialects.signatures import Role, factors_in
from oarlock_dialects.sizes import Size

# On a marked product: the axes that split its matrices, their number on all devices together, and
# whether those axes split the rows too.
_MARK = "oar.route"
# On one device's product: how many devices share the work on the rows that it has room for.
SHARED_BY = "oar.shared_by"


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
    # Only the terms need their padding filled, which can be done wherever a row is.
    held = split.sharding(0)
    left = split.supplier.local(split.op.operands[0], held)
    operands = [shares.fill_padding(left, held.with_layout(0, ()), 0), split.operand(1), choices]
    return rebuild(split.op, operands, split.shape, **{_MARK: mark})


def local_routed_outer(split: Split) -> ir.Value:
    """The rows of other devices' experts count for none here."""
    left, right, choices = split.operands()
    if layout := split.sharding(-1).dimensions[0]:
        own, is_here = shares.local_index(choices, layout)
        is_chosen = ops.compare("ge", choices, ops.full_like(choices, 0))
        choices = ops.select(
            ops.elementwise("and", is_here, is_chosen), own, ops.full_like(own, -1)
        )
    return rebuild(split.op, [left, right, choices], split.shape)


def route_rows(program: Program) -> None:
    bodies = (operations.ops_in(operations.body(f)) for f in program.entry_points())
    if any(_MARK in op.attributes for body in bodies for op in body):
        # Equal choices become one value.
        clean_up(program)
        for function in program.entry_points():
            _route_rows(function, program.mesh())
        clean_up(program)


def _route_rows(function: ir.Operation, mesh: Axes) -> None:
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
                visits[key] = _Visit(route, uniform[axes], device_count(axes))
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

    def __init__(self, route: Route, uniform: set[ir.Value], devices: int) -> None:
        self._route, self._uniform, self._devices = route, uniform, devices
        # For values that have a row for each choice, those rows as the experts' devices have them.
        self._there: dict[ir.Value, ir.Value] = {}

    def multiply(self, op: ir.Operation, rows: ir.Value, matrices: ir.Value) -> ir.Value:
        route = self._route
        if not (self._there and self._can_repeat(rows)):
            self._there[rows] = route.send(rows)
        operands = [self._repeat(rows), matrices, route.local_choices]
        noted = {_MARK: None, SHARED_BY: self._devices}
        product = rebuild(op, operands, self._shape_there(op.result), **noted)
        result = route.bring_back(product)
        self._there |= dict.fromkeys(route.complete_forms(result, op.result), product)
        return result

    def _shape_there(self, value: ir.Value) -> list[Size]:
        return [tensors.shape(self._route.local_choices)[0], *tensors.shape(value)[1:]]

    def _can_repeat(self, value: ir.Value) -> bool:
        """Whether it follows from what is there already."""
        seen, pending = set(self._there), [value]
        while pending:
            op = producer(each := pending.pop())
            if each in seen or (op and self._reads_by_choice(op)):
                continue
            if op is None or (by_row := _operands_by_row(op)) is None:
                return False
            if not self._uniform.issuperset(
                v for n, v in enumerate(op.operands) if n not in by_row
            ):
                return False
            seen.add(each)
            pending += (op.operands[number] for number in by_row)
        return True

    def _repeat(self, value: ir.Value) -> ir.Value:
        if value not in self._there:
            op, shape = value.owner.operation, self._shape_there(value)
            operands = list(op.operands)
            if self._reads_by_choice(op):
                operands[1] = ops.broadcast(self._route.chosen_experts(), shape, [0])
            for number in _operands_by_row(op) or ():
                operands[number] = self._repeat(operands[number])
            with op.location:
                self._there[value] = rebuild(op, operands, shape)
        return self._there[value]

    def _reads_by_choice(self, op: ir.Operation) -> bool:
        """Whether it takes each row's entry from a table with one for each expert, as of biases."""
        if op.name != "oar.gather" or len(op.operands) != 2 or op.operands[0] not in self._uniform:
            return False
        table, indices = op.operands
        spread = producer(indices, "oar.broadcast")
        return (
            attribute(op, "axes") == (-1, *range(1, tensors.rank(op.result)))
            and tensors.shape(table)[0] == self._route.experts
            and spread is not None
            and attribute(spread, "axes") == (0,)
            and (spread.operands[0], attribute(op, "wrap")) == _indices_behind(self._route)
        )


def _indices_behind(route: Route) -> tuple[ir.Value, bool | None] | None:
    """Those that `recognize-experts` has checked to make the choices, and whether they wrap."""
    choices = route.choices
    masked = producer(choices, "oar.select")
    if masked and ops.splat_value(masked.operands[2]) == -1:
        choices = masked.operands[1]
    check = producer(choices, "oar.gather")
    if check is None or not producer(check.operands[0], "oar.iota"):
        return None
    is_whole = tensors.shape(check.operands[0]) == (route.experts,)
    return (check.operands[1], attribute(check, "wrap")) if is_whole else None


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
