"""Lines about a sharded artifact's mesh, shardings and collectives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.cli.formatting import format_bytes, format_seconds, format_table

_SHARDINGS_SHOWN = 24


def mesh_line(summary: Mapping[str, Any]) -> str:
    mesh = summary["mesh"]
    axes = ",".join(f"{name}={size}" for name, size in mesh.items())
    return f"{axes}, for {math.prod(mesh.values())} processes"


def pipeline_line(pipeline: Mapping[str, Any]) -> str:
    count, chunks, idle = (pipeline[key] for key in ("micro_batches", "chunks", "idle_share"))
    parts = [
        f"{pipeline['schedule']} on {pipeline['axis']}",
        chunks > 1 and f"{chunks} stages on each rank",
        count and f"{count} micro-batch{'es' * (count != 1)}",
        idle is not None and f"{idle:.0%} idle by the cost model",
    ]
    return ", ".join(part for part in parts if part)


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


def plan_lines(plan: Mapping[str, Any]) -> list[str]:
    entries = [*plan["shardings"].items()]
    for function, constraints in plan["constraints"].items():
        entries += ((f"{name} in {function}", spec) for name, spec in constraints.items())
    rows = [(name, f"[{', '.join(map(_axes, spec))}]") for name, spec in entries]
    hidden = len(rows) - _SHARDINGS_SHOWN
    lines = [f"{axis}={names}" for axis, names in plan["strategies"].items()]
    lines += format_table(rows[:_SHARDINGS_SHOWN]) + [f"and {hidden} more"] * (hidden > 0)
    return lines or ["nothing is split"]


def _axes(entry: str | Sequence[str] | None) -> str:
    return entry if isinstance(entry, str) else "+".join(entry or "-")


def prediction_lines(prediction: Mapping[str, Any]) -> list[str]:
    time = f"{format_seconds(prediction['seconds'])} for a call"
    if prediction["sizes"]:
        time += " at " + ",".join(f"{name}={size}" for name, size in prediction["sizes"].items())
    if prediction["token_seconds"] is not None:
        time += f", and {format_seconds(prediction['token_seconds'])} for the next token"
    parts = {"weights": "weight_bytes", "activations": "activation_bytes", "cache": "cache_bytes"}
    held = (
        f"{format_bytes(prediction[key])} of {what}"
        for what, key in parts.items()
        if prediction[key]
    )
    return [time, f"{format_bytes(prediction['memory_bytes'])} on each device: {', '.join(held)}"]


def _any_layer(text: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", text)
