"""Gives each op of a partitioned function its stage, and its part of the call."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.pipelining.join_micro_batches import refusal
from oarlock_compiler.passes.pipelining.stages import Dependence, mark_of
from oarlock_dialects import operations, tensors
from oarlock_dialects.mesh import MICRO_BATCH
from oarlock_dialects.operations import producer
from oarlock_dialects.ops import pipelining
from oarlock_dialects.ops.pipelining import FINISH, INSTANCE, RUNNING
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranks import mentioned_dimensions
from oarlock_dialects.rules import Kind, kind_of

# The parts of a call. The middle two are done for each micro-batch.
BEFORE, FORWARD, BACKWARD, AFTER = "before", "forward", "backward", "after"

_ENDS = ("func.return", "oar.update")


class Assignment:
    """Data flows only to later stages in the forward part, and to earlier ones in the backward.

    It reorders the function so that the part after the micro-batches comes last, and has that part
    read the others only through `oar.instance`.
    """

    def __init__(self, program: Program, function: ir.Operation, micro_batches: int) -> None:
        self._function, self._typical = function, program.ranges().typical
        dependence = Dependence(program, function)
        self._staged, self._parameters = dependence.staged, dependence.parameters
        # Of the values that belong to a stage.
        self.stages: dict[ir.Value, int] = {}
        self.parts: dict[ir.Value, str] = {}
        self._find_parts(Training.of(program) is not None, micro_batches)
        self._check_batch()
        self._set_apart(micro_batches)
        self._find_stages()

    def _body(self) -> list[ir.Operation]:
        return operations.ops_in(operations.body(self._function))

    def _staged_ops(self) -> list[ir.Operation]:
        return [op for op in self._body() if not self._staged.isdisjoint(op.results)]

    def is_movable(self, op: ir.Operation) -> bool:
        """Whether each user had better do it for itself, and be sent its operand instead."""
        if kind_of(op) == Kind.VIEW:
            return self._count(op.result) >= self._count(op.operands[0])
        is_scalar = kind_of(op) == Kind.ELEMENTWISE and tensors.element_count(op.result) == 1
        is_late = is_scalar and self.parts[op.result] == AFTER
        return is_late and len(self._staged.intersection(op.operands)) == 1

    def _count(self, value: ir.Value) -> int:
        return self._typical(tensors.element_count(value))

    def _find_parts(self, trains: bool, micro_batches: int) -> None:
        forward = set(returned(self._function)[:1])
        for op in reversed(self._body()):
            if not trains or not forward.isdisjoint(op.results):
                forward.update((*op.operands, *op.results))
        for op in self._staged_ops():
            part = FORWARD if op.results[0] in forward else BACKWARD
            # With no totals to tell where the optimizer begins, that is where the marks end.
            is_optimizer = micro_batches == 1 and part == BACKWARD and mark_of(op) is None
            follows = any(self.parts.get(value) == AFTER for value in op.operands)
            is_late = is_optimizer or follows or op.name == INSTANCE
            self.parts |= dict.fromkeys(op.results, AFTER if is_late else part)

    def _check_batch(self) -> None:
        """What a micro-batch needs of all the others must be known before the first one runs."""
        varying: set[ir.Value] = set()
        causes: dict[ir.Value, ir.Operation] = {}
        for op in self._body():
            cause = next((causes[value] for value in op.operands if value in causes), None)
            if op.name == INSTANCE:
                causes |= {op.result: op} if op.result in self._staged else {}
                continue
            varies = op.name == RUNNING or MICRO_BATCH in mentioned_dimensions(op)
            if varies or not varying.isdisjoint(op.operands):
                varying.update(op.results)
                if cause is not None:
                    raise refusal(
                        f"{operations.where(cause)} combines all of the examples, and "
                        f"{operations.where(op)} needs that for each"
                    )
            if cause is not None:
                causes |= dict.fromkeys(op.results, cause)

    def _set_apart(self, micro_batches: int) -> None:
        *body, end = self._body()
        late = [op for op in body if op.name in _ENDS or AFTER in map(self.parts.get, op.results)]
        for op in late:
            op.move_before(end)
        finished: dict[ir.Value, ir.Value] = {}
        for op in (op for op in (*late, end) if op.name != INSTANCE):
            for position, value in enumerate(op.operands):
                if self.parts.get(value, AFTER) == AFTER:
                    continue
                if value not in finished:
                    with ir.InsertionPoint.after(value.owner.operation), value.location:
                        each = pipelining.finish(value)
                    with ir.InsertionPoint(op), value.location:
                        finished[value] = pipelining.instance(each, micro_batches - 1)
                    self.parts |= {each: self.parts[value], finished[value]: AFTER}
                    self._staged |= {each, finished[value]}
                op.operands[position] = finished[value]

    def _find_stages(self) -> None:
        ops = self._staged_ops()
        for op in ops:
            part, stage = self.parts[op.results[0]], mark_of(op)
            sources = [value for value in op.operands if value in self.stages]
            follows = op.name == FINISH or any(producer(v, RUNNING) for v in op.operands)
            if stage is None or (sources and (part == AFTER or follows or self.is_movable(op))):
                stage = self._stage_of_largest(sources)
            if part == AFTER and op.name == "oar.select" and sources == [op.operands[0]]:
                # Only the guard is staged, as in the history of a weight's maxima.
                new = op.operands[1]
                own = mark_of(new.owner.operation) if new in self._parameters else None
                stage = stage if own is None else own
            if part == FORWARD:
                stage = max([stage, *(self.stages[value] for value in sources)])
            self.stages |= dict.fromkeys(op.results, stage)
        for op in reversed(ops):
            if self.parts[op.results[0]] == BACKWARD:
                for source in (v.owner for v in op.operands if self.parts.get(v) == BACKWARD):
                    stage = max(self.stages[source.results[0]], self.stages[op.results[0]])
                    self.stages |= dict.fromkeys(source.results, stage)

    def _stage_of_largest(self, sources: list[ir.Value]) -> int:
        """A tied weight stays on its first stage. A sum of scalars visits the stages in turn."""

        def size(value: ir.Value) -> int:
            while view := producer(value, "oar.broadcast"):
                value = view.operands[0]
            return self._count(value)

        most = max(map(size, sources), default=0)
        stages = [self.stages[value] for value in sources if size(value) == most]
        return stages[-1] if most == 1 else min(stages, default=0)
