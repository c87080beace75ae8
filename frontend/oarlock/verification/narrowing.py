"""Finds a few ops on which a wrong pass is still wrong."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from mlir import ir

from oarlock.verification import errors
from oarlock.verification.calls import Call
from oarlock.verification.errors import Difference, Tolerance
from oarlock.verification.excerpts import call_of, cone, cut_out
from oarlock.verification.findings import Excerpt
from oarlock.verification.interpreting import every_value, interpret
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of

# Beyond this many ops, trying each in turn takes too long.
_MOST_TRIED_SINGLY = 60


class Narrowing:
    """`program` is what the pass was given. A trial runs the pass on an excerpt of it."""

    def __init__(self, program: Program, step: Pass, call: Call, tolerance: Tolerance) -> None:
        self._program, self._step, self._call, self._tolerance = program, step, call, tolerance
        function = program.functions()[call.function]
        self._values = every_value(program, call)
        body = [op for op in operations.ops_in(operations.body(function)) if op.name in RULES]
        constants = find_constants(function)
        # Passes look through these, so every excerpt takes its own along.
        self._fixed = {op for op in body if op.result in constants or kind_of(op) == Kind.GENERATED}
        self._ops = [op for op in body if op.name != "oar.state" and op.name != "oar.weight"]

    def smallest(self) -> tuple[Excerpt, ir.Operation, Difference] | None:
        """The excerpt, the op whose result goes wrong, and how. None if only the whole shows it."""
        ops = self._ops
        end = bisect.bisect(range(len(ops) + 1), False, key=lambda n: self._fails(ops[:n]))
        if end > len(ops):
            return None
        results = self._live_results(ops[:end])
        wrong = results[int(self._trial(ops[:end], results)[1].name.removeprefix("output"))]
        if self._fails(ops[:end], [wrong]):
            results = [wrong]
        members = self._behind(results, ops[:end])
        start = bisect.bisect(
            range(len(members)), False, key=lambda n: not self._fails(members[n:], results)
        )
        members = members[max(start - 1, 0) :]
        for op in members[:-1] if len(members) <= _MOST_TRIED_SINGLY else ():
            fewer = self._behind(results, [other for other in members if other != op])
            if len(fewer) < len(members) and self._fails(fewer, results):
                members = fewer
        if op := operations.producer(wrong):
            self._fixed = self._without_needless_constants(members, results)
            excerpt, difference = self._trial(members, results)
            if difference.is_too_large:
                return excerpt, op, difference
        return None

    def _without_needless_constants(
        self, members: Sequence[ir.Operation], results: Sequence[ir.Value]
    ) -> set[ir.Operation]:
        """Weights become inputs, unless the fault needs them to be constant."""
        fixed = self._fixed
        self._fixed = {op for op in fixed if kind_of(op) == Kind.GENERATED}
        return self._fixed if self._fails(members, results) else fixed

    def _behind(
        self, results: Sequence[ir.Value], among: Sequence[ir.Operation]
    ) -> list[ir.Operation]:
        needed = set(cone(results, set(among).__contains__))
        return [op for op in among if op in needed]

    def _live_results(self, members: Sequence[ir.Operation]) -> list[ir.Value]:
        inside = set(members)
        return [
            op.result
            for op in members
            if not inside.issuperset(operations.users(op.result))
            if op not in self._fixed
            or any(u.name not in RULES for u in operations.users(op.result))
        ]

    def _fails(
        self, members: Sequence[ir.Operation], results: Sequence[ir.Value] | None = None
    ) -> bool:
        results = self._live_results(members) if results is None else results
        return bool(results) and self._trial(members, results)[1].is_too_large

    def _trial(
        self, members: Sequence[ir.Operation], results: Sequence[ir.Value]
    ) -> tuple[Excerpt, Difference]:
        taken = cone(results, {*members, *self._fixed}.__contains__)
        excerpt = cut_out(self._program, taken, results, self._values, self._call.dimensions)
        changed = excerpt.program.copy()
        try:
            self._step.apply(changed)
            actual = interpret(changed, call_of(excerpt, self._call.dimensions))
        except CompileError:
            # The pass needs more of the program than this.
            return excerpt, Difference()
        expected = {f"output{n}": [self._values[value]] for n, value in enumerate(results)}
        return excerpt, errors.compare_all(actual, expected, self._tolerance)
