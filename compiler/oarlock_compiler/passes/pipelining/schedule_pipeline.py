from __future__ import annotations

import functools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlir import ir

from oarlock_compiler.contents.traffic import kind_of_collective, sent_bytes
from oarlock_compiler.features.pipelining import INDEX, Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.inspection.work import count_work
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.pipelining import timeline
from oarlock_compiler.passes.pipelining.schedules import Task, order_tasks
from oarlock_compiler.passes.pipelining.tasks import ENDING, ONCE, Step, Tasks
from oarlock_compiler.passes.pipelining.timeline import Span
from oarlock_compiler.passes.sharding.auto.goal import calls_of
from oarlock_compiler.passes.sharding.auto.rates import Rates, rates_of
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import pipelining
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import POSITION, Program
from oarlock_dialects.ranks import axes_named

# On the module: when each task of the plain call is predicted to run.
TIMELINE = "oar.timeline"


@dataclass(frozen=True)
class SchedulePipeline(Pass):
    """Repeats each position's launches for every micro-batch, in the order of the schedule.

    The schedule is first played through, and refused if it would deadlock. That orders all messages
    by when they are ready, and every rank posts its ends in that one order: they then match without
    tags, and cannot block each other even where a send waits for its receiver.
    """

    name = "schedule-pipeline"
    target: str = "cpu"

    def run(self, program: Program) -> None:
        if (settings := Pipelining.of(program)) is None:
            return
        if POSITION not in program.main().attributes or program.get(TIMELINE):
            raise CompileError(f"{self.name} runs once, after split-stages")
        kernels, positions = _Kernels(program, rates_of(self.target)), settings.positions(program)
        trains, functions = Training.of(program) is not None, program.entry_points()
        for first in range(0, len(functions), positions):
            count = 1 if first else settings.micro_batches or 1
            orders = order_tasks(settings.schedule, positions, settings.chunks, count, trains)
            found = [
                Tasks(functions[first + position], position, order, kernels.varies)
                for position, order in enumerate(orders)
            ]
            spans, messages = _play(found, kernels.nanoseconds)
            if not first:
                program.set(TIMELINE, json.dumps(_describe(found, spans), separators=(",", ":")))
            for position, tasks in enumerate(found):
                _Unroller(tasks, kernels.varies).run(spans, messages[position])


class _Kernels:
    def __init__(self, program: Program, rates: Rates) -> None:
        self._functions, self._mesh, self._rates = program.functions(), program.mesh(), rates
        self._evaluate = calls_of(program)[0].evaluate
        self._work = functools.cache(lambda name: count_work(self._functions[name]))
        self._varies = functools.cache(lambda name: _mentions_index(self._functions[name]))
        self.nanoseconds = functools.cache(lambda op: round(self._seconds(op) * 1e9))

    def varies(self, launch: ir.Operation) -> bool:
        return self._varies(attribute(launch, "kernel"))

    def _seconds(self, op: ir.Operation) -> float:
        if op.name in COLLECTIVES:
            devices = device_count(axes_named(op, self._mesh))
            sent = sent_bytes(op, self._evaluate)
            return self._rates.collective(kind_of_collective(op), sent, devices)
        if op.name != "oar.launch":
            return 0
        work = self._work(attribute(op, "kernel"))
        reads = work.reads if work else map(tensors.byte_count, op.operands)
        moved = self._evaluate(sizes.total((*reads, *map(tensors.byte_count, op.results))))
        flops = self._evaluate(work.flops) if work else 0
        return self._rates.compute(flops, not work or work.factors == "f32", moved)


def _mentions_index(kernel: ir.Operation) -> bool:
    def mentions(item: object) -> bool:
        if isinstance(item, tuple | dict):
            return any(map(mentions, item.values() if isinstance(item, dict) else item))
        return isinstance(item, sizes.Symbolic) and MICRO_BATCH in sizes.names(item)

    ops = (kernel, *operations.nested_ops(kernel))
    stored = (each for op in ops for each in operations.attributes_of(op).values())
    return any(mentions(operations.from_attribute(each)) for each in stored)


class _End(NamedTuple):
    """Of a message, at one position. The first two fields give the order of all messages."""

    ready: int
    key: tuple[int, int]
    step: Step


def _key(end: Step) -> tuple[int, int]:
    return attribute(end.op, "channel"), end.micro_batch


def _play(
    found: Sequence[Tasks], nanoseconds: Callable[[ir.Operation], int]
) -> tuple[dict[Task, Span], list[list[_End]]]:
    """When each task runs, and for each position its ends of the messages."""
    work = {task: each for tasks in found for task, each in tasks.work.items()}
    senders = {_key(step): (task, step) for task, each in work.items() for step in each.sends}
    for step in (step for each in work.values() for step in each.receives):
        if _key(step) not in senders:
            raise CompileError(f"no stage sends what {operations.where(step.op)} is to receive")
    needs = {task: {senders[_key(s)][0] for s in each.receives} for task, each in work.items()}
    durations = {task: sum(nanoseconds(s.op) for s in each.steps) for task, each in work.items()}
    spans = timeline.play([list(tasks.work) for tasks in found], needs, durations)
    ends = defaultdict(list)
    for receive in (step for each in work.values() for step in each.receives):
        task, send = senders[_key(receive)]
        for side, step in (("sender", send), ("receiver", receive)):
            ends[attribute(step.op, side)].append(_End(spans[task].end, _key(step), step))
    return spans, [sorted(ends[position], key=lambda e: e[:2]) for position in range(len(found))]


def _describe(found: Sequence[Tasks], spans: Mapping[Task, Span]) -> dict[str, Any]:
    return {
        "idle_share": timeline.idle_share(spans, len(found)),
        "tasks": [[[*task, *spans[task]] for task in tasks.work] for tasks in found],
    }


class _Unroller:
    """Builds the new body before the old one, and then erases that."""

    def __init__(self, tasks: Tasks, varies: Callable[[ir.Operation], bool]) -> None:
        self._tasks, self._varies = tasks, varies
        self._copies: dict[Step, ir.Operation] = {}

    def run(self, spans: Mapping[Task, Span], ends: Sequence[_End]) -> None:
        """A message travels during the task in which it becomes ready, or the one after it."""
        waiting, posted = deque(ends), list[ir.Operation]()
        with ir.InsertionPoint(self._tasks.ops[0]):
            for task, work in self._tasks.work.items():
                earlier, posted = posted, []
                while waiting and waiting[0].ready < spans[task].end:
                    posted.append(self._copy(waiting.popleft().step))
                    posted[-1].attributes["overlapped"] = ir.UnitAttr.get()
                self._await([op for op in earlier if op.operands])
                if task.kind == ENDING:
                    self._commit(posted)
                for step in work.steps:
                    self._copy(step)
        for op in reversed(self._tasks.ops):
            op.erase()

    def _await(self, messages: Sequence[ir.Operation]) -> None:
        for op in messages:
            with op.location:
                pipelining.wait_for(op.result)

    def _commit(self, posted: Sequence[ir.Operation]) -> None:
        """Every position has one, since a check may fail at any. No message may cross it."""
        copies = self._copies.values()
        unread = [op for op in copies if "channel" in op.attributes and not op.operands]
        unread = [op for op in unread if not operations.is_used(op.result)]
        self._await([*unread, *(op for op in posted if op.operands)])
        module = self._tasks.function.parent
        if any(op.name == "oar.update" for op in operations.nested_ops(module)):
            operations.create("oar.commit", [], [])

    def _copy(self, step: Step) -> ir.Operation:
        copy = self._copies[step] = step.op.clone(ir.InsertionPoint.current).operation
        for number, operand in enumerate(step.op.operands):
            value, source = self._tasks.source(operand, step.micro_batch)
            if source is not None:
                value = self._copies[source].results[ir.OpResult(value).result_number]
            copy.operands[number] = value
        if step.micro_batch != ONCE and step.op.name == "oar.launch" and self._varies(step.op):
            copy.attributes[INDEX] = operations.to_attribute(step.micro_batch)
        return copy
