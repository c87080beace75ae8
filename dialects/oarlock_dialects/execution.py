"""The order in which an interpreter runs a function's ops, through its branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.ops.control import CONTROL, ENTER, LEAVE, MERGE, parts_of
from oarlock_dialects.scopes import Loop, Scopes, conditions_in

_Data = TypeVar("_Data")


def steps(
    function: ir.Operation, values: dict[ir.Value, _Data], is_true: Callable[[_Data], bool]
) -> Iterator[tuple[ir.Operation, list[_Data]]]:
    """Each op but the return, with its operands. The caller adds its results to `values`.

    An op of control flow comes with one operand, which is its result.
    """
    body = operations.ops_in(operations.body(function))
    if any(op.name in CONTROL for op in body):
        scopes = Scopes(function)
        scopes.check()
        yield from _Walk(scopes, values, is_true).through(scopes.items()[:-1])
        return
    last = {operand: position for position, op in enumerate(body) for operand in op.operands}
    for position, op in enumerate(body[:-1]):
        yield op, [values[operand] for operand in op.operands]
        for operand in set(op.operands):
            if last[operand] == position:
                del values[operand]


class _Walk(Generic[_Data]):
    def __init__(
        self, scopes: Scopes, values: dict[ir.Value, _Data], is_true: Callable[[_Data], bool]
    ) -> None:
        self._scopes, self._values, self._is_true = scopes, values, is_true
        # By the result of its `oar.repeat`, each loop's variables after the latest iteration.
        self._variables: dict[ir.Value, list[_Data]] = {}

    def through(
        self, items: Sequence[ir.Operation | Loop]
    ) -> Iterator[tuple[ir.Operation, list[_Data]]]:
        for item in items:
            if isinstance(item, Loop):
                yield from self._iterations(item) if self._runs(item.repeat) else ()
            elif self._runs(item):
                yield item, self._operands(item)

    def _runs(self, op: ir.Operation) -> bool:
        """A predicate may be missing or stale, but only where another condition fails."""
        return all(
            predicate in self._values and self._is_true(self._values[predicate]) == holds
            for predicate, holds in conditions_in(self._scopes.of(op))
        )

    def _operands(self, op: ir.Operation) -> list[_Data]:
        operands = list(op.operands)
        if op.name == LEAVE:
            return [self._variables[operands[0]][operations.attribute(op, "index")]]
        if op.name == MERGE:
            operands = [operands[0 if self._is_true(self._values[operands[2]]) else 1]]
        return [self._values[value] for value in (operands[:1] if op.name == ENTER else operands)]

    def _iterations(self, loop: Loop) -> Iterator[tuple[ir.Operation, list[_Data]]]:
        _, following, predicate = parts_of(loop.repeat)
        variables = [self._values[op.operands[0]] for op in loop.carries]
        goes_on = True
        while goes_on:
            yield from ((op, [data]) for op, data in zip(loop.carries, variables, strict=True))
            yield from self.through(loop.body)
            variables = [self._values[value] for value in following]
            goes_on = self._is_true(self._values[predicate])
        self._variables[loop.repeat.result] = variables
        yield loop.repeat, [self._values[predicate]]
