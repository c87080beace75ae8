"""Plays a schedule through, to find when each task runs, or that some would wait for ever."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from oarlock_compiler.passes.pipelining.schedules import Task
from oarlock_dialects.errors import CompileError


class Span(NamedTuple):
    """In nanoseconds."""

    start: int
    end: int


def play(
    orders: Sequence[Sequence[Task]],
    needs: Mapping[Task, Collection[Task]],
    durations: Mapping[Task, int],
) -> dict[Task, Span]:
    """A task starts once the one before it and those that it needs have ended. None is instant."""
    spans: dict[Task, Span] = {}
    queues, clocks = [deque(order) for order in orders], [0] * len(orders)
    while any(queues):
        done = len(spans)
        for position, queue in enumerate(queues):
            while queue and all(other in spans for other in needs[queue[0]]):
                task = queue.popleft()
                start = max([clocks[position], *(spans[other].end for other in needs[task])])
                clocks[position] = start + max(durations[task], 1)
                spans[task] = Span(start, clocks[position])
        if len(spans) == done:
            waits = (
                f"{queue[0]} waits for {min(t for t in needs[queue[0]] if t not in spans)}"
                for queue in queues
                if queue
            )
            raise CompileError(f"the pipeline's schedule would deadlock: {'; '.join(waits)}")
    return spans


def idle_share(spans: Mapping[Task, Span], positions: int) -> float:
    busy = sum(span.end - span.start for span in spans.values())
    return 1 - busy / (positions * max(span.end for span in spans.values()))
