"""`oarlock inspect`. It never runs an artifact's code."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.assets import Assets
from oarlock.cli.formatting import format_bytes, format_shape, format_table
from oarlock.cli.layers import error_line, recipe_lines
from oarlock.cli.meshes import collective_lines, mesh_line, prediction_lines, sharding_lines
from oarlock_compiler.fallback.wording import describe_fallbacks
from oarlock_runtime import Error
from oarlock_runtime._sections import read_sections

_VALUE_WIDTH = 86
_REMARKS_SHOWN = 3
_TENSORS_SHOWN = 8
_HOW_COUNTED = (
    "of the distinct kernels: reused if Oarlock's shared builders made all of it, overridden if "
    "the backend's or the user's code did, fallen back if it runs on the CPU instead"
)


def execute(options: argparse.Namespace) -> None:
    if options.file.suffix == ".mlir":
        summary, assets = _summarize_ir(options.file), []
    else:
        sections = read_sections(options.file)
        if "summary" not in sections:
            raise Error(f"{options.file} is a valid artifact, but it has no summary")
        summary, assets = json.loads(sections["summary"]), sorted(Assets(sections).files)
    print(json.dumps(summary, indent=2) if options.json else _overview(summary, assets))


def _summarize_ir(path: Path) -> dict[str, Any]:
    from oarlock.api import public_errors
    from oarlock.sources import parse_ir
    from oarlock_compiler.summary import summarize

    with public_errors():
        return summarize(parse_ir(path))


def _overview(summary: Mapping[str, Any], assets: Sequence[str]) -> str:
    """An early stage's IR has no target, kernels or arena yet, and those lines are left out."""

    def known(key: str) -> bool:
        return summary.get(key) is not None

    ops = sorted(summary["ops"].items(), key=lambda item: (-item[1], item[0]))
    topics = {
        **{key: [summary[key]] for key in ("stage", "target", "precision") if known(key)},
        "layers": recipe_lines(summary.get("layers") or ()),
        "error": [error_line(summary["calibration"])] if known("calibration") else [],
        "inputs": _tensors(summary["inputs"]),
        "outputs": _tensors(summary["outputs"]),
        "ops": _wrapped([f"{name.removeprefix('oar.')}={count}" for name, count in ops]),
    }
    if known("kernels"):
        topics["kernels"] = [f"{summary['kernels']}, launched {summary['launches']} times a call"]
    if known("kernel_origins") and summary["target"].partition(":")[0] != "cpu":
        topics["origins"] = _origins(summary["kernel_origins"])
    if summary.get("fallbacks"):
        topics["on the CPU"] = _fallbacks(summary)
    if known("weight_bytes"):
        topics["weights"] = [format_bytes(summary["weight_bytes"]) + _absence(summary)]
    if known("arena_bytes"):
        topics["arena"] = [f"{format_bytes(summary['arena_bytes'])} at the example sizes"]
    if known("mesh"):
        topics["mesh"] = [mesh_line(summary)]
        topics["shardings"] = sharding_lines(summary["shardings"])
        topics["collectives"] = collective_lines(summary["collectives"])
    if known("prediction"):
        topics["predicted"] = prediction_lines(summary["prediction"])
    topics["remarks"] = _remarks(summary.get("remarks", ()))
    topics["assets"] = _wrapped(assets)
    rows = [
        ("" if index else topic, line)
        for topic, lines in topics.items()
        for index, line in enumerate(lines)
    ]
    return "\n".join(format_table(rows))


def _origins(counts: Mapping[str, int]) -> list[str]:
    total = sum(counts.values())
    shares = ", ".join(
        f"{count / max(total, 1):.0%} {origin.replace('_', ' ')} ({count})"
        for origin, count in counts.items()
    )
    return [shares, *textwrap.wrap(_HOW_COUNTED, _VALUE_WIDTH)]


def _fallbacks(summary: Mapping[str, Any]) -> list[str]:
    described = describe_fallbacks(summary["fallbacks"])
    lines = [
        line
        for text in described[:_REMARKS_SHOWN]
        for line in textwrap.wrap(text, _VALUE_WIDTH, subsequent_indent="  ")
    ]
    if hidden := len(described[_REMARKS_SHOWN:]):
        lines.append(f"and {hidden} more (see --json)")
    copied = format_bytes(sum(transfer["bytes"] for transfer in summary["transfers"]))
    return [*lines, f"{len(summary['transfers'])} copies to and from it in a call, of {copied}"]


def _remarks(remarks: Sequence[Mapping[str, str]]) -> list[str]:
    """Each message once, with the first place that it is about."""
    places: dict[str, list[str]] = {}
    for remark in remarks:
        places.setdefault(remark["message"], []).append(remark["where"])
    lines = []
    for message, (first, *others) in list(places.items())[:_REMARKS_SHOWN]:
        more = f" and {len(others)} more" if others else ""
        lines += textwrap.wrap(f"{first}{more}: {message}", _VALUE_WIDTH, subsequent_indent="  ")
    hidden = len(places) - _REMARKS_SHOWN
    return lines + ([f"and {hidden} more (see --json)"] if hidden > 0 else [])


def _absence(summary: Mapping[str, Any]) -> str:
    if summary.get("has_weights", True):
        return ""
    return f", not in this file: --weights gives its {len(summary['parameters'])} parameters"


def _tensors(tensors: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [
        (t["name"], t["dtype"], format_shape(t["shape"]), "optional" if t.get("optional") else "")
        for t in tensors[:_TENSORS_SHOWN]
    ]
    hidden = len(tensors) - len(rows)
    return format_table(rows) + ([f"and {hidden} more (see --json)"] if hidden else [])


def _wrapped(words: Sequence[str]) -> list[str]:
    return textwrap.wrap("  ".join(words), _VALUE_WIDTH, break_on_hyphens=False)
