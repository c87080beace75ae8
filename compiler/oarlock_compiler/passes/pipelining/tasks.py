"""Finds the steps of each task, in the function of one position. A step is done on first need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from oarlock_compiler.features.corruption import turn_of
from oarlock_compiler.passes.pipelining.assignment import AFTER, BACKWARD, BEFORE, FORWARD
from oarlock_compiler.passes.pipelining.schedules import WEIGHTS, Task
from oarlock_compiler.passes.pipelining.split_stages import PART, STAGE
from oarlock_compiler.passes.training.regather import TURN
from oarlock_dialects import operations
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.collectives import RECV, SEND
from oarlock_dialects.ops.pipelining import AWAIT, FINISH, INSTANCE, RUNNING

# The last task, which gives the outputs and updates the state.
ENDING = "ending"
# In place of a micro-batch, for a step that serves them all.
ONCE = -1


class Step(NamedTuple):
    op: ir.Operation
    micro_batch: int


@dataclass(frozen=True)
class Work:
    # In the function's order.
    steps: Sequence[Step]
    # They are posted apart from the steps.
    receives: Sequence[Step]
    sends: Sequence[Step]


class Tasks:
    def __init__(
        self,
        function: ir.Operation,
        position: int,
        order: Sequence[Task],
        varies: Callable[[ir.Operation], bool],
    ) -> None:
        """`varies` says of a launch whether its kernel depends on the micro-batch."""
        self.function, self.ops = function, operations.ops_in(operations.body(function))
        self._times = {op: time for time, op in enumerate(self.ops)}
        self._last = max(task.micro_batch for task in order)
        self._done: set[Step] = set()
        self._varying: set[ir.Operation] = set()
        # For each `oar.running`, the value that it continues.
        self._continued: dict[ir.Value, ir.Value] = {}
        roots: dict[tuple[str, int], list[ir.Operation]] = defaultdict(list)
        self._watchers = self._find_watchers()
        splits_backward = any(task.kind == WEIGHTS for task in order)
        for op in self.ops:
            self._note_variation(op, varies)
            if op.name in (SEND, FINISH) and (part := attribute(op, PART)):
                is_weights = splits_backward and (op.name, part) == (FINISH, BACKWARD)
                stage = position if part in (BEFORE, AFTER) else attribute(op, STAGE)
                roots[WEIGHTS if is_weights else part, stage].append(op)

        # In the order in which they run.
        self.work = {Task(BEFORE, position, 0): self._gather(roots[BEFORE, position], ONCE)}
        for task in order:
            self.work[task] = self._gather(roots[task.kind, task.stage], task.micro_batch)
        for op in sorted(roots[AFTER, position], key=lambda op: attribute(op, "channel")):
            self.work[Task(AFTER, position, attribute(op, "channel"))] = self._gather([op])
        # Whatever can fail comes before the ranks agree to update their state.
        checks = [op for op in self.ops if "checks" in op.attributes and op not in self._varying]
        self.work[Task(AFTER, position, ONCE)] = self._gather(checks)
        ends = [op for op in self.ops if op.name in ("oar.update", "oar.append", "func.return")]
        self.work[Task(ENDING, position, 0)] = self._gather(ends)

    def _find_watchers(self) -> dict[ir.Operation, ir.Operation]:
        """For each launch that is checked for corruption, the op that waits for the verdict."""
        found = {}
        for op in self.ops:
            verdict = producer(op.operands[0]) if op.name == AWAIT else None
            if verdict and turn_of(verdict):
                sources = (each for v in verdict.operands if (each := producer(v, "oar.launch")))
                work = (launch for launch in sources if not turn_of(launch))
                found[max(work, key=self._times.__getitem__)] = op
        return found

    def _note_variation(self, op: ir.Operation, varies: Callable[[ir.Operation], bool]) -> None:
        if op.name == FINISH and len(op.operands) > 1:
            self._continued[op.operands[1]] = op.operands[0]
        if op.name != INSTANCE and (
            op.name == RUNNING
            or attribute(op, PART) in (FORWARD, BACKWARD)
            # ZeRO 3 keeps no gathered parameter for the next micro-batch.
            or TURN in op.attributes
            or (op.name == "oar.launch" and varies(op))
            or any(producer(value) in self._varying for value in op.operands)
        ):
            self._varying.add(op)

    def _step(self, op: ir.Operation, micro_batch: int) -> Step:
        if op not in self._varying:
            return Step(op, ONCE)
        # A kernel of the micro-batches may have taken on some work for the optimizer.
        return Step(op, self._last if micro_batch == ONCE else micro_batch)

    def source(self, value: ir.Value, micro_batch: int) -> tuple[ir.Value, Step | None]:
        """What a value stands for in a micro-batch, and its step unless it is an input."""
        while (op := producer(value)) is not None:
            step = self._step(op, micro_batch)
            if op.name == INSTANCE:
                value, micro_batch = op.operands[0], attribute(op, "index")
            elif op.name == RUNNING and step.micro_batch > 0:
                value, micro_batch = self._continued[value], step.micro_batch - 1
            elif op.name in (RUNNING, FINISH):
                value = op.operands[0]
            else:
                return value, step
        return value, None

    def _gather(self, roots: Iterable[ir.Operation], micro_batch: int = ONCE) -> Work:
        # Operands first, and otherwise by micro-batch and in the function's order.
        ranks: dict[Step, tuple[int, int, int]] = {}
        pending = [self._step(op, micro_batch) for op in roots]
        while pending:
            step = pending[-1]
            if step in self._done:
                pending.pop()
                continue
            sources = [self.source(value, step.micro_batch)[1] for value in step.op.operands]
            if missing := [each for each in sources if each and each not in self._done]:
                pending += missing
                continue
            own = (self._times[step.op], step.micro_batch, 0)
            latest = max((ranks[each] for each in sources if each in ranks), default=(-1, 0, 0))
            ranks[step] = own if own > latest else (latest[0], latest[1], latest[2] + 1)
            self._done.add(step)
            if watcher := self._watchers.get(step.op):
                pending.append(Step(watcher, step.micro_batch))
        steps = sorted(ranks, key=ranks.__getitem__)
        return Work(
            [step for step in steps if step.op.name not in (SEND, RECV, FINISH)],
            [step for step in steps if step.op.name == RECV],
            [step for step in steps if step.op.name == SEND],
        )
