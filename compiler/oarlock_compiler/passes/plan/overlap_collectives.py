from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations, tensors
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class OverlapCollectives(Pass):
    """Orders the launches so that collectives start early, and other work runs while they travel.

    A collective is `overlapped` if some launch comes between it and the first use of its result.
    """

    name = "overlap-collectives"
    # How many places an op may move up. Its result takes memory for that much longer.
    reach: int = 12
    # Each holds on to what it sends. Past this many, a user of the oldest may move up any distance.
    most_travelling: int = 2

    def run(self, program: Program) -> None:
        for function in program.entry_points() if program.mesh() else ():
            *body, end = operations.ops_in(operations.body(function))
            if any(op.name in COLLECTIVES for op in body):
                steps = [op for op in body if op.operands or op.name == "oar.launch"]
                for op in self._order(steps):
                    op.move_before(end)

    def _order(self, steps: list[ir.Operation]) -> list[ir.Operation]:
        order: list[ir.Operation] = []
        unmade = {result for op in steps for result in op.results}
        # For each result that is on its way, its collective and the number of launches before that.
        travelling: dict[ir.Value, tuple[ir.Operation, int]] = {}
        launches = 0
        while steps:
            ready = [op for op in steps[: self.reach] if unmade.isdisjoint(op.operands)]
            free = [op for op in ready if travelling.keys().isdisjoint(op.operands)]
            op = next(filter(_starts_traffic, free), (free or ready)[0])
            if len(travelling) > self.most_travelling:
                op = _first_user(travelling, unmade) or op
            for collective, before in (travelling.pop(v) for v in op.operands if v in travelling):
                if launches > before:
                    collective.attributes["overlapped"] = ir.UnitAttr.get()
            launches += op.name == "oar.launch"
            if op.name in COLLECTIVES:
                travelling |= dict.fromkeys(op.results, (op, launches))
            unmade.difference_update(op.results)
            steps.remove(op)
            order.append(op)
        return order


def _first_user(results: Iterable[ir.Value], unmade: set[ir.Value]) -> ir.Operation | None:
    """One that can run now, and adds less to memory than it reads."""
    for value in results:
        for user in operations.users(value):
            counts = [tensors.element_count(each) for each in (value, *user.results)]
            static = [count for count in counts if isinstance(count, int)]
            shrinks = static == counts and sum(static[1:]) < static[0]
            if user.name == "oar.launch" and shrinks and unmade.isdisjoint(user.operands):
                return user
    return None


def _starts_traffic(op: ir.Operation) -> bool:
    users = (user for result in op.results for user in operations.users(result))
    return op.name in COLLECTIVES or any(user.name in COLLECTIVES for user in users)
