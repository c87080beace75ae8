"""`inspect` with no question: a summary that fits one screen."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from oarlock.cli.formatting import format_bytes, format_shape, format_table
from oarlock.cli.layers import error_line, recipe_lines
from oarlock.cli.meshes import collective_lines, mesh_line, prediction_lines, sharding_lines
from oarlock.inspection.schedule import schedule_lines
from oarlock.inspection.subject import Subject, Summary
from oarlock.inspection.terminal import Row, Span, printable
from oarlock.inspection.variants import memory_lines
from oarlock_compiler.fallback.wording import describe_fallbacks
from oarlock_runtime import Error

_HEIGHT, _WIDTH = 28, 100
_VALUE_WIDTH = 86
_HOW_COUNTED = (
    "of the distinct kernels: reused if Oarlock's shared builders made all of it, overridden if "
    "the backend's or the user's code did, fallen back if it runs on the CPU instead"
)
# The topics of which `--remarks` tells the rest. For the others that is `--json`.
_EXPLAINED = ("on the CPU", "shardings", "collectives", "remarks")


def overview_rows(subject: Subject) -> Iterator[Row]:
    topics = {name: lines for name, lines in _topics(subject).items() if lines}
    margin = max(map(len, topics)) + 2
    for name, lines in _fitted(topics).items():
        for number, line in enumerate(map(printable, lines)):
            room = _WIDTH - margin
            text = line if len(line) <= room else f"{line[: room - 3]}..."
            yield [Span(("" if number else name).ljust(margin), "title"), Span(text)]


def _fitted(topics: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The longest topics give way first."""
    heights = {name: min(len(lines), _HEIGHT) for name, lines in topics.items()}
    # A part of a schedule would tell nothing, so that may lengthen the screen.
    yielding = [name for name in reversed(heights) if name != "pipeline"]
    while sum(map(heights.__getitem__, yielding)) > _HEIGHT:
        heights[max(yielding, key=heights.__getitem__)] -= 1
    fitted = {}
    for name, lines in topics.items():
        more = f"... (see {'--remarks' if name in _EXPLAINED else '--json'})"
        *kept, last = lines[: heights[name]]
        if len(lines) > heights[name]:
            last = more if kept else f"{last[: _VALUE_WIDTH - len(more) - 1]} {more}"
        fitted[name] = [*kept, last]
    return fitted


def _topics(subject: Subject) -> dict[str, list[str]]:
    """An early stage's IR has no target, kernels or arena yet, and those lines are left out."""
    summary = subject.summary

    def known(key: str) -> bool:
        return summary.get(key) is not None

    ops = sorted(summary["ops"].items(), key=lambda item: (-item[1], item[0]))
    topics = {
        **{key: [summary[key]] for key in ("stage", "target", "precision") if known(key)},
        "layers": [
            x for line in recipe_lines(summary.get("layers") or ()) for x in _paragraph(line)
        ],
        "error": [error_line(summary["calibration"])] if known("calibration") else [],
        "training": _training(summary["training"]) if known("training") else [],
        "inputs": _tensors(summary["inputs"]),
        "outputs": _tensors(summary["outputs"]),
        "ops": _wrapped([f"{name.removeprefix('oar.')}={count}" for name, count in ops]),
    }
    if known("kernels"):
        topics["kernels"] = [f"{summary['kernels']}, launched {summary['launches']} times a call"]
    if known("kernel_origins") and (summary["target"] or "cpu").partition(":")[0] != "cpu":
        topics["origins"] = _origins(summary["kernel_origins"])
    topics["custom"] = [
        f"{kernel['function']}, from {kernel['library'] or 'CUDA source'}, for {kernel['op']}"
        for kernel in summary.get("custom_kernels", ())
    ]
    if summary.get("fallbacks"):
        topics["on the CPU"] = _fallbacks(summary)
    if known("weight_bytes"):
        topics["weights"] = [format_bytes(summary["weight_bytes"]) + _absence(summary)]
    if known("arena_bytes"):
        topics["arena"] = [f"{format_bytes(summary['arena_bytes'])} at the example sizes"]
    if known("memory"):
        topics["memory"] = memory_lines(summary["memory"])
    if known("mesh"):
        topics["mesh"] = [mesh_line(summary)]
        topics["pipeline"] = schedule_lines(summary["pipeline"]) if known("pipeline") else []
        topics["shardings"] = _shardings(summary["shardings"])
        topics["collectives"] = collective_lines(summary["collectives"])
    if known("prediction"):
        topics["predicted"] = prediction_lines(summary["prediction"])
    topics["remarks"] = _remarks(summary.get("remarks", ()))
    topics["assets"] = _wrapped(subject.assets)
    topics["stages"] = _stages(subject) if subject.has_record else []
    return topics


def _training(step: Summary) -> list[str]:
    settings = dict(step["optimizer"])
    name = settings.pop("name")
    shown = [f"{key}={value}".replace(" ", "") for key, value in settings.items() if value]
    if not step["parameters"]:
        return _wrapped([name, *shown])
    state = f"{format_bytes(step['state_bytes'])} of state, with the optimizer's"
    return [*_wrapped([name, *shown]), f"{len(step['parameters'])} trained tensors; {state}"]


def _stages(subject: Subject) -> list[str]:
    """A section that a later release wrote is no reason to withhold the summary."""
    try:
        return [f"{' '.join(subject.stages)} (see --stage, --layer, --diff, --html)"]
    except Error as error:
        return _paragraph(str(error))


def _shardings(shardings: Sequence[Summary]) -> list[str]:
    """Annotations first. Origins are shown if they fit."""
    ordered = sorted(shardings, key=lambda entry: entry["origin"] is not None)
    lines = sharding_lines(ordered)
    if max(map(len, lines), default=0) <= _VALUE_WIDTH:
        return lines
    return sharding_lines([{**e, "origin": e["origin"] and "inferred"} for e in ordered])


def _origins(counts: Mapping[str, int]) -> list[str]:
    total = sum(counts.values())
    shares = ", ".join(
        f"{count / max(total, 1):.0%} {origin.replace('_', ' ')} ({count})"
        for origin, count in counts.items()
    )
    return [shares, *textwrap.wrap(_HOW_COUNTED, _VALUE_WIDTH)]


def _fallbacks(summary: Summary) -> list[str]:
    copied = format_bytes(sum(transfer["bytes"] for transfer in summary["transfers"]))
    copies = f"{len(summary['transfers'])} copies to and from it in a call, of {copied}"
    described = describe_fallbacks(summary["fallbacks"])
    return [copies, *(line for text in described for line in _paragraph(text))]


def _remarks(remarks: Sequence[Mapping[str, str]]) -> list[str]:
    """Each message once, with the first place that it is about."""
    places: dict[str, list[str]] = {}
    for remark in remarks:
        places.setdefault(remark["message"], []).append(remark["where"])
    lines = []
    for message, (first, *others) in places.items():
        more = f" and {len(others)} more" if others else ""
        lines += _paragraph(f"{first}{more}: {message}")
    return lines


def _absence(summary: Summary) -> str:
    if summary.get("has_weights", True):
        return ""
    return f", not in this file: --weights gives its {len(summary['parameters'])} parameters"


def _tensors(tensors: Sequence[Summary]) -> list[str]:
    rows = [
        (
            printable(t["name"]),
            t["dtype"],
            format_shape(t["shape"]),
            "optional" * t.get("optional", 0),
        )
        for t in tensors
    ]
    return format_table(rows)


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _VALUE_WIDTH, subsequent_indent="  ")


def _wrapped(words: Sequence[str]) -> list[str]:
    return textwrap.wrap(printable("  ".join(words)), _VALUE_WIDTH, break_on_hyphens=False)
