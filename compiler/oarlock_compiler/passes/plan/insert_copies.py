from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations
from oarlock_dialects.ops import control
from oarlock_dialects.program import Program
from oarlock_dialects.scopes import Scopes


@dataclass(frozen=True)
class InsertCopies(Pass):
    """Copies each value that goes into a merge or a loop's variable.

    From here on such an op shares the memory of those operands. `write-in-place` takes away the
    copies that are not needed.
    """

    name = "insert-copies"

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            Scopes(function).check()
            for op in operations.ops_in(operations.body(function)):
                if op.name == control.MERGE:
                    _copy_operands(op, [0, 1])
                elif op.name == control.CARRY:
                    _copy_operands(op, [0])
                elif op.name == control.REPEAT:
                    _copy_next_values(op)


def _copy_next_values(loop: ir.Operation) -> None:
    carried, following, predicate = control.parts_of(loop)
    count = len(carried)
    # A variable that another one takes, as in a swap, must be saved before it is overwritten.
    sources = map(control.behind_entrances, (*following, predicate))
    others = [n for n, x in enumerate(sources) if x in carried and carried.index(x) != n]
    _copy_operands(loop, [count + index for index in (*others, *range(count))])


def _copy_operands(op: ir.Operation, positions: list[int]) -> None:
    with ir.InsertionPoint(op), op.location:
        for position in positions:
            value = op.operands[position]
            op.operands[position] = operations.create(control.COPY, [value], [value.type]).result
