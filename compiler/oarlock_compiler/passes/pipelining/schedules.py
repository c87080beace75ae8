"""The order in which each position of a pipeline does its tasks. A schedule is only this data."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oarlock_compiler.features.pipelining import GPIPE, ZERO_BUBBLE
from oarlock_compiler.passes.pipelining.assignment import BACKWARD, FORWARD

# The part of the backward pass that no earlier stage waits for: the weights' gradients.
WEIGHTS = "weights"


class Task(NamedTuple):
    kind: str
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"the {self.kind} task of micro-batch {self.micro_batch} on stage {self.stage}"


def order_tasks(
    schedule: str, positions: int, chunks: int, micro_batches: int, trains: bool
) -> list[list[Task]]:
    """For each position. Where there are no `WEIGHTS` tasks, `BACKWARD` ones do that work too."""
    rounds, orders = _rounds(positions, micro_batches), []
    for position in range(positions):
        stages, later = range(position, positions * chunks, positions), positions - position - 1
        forward = [Task(FORWARD, s, n) for each in rounds for s in stages for n in each]
        backward = [Task(BACKWARD, s, n) for each in rounds for s in stages[::-1] for n in each]
        # The forward tasks that run before the two kinds take turns.
        lead = later if chunks == 1 else 2 * later + (chunks - 1) * len(rounds[0])
        order = _in_turns(forward, backward, len(forward) if schedule == GPIPE else lead)
        if schedule == ZERO_BUBBLE:
            order = _with_weights(order, delay=position)
        orders.append(list(order) if trains else forward)
    return orders


def _rounds(positions: int, micro_batches: int) -> list[range]:
    """Runs of micro-batches that pass through one chunk before the next. The longest is first."""
    count = max(1, micro_batches // positions)
    lengths = (len(range(number, micro_batches, count)) for number in range(count))
    ends = itertools.accumulate(lengths, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _in_turns(forward: Sequence[Task], backward: Sequence[Task], lead: int) -> Iterator[Task]:
    yield from forward[:lead]
    for pair in itertools.zip_longest(forward[lead:], backward):
        yield from filter(None, pair)


def _with_weights(order: Iterator[Task], delay: int) -> Iterator[Task]:
    """A later stage puts more of them off, to where it would idle. This is ZB-H1 (Qi et al.)."""
    waiting: deque[Task] = deque()
    for task in order:
        yield task
        if task.kind == BACKWARD:
            waiting.append(task._replace(kind=WEIGHTS))
            if len(waiting) > delay:
                yield waiting.popleft()
    yield from waiting
