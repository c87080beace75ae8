"""Lays out an entry point's steps in one list, with the jumps that its branches and loops need."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_dialects.scopes import OUTERMOST, Condition, Scope, conditions_in


class StepList:
    def __init__(self) -> None:
        self._steps: list[plan.Step] = []
        # The step that reads each predicate.
        self._tests: dict[ir.Value, int] = {}
        # What the jumps around the enclosing loops have made sure of.
        self._known: set[Condition] = set()
        # The further conditions of the latest steps, and the jumps over those, by their indices.
        self._latest: set[Condition] = set()
        self._jumps: dict[int, plan.Jump] = {}

    def add(self, step: plan.Step, scope: Scope = OUTERMOST) -> int:
        """Returns the step's index."""
        self._require(conditions_in(scope) - self._known)
        self._steps.append(step)
        return len(self._steps) - 1

    def test(self, predicate: ir.Value, buffer: plan.Buffer, scope: Scope) -> None:
        self._tests[predicate] = self.add(plan.Test(buffer), scope)

    @contextlib.contextmanager
    def loop(self, scope: Scope, goes_on: plan.Buffer) -> Iterator[None]:
        self._require(set())
        outer, own = self._known, conditions_in(scope) - self._known
        jumps, self._known = self._jumps_unless(own), outer | own
        start = len(self._steps)
        yield
        self.add(plan.Jump(self.add(plan.Test(goes_on)), True, start))
        self._land(jumps)
        self._known = outer

    def finish(self) -> tuple[plan.Step, ...]:
        self._require(set())
        return tuple(self._steps)

    def _require(self, conditions: set[Condition]) -> None:
        if conditions != self._latest:
            self._land(self._jumps)
            self._latest, self._jumps = conditions, self._jumps_unless(conditions)

    def _jumps_unless(self, conditions: set[Condition]) -> dict[int, plan.Jump]:
        tests = sorted((self._tests[predicate], holds) for predicate, holds in conditions)
        jumps = [plan.Jump(test, not holds, target=0) for test, holds in tests]
        self._steps += jumps
        return dict(enumerate(jumps, len(self._steps) - len(jumps)))

    def _land(self, jumps: dict[int, plan.Jump]) -> None:
        for index, jump in jumps.items():
            self._steps[index] = dataclasses.replace(jump, target=len(self._steps))
