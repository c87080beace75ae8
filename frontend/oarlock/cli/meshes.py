"""Lines about a sharded artifact's mesh, shardings and collectives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.cli.formatting import format_bytes, format_table

_SHARDINGS_SHOWN = 24


def mesh_line(summary: Mapping[str, Any]) -> str:
    mesh = summary["mesh"]
    axes = ",".join(f"{name}={size}" for name, size in mesh.items())
    return f"{axes}, for {math.prod(mesh.values())} processes"


def collective_lines(collectives: Sequence[Mapping[str, Any]]) -> list[str]:
    totals: dict[str, list[int]] = {}
    for each in collectives:
        totals.setdefault(f"{each['kind']} over {','.join(each['axes'])}", []).append(each["bytes"])
    lines = [f"{len(sent)} {what}, {format_bytes(sum(sent))}" for what, sent in totals.items()]
    return lines or ["no collectives"]


def sharding_lines(shardings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Repeated layers share a line."""
    rows = list(
        dict.fromkeys(
            (
                _any_layer(each["name"]),
                f"[{', '.join('+'.join(axes) or '-' for axes in each['axes'])}]",
                _any_layer(each["origin"] or ""),
            )
            for each in shardings
        )
    )
    hidden = len(rows) - _SHARDINGS_SHOWN
    more = [f"and {hidden} more (see --json)"] if hidden > 0 else []
    return format_table(rows[:_SHARDINGS_SHOWN]) + more


def _any_layer(text: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", text)
