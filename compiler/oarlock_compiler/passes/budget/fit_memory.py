from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.budget.holdings import Holdings, Variant, budgeted_sizes, holdings_of
from oarlock_compiler.passes.budget.offloading import with_transfers_hidden
from oarlock_compiler.passes.budget.orders import Kind, Order
from oarlock_compiler.passes.budget.reading import KernelFacts, Reader, kernel_facts
from oarlock_compiler.passes.budget.savings import ever_leaner
from oarlock_compiler.passes.budget.writing import choices_in, rewritten
from oarlock_compiler.passes.plan.plan_memory import PlanMemory
from oarlock_compiler.passes.plan.write_in_place import WriteInPlace
from oarlock_compiler.passes.remarks import explain
from oarlock_compiler.passes.sharding.auto.goal import Evaluate, Goal
from oarlock_compiler.passes.sharding.auto.rates import rates_of
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import POSITION, Program


@dataclass(frozen=True)
class FitMemory(Pass):
    """Fits a training step into the memory limit, and adds variants of it that need less.

    It launches kernels again, and keeps results or the optimizer's state on the host. An order
    counts only once a copy of the function has been through the two passes that plan its memory.
    """

    name = "fit-memory"
    target: str = "cpu"
    # The options of `write-in-place` and `plan-memory`.
    overwrites: int = 0
    fallback_overwrites: int = 0
    alignment: int = PlanMemory.alignment

    def run(self, program: Program) -> None:
        limit, evaluate = Goal.of(program).memory_limit, budgeted_sizes(program)
        if limit is None or evaluate is None:
            return
        if Variant.of(program.main()):
            raise CompileError(f"{self.name} runs once, before {WriteInPlace.name}")
        rates, functions = rates_of(self.target), program.entry_points()
        facts = kernel_facts(program.functions(), rates, evaluate, bool(self.overwrites))
        measure = self._measurer(program, evaluate)
        ladders = [
            _Ladder(function, evaluate, facts, rates.host_bytes, measure) for function in functions
        ]
        fullest = max(ladders, key=lambda ladder: ladder.holdings(ladder.leanest).total)
        if (least := fullest.holdings(fullest.leanest)).total > limit:
            place = attribute(fullest.function, POSITION)
            raise CompileError(
                f"the training step does not fit in the memory limit of {limit} bytes: the least "
                f"that would do is {least.total} bytes ({least.describe()})"
                + ("" if place is None else f", at position {place} of the pipeline")
            )
        choices = dict.fromkeys(zip(*(ladder.choose(limit) for ladder in ladders), strict=True))
        for number, rungs in enumerate(choices):
            for ladder, rung in zip(ladders, rungs, strict=True):
                ladder.write_variant(rung, number)
        for function in functions:
            function.erase()
        made = (choice for each in program.entry_points() for choice in choices_in(each))
        explain(program, self.name, dict.fromkeys(choice.explained() for choice in made))

    def _measurer(self, program: Program, evaluate: Evaluate) -> Callable[[ir.Operation], Holdings]:
        placing = WriteInPlace(self.overwrites, self.fallback_overwrites)
        place, planning = placing.placer(program, is_trial=True), PlanMemory(self.alignment)

        def measure(function: ir.Operation) -> Holdings:
            place(function)
            return holdings_of(function, evaluate, planning.arena_bytes(function, evaluate))

        return measure


class _Ladder:
    """The orders of one function. Each rung is slower than the one before, and has a lower peak."""

    def __init__(
        self,
        function: ir.Operation,
        evaluate: Evaluate,
        facts: Callable[[str], KernelFacts],
        host_rate: float | None,
        measure: Callable[[ir.Operation], Holdings],
    ) -> None:
        self.function, self._measure = function, measure
        reader = Reader(function, evaluate, facts)
        self._arguments = reader.arguments
        self._points = ever_leaner(reader.order(), list(reader.optimizer_states()), host_rate)
        # One more rung gives up prefetching, which leaves gaps in the arena.
        self._prefetching = len(self._points)
        if any(step.kind is Kind.UPLOAD for step in self._points[-1].order.steps):
            self._points.append(self._points[-1])
        self.holdings = functools.cache(self._plan)
        ends = {0, self._prefetching - 1, len(self._points) - 1}
        self.leanest = min(sorted(ends), key=self._bytes)

    def choose(self, limit: int) -> Sequence[int]:
        """The rungs of the variants, of which several may be the same.

        They are the first that fits, one half way from there to the leanest, the last to which a
        call can move without moving a state, and the leanest.
        """
        first = self._first_within(limit, 0)
        halfway = self._first_within((self._bytes(first) + self._bytes(self.leanest)) // 2, first)
        homes = self._points[first].order.host_states
        rungs = range(first, self.leanest + 1)
        alike = max(rung for rung in rungs if self._points[rung].order.host_states == homes)
        chosen = [first]
        for rung in sorted((halfway, alike, self.leanest)):
            chosen.append(rung if self._bytes(rung) < self._bytes(chosen[-1]) else chosen[-1])
        return chosen

    def write_variant(self, rung: int, number: int) -> None:
        base, order = self._points[0].order, self._order(rung)
        function = rewritten(self.function, self._arguments, order)
        Variant(number, order.seconds, base.seconds).record(function)
        if number:
            name = f"{attribute(function, 'sym_name')}.variant{number}"
            function.attributes["sym_name"] = operations.to_attribute(name)
            if POSITION in function.attributes:
                del function.attributes[POSITION]

    def _bytes(self, rung: int) -> int:
        return self.holdings(rung).total

    def _first_within(self, limit: int, start: int) -> int:
        """The peaks say where to look, and the real plans decide."""
        low, high = start, self.leanest
        if self._bytes(low) <= limit:
            return low
        latest, is_guided = low, True
        while high - low > 1:
            aim = self._points[latest].peak - (self._bytes(latest) - limit)
            fitting = (rung for rung in range(low + 1, high) if self._points[rung].peak <= aim)
            latest = next(fitting, high - 1) if is_guided else (low + high) // 2
            width = high - low
            low, high = (low, latest) if self._bytes(latest) <= limit else (latest, high)
            # A guess that gains little is followed by a halving.
            is_guided = not is_guided or 2 * (high - low) <= width
        return high

    def _order(self, rung: int) -> Order:
        return with_transfers_hidden(self._points[rung].order, rung < self._prefetching)

    def _plan(self, rung: int) -> Holdings:
        trial = rewritten(self.function, self._arguments, self._order(rung))
        try:
            return self._measure(trial)
        finally:
            trial.erase()
