from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations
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


def _starts_traffic(op: ir.Operation) -> bool:
    users = (user for result in op.results for user in operations.users(result))
    return op.name in COLLECTIVES or any(user.name in COLLECTIVES for user in users)
