"""`inspect --html`: one page that holds all it needs. Its own code is in `web/`."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oarlock.cli.formatting import format_bytes
from oarlock.inspection.decisions import decisions_of
from oarlock.inspection.graph import graph_of
from oarlock.inspection.highlighting import PATTERNS, language_of
from oarlock.inspection.ir_text import with_short_types
from oarlock.inspection.names import counted, families
from oarlock.inspection.profile import Profile, Timed, Total
from oarlock.inspection.record import Place
from oarlock.inspection.subject import Subject
from oarlock.inspection.trace import read_trace
from oarlock_compiler.artifact.atomic_file import replace_atomically

_WEB = Path(__file__).with_name("web")
# They become one script, in this order.
_SCRIPTS = (
    *("elements", "model", "colours", "tree", "details", "graph_layout", "graph"),
    *("pane", "stages", "chart", "arena", "schedule", "roofline", "remarks", "main"),
)
_LONGEST_LINE = 2000

Data = dict[str, Any]


def write_page(subject: Subject, path: Path, trace: Path | None) -> None:
    profile = read_trace(trace, subject.record) if trace else None
    # In base64, nothing from the model can be taken for markup.
    data = json.dumps(_Collector(subject, profile).data(), separators=(",", ":")).encode()
    parts = {
        "style": _read("page.css"),
        "script": "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)]),
    }
    hashes = {
        f"{name}_hash": _base64(hashlib.sha256(text.encode()).digest())
        for name, text in parts.items()
    }
    template = string.Template(_read("page.html"))
    page = template.substitute(parts | hashes, data=_base64(gzip.compress(data, 6, mtime=0)))
    with replace_atomically(path) as file:
        file.write(page.encode())


def _read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _Collector:
    """web/model.js says what the keys hold."""

    def __init__(self, subject: Subject, profile: Profile | None) -> None:
        self._subject, self._profile = subject, profile
        self._places: dict[Place, int] = {}

    def data(self) -> Data:
        subject, record, profile = self._subject, self._subject.record, self._profile
        dimensions = record.examples | dict(profile.dimensions if profile else {})
        seconds = {each.number: each.seconds for each in profile.steps} if profile else {}
        return {
            "name": subject.name,
            "facts": self._facts(dimensions),
            "mesh": list(subject.summary.get("mesh") or ()),
            "pipeline": subject.summary.get("pipeline"),
            "stages": [self._stage(name, member) for name, member in subject.stages.items()],
            "patterns": PATTERNS,
            "sources": list(record.source_lines.items()),
            "graph": [
                vars(node) | {"place": self._numbers([node.place])[0]} for node in graph_of(subject)
            ],
            "steps": [
                vars(step) | {"places": self._numbers(step.places), "seconds": seconds.get(number)}
                for number, step in enumerate(record.steps(dimensions))
            ],
            "arena": [block._asdict() for block in record.arena(dimensions)],
            "decisions": [d._asdict() | {"layer": d.layer} for d in decisions_of(subject.summary)],
            "profile": profile and _roofline(profile),
            "places": [place._asdict() for place in self._places],
        }

    def _numbers(self, places: Iterable[Place]) -> list[int]:
        return [self._places.setdefault(place, len(self._places)) for place in places]

    def _facts(self, dimensions: dict[str, int]) -> list[str]:
        summary = self._subject.summary
        sizes = {name: dimensions[name] for name in summary["dimensions"] if name in dimensions}
        facts = [
            summary["target"],
            summary["precision"],
            *(f"mesh {axis}={size}" for axis, size in (summary.get("mesh") or {}).items()),
            counted(summary["kernels"] or 0, "kernel"),
            counted(summary["launches"] or 0, "launch", "launches"),
            f"{format_bytes(summary['weight_bytes'])} of weights",
            ", ".join(f"{name}={size}" for name, size in sizes.items()),
        ]
        return list(filter(None, facts))

    def _stage(self, name: str, member: str) -> Data:
        lines, language = self._subject.lines(member), language_of(member)
        texts = (with_short_types(x.text) if language == "mlir" else x.text for x in lines)
        kernels = [self._subject.kernel_of(line.function) for line in lines]
        return {
            "name": name,
            "language": language,
            "lines": [text[:_LONGEST_LINE].expandtabs() for text in texts],
            # A line belongs to a kernel, or else to some places.
            "owners": [k or self._numbers(x.places) for k, x in zip(kernels, lines, strict=True)],
            "functions": [
                [number, line.function]
                for number, line in enumerate(lines)
                if line.function != (lines[number - 1].function if number else None)
            ],
        }


def _roofline(profile: Profile) -> Data:
    groups: dict[str, list[Timed]] = {}
    for each in profile.steps:
        groups.setdefault(each.step.name, []).append(each)
    totals = sorted(map(Total, groups.values()), key=lambda total: -total.seconds)
    limits = profile.limits
    return {
        "kernels": [
            {
                "name": total.steps[0].step.name,
                "layers": families(x.step.layer or x.step.where for x in total.steps),
                "steps": [each.number for each in total.steps],
                "precision": total.steps[0].precision,
                "seconds": total.seconds,
                "flops": total.flops,
                "bytes": total.bytes,
                "efficiency": total.efficiency,
            }
            for total in totals
        ],
        "peaks": limits.flops if limits else {},
        "weight_bandwidth": limits and limits.bandwidth(profile.footprint),
        "cache_bandwidth": limits and limits.bandwidth(0),
    }
