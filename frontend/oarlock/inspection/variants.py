"""Lines about the variants of a training step under a memory limit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.cli.formatting import format_bytes, format_table


def memory_lines(memory: Mapping[str, Any]) -> list[str]:
    limit = f"at most {format_bytes(memory['limit'])} on each device"
    if memory["sizes"]:
        limit += " at " + ",".join(f"{name}={size}" for name, size in memory["sizes"].items())
    rows = [
        (
            str(number),
            format_bytes(variant["bytes"]),
            format_bytes(variant["arena_bytes"]),
            f"{variant['relative_time']:.2f}x",
            _total(variant["recomputed"]),
            _total(variant["offloaded"]),
            _total(variant["offloaded_states"]),
        )
        for number, variant in enumerate(memory["variants"])
    ]
    titles = ("variant", "holds", "arena", "time", "recomputes", "offloads", "state on the host")
    return [limit, *format_table([titles, *rows])]


def _total(tensors: Sequence[Mapping[str, Any]]) -> str:
    return format_bytes(sum(each["bytes"] for each in tensors)) if tensors else "-"
