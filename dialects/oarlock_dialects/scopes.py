"""Finds the branches and the loops that each op of a function is inside."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.control import CARRY, CONTROL, COPY, ENTER, MERGE, REPEAT, parts_of
from oarlock_dialects.rules import RULES


class Condition(NamedTuple):
    predicate: ir.Value
    holds: bool


# An op runs if all of the conditions hold, in each iteration of the loops, each an `oar.repeat`.
Scope = frozenset[Condition | ir.Operation]
OUTERMOST: Scope = frozenset()


@dataclass(eq=False)
class Loop:
    repeat: ir.Operation
    # Without the `oar.carry` ops and the `oar.repeat`.
    body: list[ir.Operation | Loop]

    @property
    def carries(self) -> list[ir.Operation]:
        return [value.owner.operation for value in parts_of(self.repeat)[0]]


def has_control_flow(function: ir.Operation) -> bool:
    return any(op.name in CONTROL for op in operations.ops_in(operations.body(function)))


def can_fail(op: ir.Operation) -> bool:
    """Whether running it when it need not run may show: a loop might never end."""
    rules = RULES.get(op.name)
    return op.name in (REPEAT, "oar.custom") or bool(rules and rules.check(op))


def conditions_in(scope: Scope) -> set[Condition]:
    return {part for part in scope if isinstance(part, Condition)}


def loops_in(scope: Scope) -> set[ir.Operation]:
    return {part for part in scope if not isinstance(part, Condition)}


def exclude_each_other(first: Scope, second: Scope) -> bool:
    return any(
        Condition(predicate, not holds) in second for predicate, holds in conditions_in(first)
    )


def _target_name(update: ir.Operation) -> str:
    state = operations.producer(update.operands[0])
    return "" if state is None else str(operations.attribute(state, "name"))


class Scopes:
    """An `oar.repeat` is outside its own loop, and an `oar.carry` inside.

    It no longer knows an op whose operands or attributes have changed.
    """

    def __init__(self, function: ir.Operation) -> None:
        self._ops = operations.ops_in(operations.body(function))
        self._scopes: dict[ir.Operation, Scope] = {}
        if not any(op.name in CONTROL for op in self._ops):
            return
        self._loops = {v: op for op in self._ops if op.name == REPEAT for v in parts_of(op)[0]}
        for op in self._ops:
            self._scopes[op] = self._from_operands(op)
        whole = {scope: self._with_surroundings(scope) for scope in set(self._scopes.values())}
        self._scopes = {op: whole[scope] for op, scope in self._scopes.items()}
        for op in self._ops:
            for use in op.result.uses if op.name == COPY else ():
                if (user := use.owner.operation).name != COPY:
                    self._scopes[op] = self.of_use(user, use.operand_number)

    def of(self, op: ir.Operation | None) -> Scope:
        return self._scopes.get(op, OUTERMOST)

    def of_use(self, op: ir.Operation, position: int) -> Scope:
        """Where an op reads one of its operands."""
        scope = self.of(op)
        if op.name == MERGE and position < 2:
            return scope | {Condition(op.operands[2], position == 0)}
        if op.name == CARRY:
            return self.of(self._loops.get(op.result))
        return scope | {op} if op.name == REPEAT else scope

    def items(self) -> list[ir.Operation | Loop]:
        """The ops in their order, with each loop's gathered at its end."""
        bodies: dict[ir.Operation | None, list[ir.Operation | Loop]] = defaultdict(list)
        for op in self._ops:
            if op.name != CARRY:
                around = max(loops_in(self.of(op)), key=lambda x: len(self.of(x)), default=None)
                bodies[around].append(Loop(op, bodies.pop(op, [])) if op.name == REPEAT else op)
        return bodies[None]

    def check(self) -> None:
        """Refuses a function that is wrongly nested."""
        if not self._scopes:
            return
        carried = [v for op in self._ops if op.name == REPEAT for v in parts_of(op)[0]]
        if len(carried) != len(self._loops):
            raise CompileError("an oar.carry can be only one variable of one loop")
        for op in self._ops:
            if op.name == CARRY and op.result not in self._loops:
                raise CompileError(f"{operations.where(op)} starts a loop that has no end")
            if op.name == "oar.update" and self.of(op) and "#" in (name := _target_name(op)):
                raise CompileError(
                    f"the state {name!r} would be updated inside a branch or a loop; give that "
                    "layer a recipe that keeps no state"
                )
            if op.name in ("func.return", "oar.update", "oar.append") and self.of(op):
                raise CompileError(
                    f"{operations.where(self._escaping(op))} is inside a branch or a loop, but its "
                    "result is used outside; return it from the branch, or carry it in the loop"
                )

    def _escaping(self, op: ir.Operation) -> ir.Operation:
        """The op behind this one that the user built inside the scope, as far as one can tell."""
        inside = (p for p in map(operations.producer, op.operands) if self.of(p))
        return next(filter(None, inside))

    def _from_operands(self, op: ir.Operation) -> Scope:
        scopes = [self.of(operations.producer(value)) for value in op.operands]
        if op.name == MERGE:
            for position, holds in enumerate((True, False)):
                scopes[position] -= {Condition(op.operands[2], holds)}
        scope = OUTERMOST.union(*scopes)
        if op.name == ENTER:
            return scope | {Condition(op.operands[1], "negated" not in op.attributes)}
        if op.name == CARRY and op.result in self._loops:
            return scope | {self._loops[op.result]}
        return scope - {op} if op.name == REPEAT else scope

    def _with_surroundings(self, scope: Scope) -> Scope:
        """A loop's body is inside whatever any part of the loop is."""
        while (wider := scope.union(*map(self.of, loops_in(scope)))) != scope:
            scope = wider
        return scope
