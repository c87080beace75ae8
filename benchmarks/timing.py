"""Times engines in turns, and prints tables."""

from __future__ import annotations

import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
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
    names = list(runs)
    times: dict[Key, list[float]] = {name: [] for name in names}
    for round_number in range(rounds):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            _wait_until_idle()
            # One call, not timed, wakes the engine's threads and fills the caches.
            runs[name]()
            for _ in range(calls_in_a_turn):
                start = time.perf_counter()
                runs[name]()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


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
