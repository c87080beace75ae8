"""Builds whole branches and loops, from functions that build their insides.

Those may use any value that was built before. Their ops stay in the function's one block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import complexes, operations, ops, sizes, tensors
from oarlock_dialects.dtypes import BOOL, I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops import control, randomness
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.scopes import can_fail

Values = Sequence[ir.Value]


def cond(
    predicate: ir.Value, on_true: Callable[[], Values], on_false: Callable[[], Values]
) -> list[ir.Value]:
    """The predicate is one bool, and the two give values of the same types."""
    results: list[Values] = []

    def side(build: Callable[[], Values], holds: bool) -> list[ir.Value]:
        branch = _Branch(predicate, holds)
        results.append(build())
        _require_types(results[-1], results[0], "the two branches give")
        return branch.close(_real_parts(results[-1]))

    pairs = zip(side(on_true, True), side(on_false, False), strict=True)
    return _joined([control.merge(predicate, *pair) for pair in pairs], results[0])


def while_loop(
    goes_on: Callable[[Values], ir.Value],
    body: Callable[[Values], Values],
    start: Values,
    limit: int | None = None,
) -> list[ir.Value]:
    """It also ends after `limit` iterations, which is at least 1. `goes_on` is built twice."""

    def at_least_once() -> Values:
        carried = [control.carry(x) for x in (ops.full([], 0, I64), *_real_parts(start))]
        done, *variables = carried
        with randomness.varying_with(done):
            following = body(_joined(variables, start))
            _require_types(following, start, "the loop's body and its start give")
            again, count = Term(goes_on(following)), Term(done) + 1
        if limit is not None:
            again &= count < limit
        loop = control.repeat(carried, [count.value, *_real_parts(following)], again.value, limit)
        return _joined([control.leave(loop, index) for index in range(1, len(carried))], start)

    return cond(goes_on(start), at_least_once, lambda: start)


def _require_types(values: Values, others: Values, subject: str) -> None:
    described = [
        ", ".join(f"{tensors.dtype(v)} {sizes.format_shape(tensors.shape(v))}" for v in side)
        for side in (values, others)
    ]
    if described[0] != described[1]:
        raise CompileError(
            f"{subject} different types, ({described[0]}) and ({described[1]}); "
            "no shape or dtype may depend on the data"
        )


def _real_parts(values: Values) -> list[ir.Value]:
    return [x for v in values for x in (complexes.parts(v) if complexes.is_complex(v) else [v])]


def _joined(real_parts: Values, like: Values) -> list[ir.Value]:
    rest = iter(real_parts)
    return [
        complexes.join(next(rest), next(rest)) if complexes.is_complex(value) else next(rest)
        for value in like
    ]


def confine(op: ir.Operation, predicate: ir.Value, holds: bool) -> None:
    """Puts an op inside a branch, whatever its operands are."""
    last = len(op.operands) - 1
    with ir.InsertionPoint(op), op.location:
        op.operands[last] = control.enter(op.operands[last], predicate, holds)


def in_block_order(found: set[ir.Operation]) -> list[ir.Operation]:
    def compare(first: ir.Operation, second: ir.Operation) -> int:
        return -1 if first.is_before_in_block(second) else 1

    return sorted(found, key=functools.cmp_to_key(compare))


class _Branch:
    """The ops from now until `close` come to take each older value through an `oar.enter`."""

    def __init__(self, predicate: ir.Value, holds: bool) -> None:
        self._predicate, self._holds = predicate, holds
        self._start = ops.full([], False, BOOL).owner.operation
        self._entered: dict[ir.Value, ir.Value] = {}

    def close(self, results: Values) -> list[ir.Value]:
        inside: set[ir.Value] = set()
        for op in self._own_ops(results):
            with ir.InsertionPoint(op), op.location:
                for position, operand in enumerate(op.operands):
                    if not _names_a_derivative(op, position):
                        op.operands[position] = self._enter(operand)
            if any(v in inside or self._is_entered(v) for v in op.operands):
                inside.update(op.results)
            elif can_fail(op) and op.operands:
                confine(op, self._predicate, self._holds)
                inside.update(op.results)
        results = list(map(self._enter, results))
        self._start.erase()
        return results

    def _own_ops(self, results: Values) -> list[ir.Operation]:
        found: set[ir.Operation] = set()
        pending = list(results)
        while pending:
            value = pending.pop()
            if not self._is_older(value) and (op := value.owner.operation) not in found:
                found.add(op)
                pending += op.operands
        return in_block_order(found)

    def _is_older(self, value: ir.Value) -> bool:
        """Weights and views count as older too, since a tracer may keep one for later use."""
        op = operations.producer(value)
        if op is None or kind_of(op) == Kind.STORED or op.is_before_in_block(self._start):
            return True
        return kind_of(op) == Kind.VIEW and self._is_older(op.operands[0])

    def _is_entered(self, value: ir.Value) -> bool:
        op = operations.producer(value)
        while op and kind_of(op) == Kind.VIEW:
            op = operations.producer(op.operands[0])
        return op is not None and op.name == control.ENTER and op.operands[1] == self._predicate

    def _enter(self, value: ir.Value) -> ir.Value:
        """Before any views, which their user can then still absorb."""
        op = operations.producer(value)
        if kind_of(op) == Kind.GENERATED or not self._is_older(value):
            return value
        if value not in self._entered:
            if op and kind_of(op) == Kind.VIEW:
                source = self._enter(op.operands[0])
                self._entered[value] = operations.rebuild(op, [source], tensors.shape(value))
            else:
                self._entered[value] = control.enter(value, self._predicate, self._holds)
        return self._entered[value]


def _names_a_derivative(op: ir.Operation, position: int) -> bool:
    """The variable and the outputs of an `oar.gradient` say which it is, and are not read."""
    return op.name == "oar.gradient" and position <= len(op.operands) // 2
