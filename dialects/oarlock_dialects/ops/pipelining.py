"""Messages between the stages of a pipeline, and what joins its micro-batches.

They have no rules, so a pass sees each as it sees a function's input or output.
"""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import operations, tensors
from oarlock_dialects.ops.collectives import RECV, SEND

AWAIT = "oar.await"
RUNNING, FINISH, INSTANCE = "oar.running", "oar.finish", "oar.instance"


def send(value: ir.Value, **route: object) -> ir.Operation:
    nothing = tensors.tensor_type((0,), tensors.dtype(value))
    return operations.create(SEND, [value], [nothing], **route)


def recv(kind: ir.Type, **route: object) -> ir.Operation:
    return operations.create(RECV, [], [kind], **route)


def wait_for(value: ir.Value) -> None:
    operations.create(AWAIT, [value], [])


def running(first: ir.Value) -> ir.Value:
    return operations.create(RUNNING, [first], [first.type]).result


def finish(value: ir.Value, continuing: ir.Value | None = None) -> ir.Value:
    operands = [value] if continuing is None else [value, continuing]
    return operations.create(FINISH, operands, [value.type]).result


def instance(finished: ir.Value, index: int) -> ir.Value:
    return operations.create(INSTANCE, [finished], [finished.type], index=index).result
