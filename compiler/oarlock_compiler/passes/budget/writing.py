"""Makes a function of launches from an order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mlir import ir

from oarlock_compiler.passes.budget.orders import Block, Kind, Order, Step
from oarlock_compiler.passes.placement import is_fallback, mark_fallback
from oarlock_dialects import operations
from oarlock_dialects.ops import pipelining

# On a launch that is not where the model has it: it runs again, or has been put off.
_RECOMPUTED = "oar.recomputed"


class Choice(NamedTuple):
    kind: Literal["recomputed", "offloaded", "offloaded_states"]
    # The launch, the download or the `oar.state`.
    op: ir.Operation

    @property
    def subject(self) -> str:
        is_state = self.op.name == "oar.state"
        return str(operations.attribute(self.op, "name")) if is_state else operations.where(self.op)

    def explained(self) -> tuple[str, str]:
        action = "computed when it is needed" if self.kind == "recomputed" else "kept on the host"
        return self.subject, f"{action}, to fit in the memory limit"


def choices_in(function: ir.Operation) -> Iterator[Choice]:
    """What a rewritten function does not simply keep."""
    for op in operations.ops_in(operations.body(function)):
        if _RECOMPUTED in op.attributes:
            yield Choice("recomputed", op)
        elif op.name in ("oar.state", "oar.transfer") and _is_uploaded(op):
            yield Choice("offloaded_states" if op.name == "oar.state" else "offloaded", op)


def _is_uploaded(op: ir.Operation) -> bool:
    transfers = (user for user in operations.users(op.result) if user.name == "oar.transfer")
    return is_fallback(op) and any("overlapped" in each.attributes for each in transfers)


def rewritten(function: ir.Operation, arguments: Sequence[Block], order: Order) -> ir.Operation:
    """A copy of the function that the order was read from, just before it in the module."""
    copy = function.clone(ir.InsertionPoint(function)).operation
    body = operations.body(copy)
    *ops, end = operations.ops_in(body)
    values = dict(zip(arguments, body.arguments, strict=True))
    with ir.InsertionPoint(end):
        for step in order.steps[:-1]:
            with ops[step.op].location:
                op = _placed(step, ops[step.op], [values[block] for block in step.reads], end)
            if op is not None:
                values.update(zip(step.writes, op.results, strict=True))
                if op.name in ("oar.state", "oar.update") and _is_for_host(step, order):
                    mark_fallback(op)
    _set_operands(end, [values[block] for block in order.steps[-1].reads])
    kept = {step.op for step in order.steps if step.kind is Kind.ORIGINAL}
    for number in sorted(set(range(len(ops))) - kept, reverse=True):
        ops[number].erase()
    return copy


def _is_for_host(step: Step, order: Order) -> bool:
    return (*step.writes, *step.reads)[0] in order.host_states


def _placed(
    step: Step, original: ir.Operation, operands: Sequence[ir.Value], end: ir.Operation
) -> ir.Operation | None:
    if step.kind is Kind.AWAIT:
        pipelining.wait_for(operands[0])
        return None
    if step.kind in (Kind.DOWNLOAD, Kind.UPLOAD):
        op = operations.create("oar.transfer", operands, [operands[0].type], overlapped=True)
        if step.kind is Kind.DOWNLOAD:
            mark_fallback(op)
        return op
    if step.kind is Kind.ORIGINAL:
        op = original
        op.move_before(end)
    else:
        op = original.clone(ir.InsertionPoint(end)).operation
        op.attributes[_RECOMPUTED] = ir.UnitAttr.get()
    _set_operands(op, operands)
    return op


def _set_operands(op: ir.Operation, operands: Sequence[ir.Value]) -> None:
    for position, value in enumerate(operands):
        op.operands[position] = value
