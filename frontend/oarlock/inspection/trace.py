"""A profile as a trace in Chrome's JSON format, which Perfetto opens and the page reads back."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock.inspection.limits import Limits
from oarlock.inspection.names import enclosing
from oarlock.inspection.profile import Profile, Timed, Total
from oarlock.inspection.record import Record
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_runtime import Error

_VERSION = 1
_TRACK = {"pid": 1, "tid": 1}

Event = dict[str, Any]


def write_trace(profile: Profile, name: str, path: Path) -> None:
    limits = profile.limits
    own = {
        "version": _VERSION,
        "fingerprint": profile.fingerprint,
        "dimensions": profile.dimensions,
        "footprint": profile.footprint,
        "limits": limits and {"flops": limits.flops, "bandwidths": limits.bandwidths},
    }
    events = [
        {"ph": "M", "name": "process_name", "args": {"name": name}, **_TRACK},
        {"ph": "M", "name": "thread_name", "args": {"name": "one call"}, **_TRACK},
        *_slices(profile),
    ]
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"oarlock": own}}
    with replace_atomically(path) as file:
        file.write(json.dumps(trace).encode() + b"\n")


def _slices(profile: Profile) -> Iterator[Event]:
    """End to end, as the runtime gives only durations. Pairs nest however their times round."""
    nanoseconds = 0

    def edge(phase: str, name: str, category: str) -> Event:
        return {"ph": phase, "name": name, "cat": category, "ts": nanoseconds / 1e3, **_TRACK}

    begun: list[str] = []
    for each in profile.steps:
        modules = enclosing(each.step.layer)
        while begun != modules[: len(begun)]:
            yield edge("E", begun.pop(), "layer")
        for module in modules[len(begun) :]:
            begun.append(module)
            yield edge("B", module, "layer")
        yield edge("B", each.step.name, each.step.kind) | {"args": _arguments(each)}
        nanoseconds += round(each.seconds * 1e9)
        yield edge("E", each.step.name, each.step.kind)
    while begun:
        yield edge("E", begun.pop(), "layer")


def _arguments(each: Timed) -> Event:
    step = each.step
    found = {"step": each.number, "seconds": each.seconds, "where": step.where}
    found |= {"precision": each.precision, "flops": step.flops, "bytes": step.bytes or None}
    if efficiency := Total([each]).efficiency:
        found |= {"of_limit": efficiency[0], "bound": efficiency[1]}
    return {key: value for key, value in found.items() if value is not None}


def read_trace(path: Path, record: Record) -> Profile:
    try:
        trace = json.loads(path.read_bytes())
        own = trace["otherData"]["oarlock"]
        if own["version"] > _VERSION:
            raise Error(f"{path} is from a later release of oarlock; upgrade, or profile again")
        if own["fingerprint"] != record.fingerprint:
            raise Error(f"{path} is the trace of another artifact; run bench --trace on this one")
        dimensions = {name: int(value) for name, value in own["dimensions"].items()}
        steps = dict(enumerate(record.steps(dimensions)))
        timed = [
            Timed(
                steps[each["step"]], each["step"], _amount(each["seconds"]), str(each["precision"])
            )
            for each in (event.get("args", {}) for event in trace["traceEvents"])
            if "step" in each
        ]
        profile = Profile(timed, dimensions, int(own["footprint"]), fingerprint=record.fingerprint)
        if not own["limits"]:
            return profile
        flops = {name: _amount(rate) for name, rate in own["limits"]["flops"].items()}
        rates = {int(size): _amount(rate) for size, rate in own["limits"]["bandwidths"].items()}
        return profile.bounded_by(Limits(flops, rates))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise Error(f"{path} is not a trace that oarlock bench --trace wrote") from None


def _amount(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(value)
    return float(value)
