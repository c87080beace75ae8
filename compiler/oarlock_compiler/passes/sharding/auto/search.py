from __future__ import annotations

import math
from dataclasses import dataclass, replace

from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.sharding.auto import choices
from oarlock_compiler.passes.sharding.auto.apply_plan import apply_plan
from oarlock_compiler.passes.sharding.auto.costs import Costs
from oarlock_compiler.passes.sharding.auto.drafting import Drafter
from oarlock_compiler.passes.sharding.auto.goal import Goal
from oarlock_compiler.passes.sharding.auto.plans import Plan
from oarlock_compiler.passes.sharding.auto.prediction import Prediction, predict
from oarlock_compiler.passes.sharding.auto.problem import Problem
from oarlock_compiler.passes.sharding.auto.rates import Rates, rates_of
from oarlock_compiler.passes.sharding.auto.solver import Solver
from oarlock_compiler.passes.sharding.merge_collectives import MergeCollectives
from oarlock_compiler.passes.sharding.partition import Partition
from oarlock_compiler.passes.sharding.planning import PlanningPass
from oarlock_compiler.passes.sharding.propagate import Graph, PropagateShardings
from oarlock_compiler.passes.sharding.strategies import AUTO, STRATEGIES
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_MOST_TRIALS = 3


@dataclass(frozen=True)
class SearchShardings(PlanningPass):
    """Chooses how the axes whose strategy is `auto` split each op, by an integer program.

    It keeps the annotations that there are, adds those of the cheapest plan, and records that plan.
    Under a memory limit a plan counts only once a copy of the program has been partitioned by it.
    """

    name = "search-shardings"
    target: str = "cpu"
    # The passes from here to the program of one device.
    rest: tuple[Pass, ...] = (PropagateShardings(), Partition(), MergeCollectives())

    def run(self, program: Program) -> None:
        strategies = program.get(STRATEGIES, {})
        if not (searched := [axis for axis, names in strategies.items() if AUTO in names]):
            return
        if any(op.name == "oar.gradient" for op in operations.nested_ops(program.main())):
            raise CompileError("auto cannot plan a loss that holds a derivative; name a strategy")
        search = _Search(program, searched, rates_of(self.target), self.rest)
        kept = {
            axis: [name for name in names if name != AUTO] for axis, names in strategies.items()
        }
        base = replace(
            Plan.of(program) or Plan(program.mesh()),
            strategies={axis: "+".join(names) for axis, names in kept.items() if names},
        )
        limit = Goal.of(program).memory_limit
        if limit is not None and (pipelining := Pipelining.of(program)):
            # The search sees all of the stages as one. `check-stages` has the last word.
            limit *= pipelining.positions(program)
        plan = search.fastest(base) if limit is None else search.within(limit, base)
        apply_plan(program, plan)
        plan.record(program)


class _Search:
    def __init__(
        self, program: Program, searched: list[str], rates: Rates, rest: tuple[Pass, ...]
    ) -> None:
        self._program, self._rates, self._rest = program, rates, rest
        mesh, problem = program.mesh(), Problem(program)
        graph = Graph(program.entry_points(), mesh, problem.folds())
        propagated, nodes = graph.trial({}), problem.nodes.values()
        free = [n for n, axis in enumerate(mesh) if axis.name in searched and axis.size > 1]
        options = [
            {
                node: choices.free_choices(node, axis, mesh)
                if number in free
                else choices.propagated_choices(node, axis, propagated)
                for node in nodes
            }
            for number, axis in enumerate(mesh)
        ]
        self._costs = Costs(problem, mesh, rates)
        self._solver = Solver(problem, self._costs, mesh, options, free)
        self._drafter = Drafter(program, problem, self._costs, graph)
        self._tried: list[tuple[Plan, Prediction]] = []

    def fastest(self, base: Plan) -> Plan:
        return self._drafter.draft(self._solver.fastest(math.inf), base)

    def within(self, limit: int, base: Plan) -> Plan:
        """The solver leaves out the copies that resharding makes, so it may have to aim lower."""
        aim = float(limit)
        for trial in range(1, _MOST_TRIALS + 1):
            splits = self._solver.fastest(aim)
            if (estimate := self._costs.total_bytes(splits)) > aim + 1:
                break
            plan = self._drafter.draft(splits, base)
            excess = self._partitioned(plan).memory_bytes - limit
            if excess <= 0:
                return plan
            aim = estimate - excess * trial
        plan = self._drafter.draft(self._solver.fastest(0), base)
        if Training.of(self._program):
            # `fit-memory` may yet make room, and has the last word.
            return plan
        if (least := self._partitioned(plan)).memory_bytes > limit:
            raise CompileError(
                f"no plan fits in the memory limit of {limit} bytes: the smallest needs "
                f"{least.describe_memory()}"
            )
        return plan

    def _partitioned(self, plan: Plan) -> Prediction:
        if known := next((found for other, found in self._tried if other == plan), None):
            return known
        copy = self._program.copy()
        apply_plan(copy, plan)
        for step in self._rest:
            step.apply(copy)
        self._tried.append((plan, predict(copy, self._rates)))
        return self._tried[-1][1]
