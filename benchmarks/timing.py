"""Times engines in turns, and prints tables."""

from __future__ import annotations

import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")

_IDLE_WINDOW_SECONDS = 0.05
_IDLE_SHARE = 0.1
_MOST_IDLE_WINDOWS = 100


def interleaved_medians(
    runs: Mapping[Key, Callable[[], object]], rounds: int, calls_in_a_turn: int = 5
) -> dict[Key, float]:
    """The engines take short turns, so that a drift in the machine's speed touches all alike."""
    times: dict[Key, list[float]] = {name: [] for name in runs}
    _wait_until_idle()
    for name in rotations(list(runs), rounds):
        times[name] += timed_turn(runs[name], calls_in_a_turn)
    return {name: statistics.median(samples) for name, samples in times.items()}


def rotations(names: Sequence[Key], rounds: int) -> Iterator[Key]:
    """Each round starts with the next name."""
    for round_number in range(rounds):
        first = round_number % len(names)
        yield from (*names[first:], *names[:first])


def timed_turn(run: Callable[[], object], calls: int) -> list[float]:
    # One call, not timed, wakes the engine's threads and fills the caches.
    run()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    _wait_until_idle()
    return times


def _wait_until_idle() -> None:
    """An engine's threads spin for a while after its last call, and would slow the next engine."""
    for _ in range(_MOST_IDLE_WINDOWS):
        before = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - before < _IDLE_SHARE * _IDLE_WINDOW_SECONDS:
            return
    sys.exit("An engine's threads never stop spinning; is OMP_WAIT_POLICY set?")


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
