from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.fallback.wording import SAVES_COPIES
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.integer_program import IntegerProgram
from oarlock_compiler.passes.placement import is_fallback, mark_fallback
from oarlock_dialects import operations, tensors
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.sizes import Size

# The kinds that do a few operations for each byte, and so cost no more than a copy would.
_LIGHT = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.PIECEWISE, Kind.GATHER, Kind.BARRIER, Kind.VIEW)
# Starting a copy costs as much as moving this many bytes.
_START_BYTES = 64 << 10


@dataclass(frozen=True)
class SaveCopies(Pass):
    """Has light ops fall back beside the refused ones, wherever that makes the copies cheaper.

    It is a minimum cut. A value is copied once if its op and its users are not all on one side.
    Weights, inputs and outputs count for nothing, and an op stays on the chip unless moving gains.
    """

    name = "save-copies"

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            nodes = [op for op in operations.ops_in(operations.body(function)) if _is_placed(op)]
            if any(map(is_fallback, nodes)):
                for op in _worth_moving(nodes, program.ranges().example):
                    mark_fallback(op, SAVES_COPIES)


def _is_placed(op: ir.Operation) -> bool:
    """Whether it runs on one side, and is not a part of each kernel that uses it."""
    kind = kind_of(op)
    if kind in (Kind.VIEW, Kind.GENERATED):
        is_stored = any(kind_of(user) is None for user in operations.users(op.result))
        return is_stored or (kind == Kind.GENERATED and op.name != "oar.full" and is_fallback(op))
    return bool(op.results) and kind != Kind.STORED and op.name != "oar.append"


def _worth_moving(nodes: list[ir.Operation], example: Callable[[Size], int]) -> list[ir.Operation]:
    movable = [op for op in nodes if kind_of(op) in _LIGHT and not is_fallback(op)]
    if not movable:
        return []
    problem = IntegerProgram()
    on_cpu = {op: problem.variable(0.5 / len(movable), is_binary=True) for op in movable}
    for value, touching in _touching(nodes).items():
        fixed = [int(is_fallback(op)) for op in touching if op not in on_cpu]
        free = [on_cpu[op] for op in touching if op in on_cpu]
        if free and len(set(fixed)) < 2:
            cost = _START_BYTES + example(tensors.byte_count(value))
            _charge_if_split(problem, free, fixed, cost)
    solution = problem.minimize()
    assert solution is not None, "every placement is feasible"
    return [op for op in movable if solution[on_cpu[op]] > 0.5]


def _charge_if_split(problem: IntegerProgram, free: list[int], fixed: list[int], cost: int) -> None:
    some_on_cpu, some_on_chip = problem.variable(cost), problem.variable(cost)
    for variable in free:
        problem.require([(some_on_cpu, 1), (variable, -1)], least=0)
        problem.require([(some_on_chip, 1), (variable, 1)], least=1)
    if fixed:
        problem.require([(some_on_cpu if fixed[0] else some_on_chip, 1)], least=1)


def _touching(nodes: list[ir.Operation]) -> dict[ir.Value, dict[ir.Operation, None]]:
    """For each value that one of them computes, that op and those that read it."""
    placed = set(nodes)
    found: dict[ir.Value, dict[ir.Operation, None]] = defaultdict(dict)
    for op in nodes:
        for value in op.operands:
            source = operations.producer(value)
            while source is not None and source not in placed and source.operands:
                value = source.operands[len(source.operands) - 1]
                source = operations.producer(value)
            if source in placed:
                found[value] |= {source: None, op: None}
    return found
