"""The ops at the edges of branches and loops. `control_flow` builds whole ones from them.

They have no rules, so a pass sees each as it sees a function's input or output, and sees the ops
between them like any others.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock_dialects import operations

ENTER, MERGE = "oar.enter", "oar.merge"
CARRY, REPEAT, LEAVE = "oar.carry", "oar.repeat", "oar.leave"
CONTROL = (ENTER, MERGE, CARRY, REPEAT, LEAVE)
COPY = "oar.copy"


def enter(value: ir.Value, predicate: ir.Value, holds: bool) -> ir.Value:
    return operations.create(ENTER, [value, predicate], [value.type], negated=not holds).result


def merge(predicate: ir.Value, on_true: ir.Value, on_false: ir.Value) -> ir.Value:
    return operations.create(MERGE, [on_true, on_false, predicate], [on_true.type]).result


def carry(first: ir.Value) -> ir.Value:
    return operations.create(CARRY, [first], [first.type]).result


def repeat(
    carried: Sequence[ir.Value],
    following: Sequence[ir.Value],
    predicate: ir.Value,
    limit: int | None = None,
) -> ir.Operation:
    operands = [*carried, *following, predicate]
    return operations.create(REPEAT, operands, [predicate.type], limit=limit)


def leave(loop: ir.Operation, index: int) -> ir.Value:
    return operations.create(LEAVE, [loop.result], [loop.operands[index].type], index=index).result


def parts_of(loop: ir.Operation) -> tuple[list[ir.Value], list[ir.Value], ir.Value]:
    """What an `oar.repeat` was built from: its variables, their next values, its predicate."""
    *values, predicate = loop.operands
    return values[: len(values) // 2], values[len(values) // 2 :], predicate


def leaves_of(loop: ir.Operation) -> list[tuple[int, ir.Operation]]:
    """Each `oar.leave`, after the index of its variable."""
    users = operations.users(loop.result)
    return [(operations.attribute(op, "index"), op) for op in users if op.name == LEAVE]


def behind_entrances(value: ir.Value) -> ir.Value:
    """The value that has the same memory, outside any branch."""
    while entrance := operations.producer(value, ENTER):
        value = entrance.operands[0]
    return value
