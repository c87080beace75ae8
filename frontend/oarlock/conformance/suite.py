"""Chooses cases, shares them out, and narrows a crash down to the case that causes it."""

from __future__ import annotations

import fnmatch
import functools
import math
from collections import deque
from collections.abc import Callable, Sequence

from oarlock.conformance import generation
from oarlock.conformance.abi import (  # noqa: F401
    collective_checks,
    launch_checks,
    leak_checks,
    memory_checks,
)
from oarlock.conformance.abi.bench import CHECKS, run_checks
from oarlock.conformance.batches import run_batch
from oarlock.conformance.cases import CASES
from oarlock.conformance.outcomes import Outcome, Status, Subject
from oarlock.conformance.workers import Job, run_jobs
from oarlock_runtime import Error

GROUPS = ("abi", "ops", "models")
# Larger batches compile hardly faster, and take longer to split.
_BATCH_SIZE = 48


def select(patterns: Sequence[str]) -> list[str]:
    """A pattern is a case's whole name, or else a part of names, perhaps with wildcards."""
    names = sorted(
        [*CHECKS, *CASES, generation.NAME], key=lambda name: GROUPS.index(group_of(name))
    )
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, f"*{pattern}*")
        if not matches:
            raise Error(f"no case matches {pattern!r}; --list shows their names")
        chosen.update(matches)
    return [name for name in names if name in chosen or not patterns]


def group_of(name: str) -> str:
    return name.partition("/")[0]


class Suite:
    def __init__(
        self, subject: Subject, report: Callable[[Outcome], None], exit_first: bool
    ) -> None:
        self._subject, self._report, self._exit_first = subject, report, exit_first
        self._has_stopped = False
        self._outcomes: dict[str, Outcome] = {}
        self._queue: deque[Job] = deque()
        # Each job that was split, and why.
        self._splits: list[tuple[Sequence[str], str]] = []

    def run(self, names: Sequence[str], processes: int, timeout: float) -> list[Outcome]:
        abi, ops, models = ([n for n in names if group_of(n) == group] for group in GROUPS)
        count = math.ceil(len(ops) / _BATCH_SIZE)
        # Dealt in turn, which spreads the slow kernels.
        batches = [abi, *(ops[first::count] for first in range(count))]
        batches += [[name for name in models if name in CASES], [*set(models) - set(CASES)]]
        self._queue += map(self._job, filter(None, batches))
        run_jobs(self._queue, processes, timeout)
        if not self._has_stopped:
            self._report_unexplained()
        return [self._outcomes[name] for name in names if name in self._outcomes]

    def _job(self, names: Sequence[str]) -> Job:
        if names[0] in CHECKS:
            work = functools.partial(run_checks, self._subject, names)
        elif names[0] in CASES:
            work = functools.partial(run_batch, self._subject, names)
        else:
            work = functools.partial(generation.run_generation, self._subject)
        return Job(work, self._record, functools.partial(self._split, names))

    def _record(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        self._report(outcome)
        if self._exit_first and outcome.status == Status.FAILED:
            self._has_stopped = True
            self._queue.clear()

    def _split(self, names: Sequence[str], reason: str) -> None:
        left = [name for name in names if name not in self._outcomes]
        # Checks run one after another, so the first that is left is the one to blame.
        if len(left) == 1 or (left and left[0] in CHECKS):
            self._record(Outcome(left[0], Status.FAILED, reason))
            halves = [left[1:]]
        else:
            self._splits.append((names, reason))
            halves = [left[len(left) // 2 :], left[: len(left) // 2]]
        if not self._has_stopped:
            self._queue.extendleft(map(self._job, filter(None, halves)))

    def _report_unexplained(self) -> None:
        """A batch may fail although each half of it passes, and that is a failure too."""
        for names, reason in reversed(self._splits):
            if all(self._outcomes[name].status != Status.FAILED for name in names):
                message = f"only together with {len(names) - 1} more in one artifact: {reason}"
                self._record(Outcome(names[0], Status.FAILED, message, companions=tuple(names[1:])))
