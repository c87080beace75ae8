"""Tells the user what falls back. It needs only the summary, and so no MLIR."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

SAVES_COPIES = "the chip takes it, but its neighbours run on the CPU and this saves copies"


def describe_fallbacks(fallbacks: Sequence[Mapping[str, str]]) -> list[str]:
    """A line for each op and reason, with how often it occurs and the first place."""
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in fallbacks:
        places[entry["op"], entry["reason"]].append(entry["where"])
    lines = [
        f"{op}: {reason}; {_occurrences(wheres)}"
        for (op, reason), wheres in places.items()
        if reason != SAVES_COPIES
    ]
    moved = {op: len(wheres) for (op, reason), wheres in places.items() if reason == SAVES_COPIES}
    if moved:
        counts = ", ".join(f"{count} {op}" for op, count in moved.items())
        lines.append(f"beside those, to save copies: {counts}")
    return lines


def report_fallbacks(target: str, fallbacks: Sequence[Mapping[str, str]]) -> str:
    count = "1 op runs" if len(fallbacks) == 1 else f"{len(fallbacks)} ops run"
    return "\n  ".join([f"{count} on the CPU, not on {target}:", *describe_fallbacks(fallbacks)])


def _occurrences(wheres: Sequence[str]) -> str:
    return f"at {wheres[0]}" + (f", and {len(wheres) - 1} more" if wheres[1:] else "")
