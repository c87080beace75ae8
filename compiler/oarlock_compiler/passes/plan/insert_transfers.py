from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.placement import is_fallback, mark_fallback
from oarlock_dialects import operations
from oarlock_dialects.ops import control
from oarlock_dialects.program import Program

_WRITES = ("oar.update", "oar.append")


@dataclass(frozen=True)
class InsertTransfers(Pass):
    """Copies each value that crosses between the chip and the CPU, once, before its first use.

    Weights, and inputs that are only read, are on both sides already. A state, a cache or a written
    input lives on the CPU if nothing on the chip reads it. Predicates, merges and the variables of
    loops live on the chip.
    """

    name = "insert-transfers"

    def run(self, program: Program) -> None:
        bodies = [operations.ops_in(operations.body(f)) for f in program.entry_points()]
        if any(is_fallback(op) for body in bodies for op in body):
            _choose_homes([op for body in bodies for op in body])
            for body in bodies:
                _insert_transfers(body)


def is_on_host(value: ir.Value) -> bool | None:
    """None for a value that is on both sides."""
    value = control.behind_entrances(value)
    op = operations.producer(value) or next(iter(_writers(value)), None)
    return None if op is None or op.name == "oar.weight" else is_fallback(op)


def _writers(value: ir.Value) -> list[ir.Operation]:
    uses = (use for use in value.uses if use.operand_number == 0)
    return [use.owner.operation for use in uses if use.owner.operation.name in _WRITES]


def _choose_homes(ops: list[ir.Operation]) -> None:
    # Entry points share a state by its name.
    homes: dict[object, list[ir.Value]] = defaultdict(list)
    for op in ops:
        if op.name == "oar.state":
            homes[operations.attribute(op, "name")].append(op.result)
        elif op.name in _WRITES and operations.producer(op.operands[0]) is None:
            homes[op.operands[0]].append(op.operands[0])
    for values in homes.values():
        writers = [op for value in values for op in _writers(value)]
        contents = [*values, *(result for op in writers for result in op.results)]
        readers = [op for value in contents for op in operations.users(value) if op.results]
        sides = [is_fallback(op) for op in readers if op not in writers]
        if all(sides or [is_on_host(op.operands[1]) for op in writers]):
            for op in (*writers, *filter(None, map(operations.producer, values))):
                mark_fallback(op)


def _insert_transfers(body: list[ir.Operation]) -> None:
    copies: dict[ir.Value, ir.Value] = {}
    *steps, end = body
    for op in steps:
        for position, value in enumerate(op.operands):
            is_passed_on = op.name == control.ENTER and position == 0
            if is_passed_on or is_on_host(value) in (None, is_fallback(op)):
                continue
            if value not in copies:
                with ir.InsertionPoint(op), op.location:
                    transfer = operations.create("oar.transfer", [value], [value.type])
                if is_fallback(op):
                    mark_fallback(transfer)
                copies[value] = transfer.result
            op.operands[position] = copies[value]
    # An output ends up on the host anyway.
    for position, value in enumerate(end.operands):
        if value in copies and is_on_host(copies[value]):
            end.operands[position] = copies[value]
