"""Draws a pipeline's schedule in the terminal: a row for each position, and time across."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.cli.formatting import format_bytes, format_table
from oarlock.cli.meshes import pipeline_line

_COLUMNS = 56
_IDLE = "."
# For each kind of task, a symbol for the last digit of each micro-batch.
_SYMBOLS = {"forward": "0123456789", "backward": "abcdefghij", "weights": "ABCDEFGHIJ"}
_OTHER = "#"
_LEGEND = {
    "forward": "0-9 forward",
    "backward": "a-j backward",
    "weights": "A-J weights' gradients",
}


def schedule_lines(pipeline: Mapping[str, Any]) -> list[str]:
    """Before the stage `plan` there are only the settings."""
    lines = [pipeline_line(pipeline)]
    if positions := pipeline["positions"]:
        seconds = max(each["tasks"][-1]["end"] for each in positions)
        lines += format_table(
            [
                (
                    f"{pipeline['axis']}={number}",
                    _bar(each["tasks"], seconds),
                    f"peak {format_bytes(each['peak_bytes'])}",
                )
                for number, each in enumerate(positions)
            ]
        )
        kinds = {task["kind"] for task in positions[0]["tasks"]}
        shown = [text for kind, text in _LEGEND.items() if kind in kinds]
        lines.append("  ".join([*shown, f"{_OTHER} once in a call", f"{_IDLE} idle"]))
    if starts := pipeline["stage_starts"]:
        lines.append(f"cut before {', '.join(starts)}")
    return lines


def _bar(tasks: Sequence[Mapping[str, Any]], seconds: float) -> str:
    """Each column shows what runs in its middle."""
    ends = [task["end"] for task in tasks]

    def symbol(time: float) -> str:
        number = bisect.bisect(ends, time)
        if number == len(tasks) or tasks[number]["start"] > time:
            return _IDLE
        symbols = _SYMBOLS.get(tasks[number]["kind"])
        return symbols[tasks[number]["micro_batch"] % len(symbols)] if symbols else _OTHER

    return "".join(symbol((column + 0.5) / _COLUMNS * seconds) for column in range(_COLUMNS))
