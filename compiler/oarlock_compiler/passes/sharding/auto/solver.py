"""Finds the cheapest choices. One integer program settles one mesh axis, given the others."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from oarlock_compiler.passes.integer_program import IntegerProgram
from oarlock_compiler.passes.sharding.auto.choices import Choice, unsplit
from oarlock_compiler.passes.sharding.auto.costs import Costs, Split, Splits, State
from oarlock_compiler.passes.sharding.auto.problem import Flow, Node, Problem
from oarlock_dialects.mesh import Axes, device_count

_MOST_SWEEPS = 3
# Objectives are near 1. A matrix stays put, so one that is split unlike its user is all but barred.
_MISMATCH = 100
# What time counts for when memory is the objective.
_TIE_BREAK = 1e-3


class Solver:
    def __init__(
        self,
        problem: Problem,
        costs: Costs,
        mesh: Axes,
        options: Sequence[Mapping[Node, Sequence[Choice]]],
        searched: Sequence[int],
    ) -> None:
        """For each axis, the `options` of each node. Those not `searched` have next to none."""
        self._problem, self._costs, self._mesh, self._options = problem, costs, mesh, options
        ascending = sorted(searched, key=lambda axis: mesh[axis].size)
        self._orders = [ascending, ascending[::-1]][: 1 + (len(ascending) > 1)]
        self._start: Splits = {n: (unsplit(n),) * len(mesh) for n in problem.nodes.values()}
        for axis in (axis for axis in range(len(mesh)) if axis not in searched):
            self._start = self._improve(self._start, axis, math.inf)

    def fastest(self, limit: float) -> Splits:
        """Or else, if none fits in that many bytes, the smallest."""
        found = [
            self._sweep(self._first_sweep(order, limit), order, limit) for order in self._orders
        ]
        if limit > 0 and all(self._costs.total_bytes(each) > limit for each in found):
            # No single axis may be able to undo what several have done.
            found.append(self._sweep(self.fastest(0), self._orders[0], limit))
        fitting = [each for each in found if self._costs.total_bytes(each) <= limit]
        if fitting:
            return min(fitting, key=self._costs.total_seconds)
        return min(found, key=self._costs.total_bytes)

    def _first_sweep(self, order: Sequence[int], limit: float) -> Splits:
        splits = self._start
        for count, axis in enumerate(order, 1):
            later = device_count(self._mesh[each] for each in order[count:])
            splits = self._improve(splits, axis, limit * later)
        return splits

    def _sweep(self, splits: Splits, order: Sequence[int], limit: float) -> Splits:
        for _ in range(_MOST_SWEEPS if order[1:] else 0):
            before = self._figures(splits)
            for axis in order:
                splits = self._improve(splits, axis, limit)
            if all(map(math.isclose, before, self._figures(splits))):
                break
        return splits

    def _figures(self, splits: Splits) -> tuple[float, float]:
        return self._costs.total_seconds(splits), self._costs.total_bytes(splits)

    def _improve(self, splits: Splits, axis: int, limit: float) -> Splits:
        options = {
            node: [(*split[:axis], each, *split[axis + 1 :]) for each in self._options[axis][node]]
            for node, split in splits.items()
        }
        seconds, size = (figure or 1 for figure in self._figures(splits))
        problem, costs = self._problem, self._costs
        found = None
        if limit > 0:
            found = _Model(problem, costs, options, axis, 1 / seconds).solve(size, limit)
        found = found or _Model(problem, costs, options, axis, _TIE_BREAK / seconds).solve(
            size, None
        )
        return found or splits


class _Model:
    """A binary variable for each option of each node, and a flow between the ends of each use."""

    def __init__(
        self,
        problem: Problem,
        costs: Costs,
        options: Mapping[Node, Sequence[Split]],
        axis: int,
        per_second: float,
    ) -> None:
        self._problem, self._costs, self._axis, self._per_second = problem, costs, axis, per_second
        self._program = IntegerProgram()
        self._picks: dict[Node, dict[int, Split]] = {}
        for node, listed in options.items():
            prices = (costs.seconds(node, split) * per_second for split in listed)
            variables = [self._program.variable(price, is_binary=True) for price in prices]
            self._picks[node] = dict(zip(variables, listed, strict=True))
            self._program.require(((variable, 1) for variable in variables), 1, 1)
        for flow, count in problem.flows.items():
            self._add_flow(flow, count)

    def solve(self, unit_bytes: float, limit: float | None) -> Splits | None:
        """With no limit, memory is the objective."""
        if limit != math.inf:
            self._add_memory(unit_bytes, limit)
        if not self._picks or (values := self._program.minimize()) is None:
            return None
        return {n: picks[max(picks, key=values.__getitem__)] for n, picks in self._picks.items()}

    def _add_flow(self, flow: Flow, count: int) -> None:
        program, costs = self._program, self._costs
        made = _grouped({v: costs.made(split) for v, split in self._picks[flow.source].items()})
        # A resharding that several users need is paid for once.
        shared: dict[tuple[State, State], int] = {}
        for use in flow.uses:
            user = use.node or flow.source
            wanted = _grouped(
                {v: costs.wanted(use, {user: s}) for v, s in self._picks[user].items()}
            )
            pairs = {}
            for pair in ((source, target) for source in made for target in wanted):
                price = self._price(flow.source, *pair) * count
                pairs[pair] = program.variable(0 if flow.uses[1:] else price)
                if flow.uses[1:] and price:
                    if pair not in shared:
                        shared[pair] = program.variable(price)
                    program.require([(shared[pair], 1), (pairs[pair], -1)], least=0)
            for side, states in enumerate((made, wanted)):
                for state, variables in states.items():
                    ends = (
                        (variable, 1) for pair, variable in pairs.items() if pair[side] == state
                    )
                    program.require([*ends, *((variable, -1) for variable in variables)], 0, 0)

    def _price(self, node: Node, made: State, wanted: State) -> float:
        if node.is_matrix:
            return _MISMATCH * (made[self._axis] != wanted[self._axis])
        return self._costs.resharding_seconds(node, made, wanted) * self._per_second

    def _add_memory(self, unit: float, limit: float | None) -> None:
        program, costs = self._program, self._costs
        arena, total = program.variable(), program.variable(1 if limit is None else 0)
        for members in self._problem.live_sets:
            alive = (
                (variable, count * costs.result_bytes(node, split) / unit)
                for node, count in members
                for variable, split in self._picks[node].items()
            )
            program.require([*alive, (arena, -1)], most=0)
        for node in self._problem.delivered:
            picks = self._picks[node].items()
            gathered = ((v, costs.delivery_bytes(node, split) / unit) for v, split in picks)
            program.require([*gathered, (arena, -1)], most=0)
        resident = (
            (variable, costs.resident_bytes(node, split) / unit)
            for node, picks in self._picks.items()
            for variable, split in picks.items()
        )
        program.require([*resident, (arena, 1), (total, -1)], most=0)
        if limit is not None:
            program.require([(total, 1)], most=(limit - self._problem.fixed_bytes) / unit)


def _grouped(states: Mapping[int, State]) -> dict[State, list[int]]:
    groups: dict[State, list[int]] = {}
    for variable, state in states.items():
        groups.setdefault(state, []).append(variable)
    return groups
