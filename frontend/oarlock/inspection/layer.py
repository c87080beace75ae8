"""`inspect --layer`: follows some modules through the stages, down to their kernels' code."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from oarlock.cli.formatting import format_bytes, format_count, format_table, indented
from oarlock.inspection.decisions import decision_rows, decisions_of
from oarlock.inspection.highlighting import highlight, language_of
from oarlock.inspection.ir_text import Line, with_short_types
from oarlock.inspection.names import counted, families, select_layers
from oarlock.inspection.record import MAIN, Place, Step
from oarlock.inspection.subject import Subject
from oarlock.inspection.terminal import Row, Span
from oarlock_runtime import Error

_WIDTH = 100
_SOURCES_SHOWN = 12
_NAMES_SHOWN = 3
_OPS_SHOWN = 40
# Of a stage's code: in all, and of one function at least.
_CODE_SHOWN, _FEWEST_CODE_LINES = 48, 8
_ARITHMETIC = re.compile(r"fma|fml[as]|mma|madd|dot|gemm|flash|mul[fp]|fmul|\bvadd|addf|fadd")
# The stages that every target has. In later ones only the kernels change.
_SHARED_STAGES = ("import", "graph", "kernels", "plan")
# Both hold the work on weights, so only the first is shown.
_PREPARE, _BIND = "prepare", "bind"
# How LLVM's comments give the depth of a loop.
_DEPTH = re.compile(r"Depth=(\d+)")


class Layer:
    """The modules that a name means, and the launches that compute any of their ops."""

    def __init__(self, subject: Subject, name: str) -> None:
        self._subject, record = subject, subject.record
        self._steps = [s for entry in record.entry_points for s in record.steps(entry=entry)]
        first = subject.lines(next(iter(record.stages.values())))
        self._places = [place for line in first for place in line.places]
        launched = (place for step in self._steps for place in step.places)
        known = dict.fromkeys(place.layer for place in (*self._places, *launched))
        if name in record.symbols and name not in known:
            users = families(step.layer for step in self._steps if step.name == name)
            raise Error(f"{name} is a kernel, not a layer; it is launched by {', '.join(users)!r}")
        self.name, self.modules = name, select_layers(name, known)
        self._kernels = {step.name for step in self._steps if self._has_any(step.places)}

    def _has_any(self, places: Iterable[Place]) -> bool:
        return any(place.layer in self.modules for place in places)

    def owns(self, line: Line) -> bool:
        """A shared kernel has the locations of its first launch, so those say nothing."""
        if kernel := self._subject.kernel_of(line.function):
            return kernel in self._kernels
        return line.function != _BIND and self._has_any(line.places)

    def stage_rows(self, stage: str, is_whole: bool = True) -> Iterator[Row]:
        member = self._subject.member_of(stage)
        own = filter(self.owns, self._subject.lines(member))
        functions = {
            name: list(lines) for name, lines in itertools.groupby(own, lambda x: x.function)
        }
        code = {name: x for name, x in functions.items() if self._subject.kernel_of(name)}
        graphs = {name: lines for name, lines in functions.items() if name not in code}
        if stage not in _SHARED_STAGES:
            # Declarations and entry points' wrappers say nothing.
            graphs, code = {}, {name: x for name, x in code.items() if is_whole or _is_worth_it(x)}
        elif stage == "plan" and not is_whole:
            graphs, code = {name: x for name, x in graphs.items() if name != _PREPARE}, {}
        if not graphs and not code:
            yield Span("nothing of it is at this stage", "faint")
        for name in sorted(graphs, key=lambda name: name != MAIN):
            yield Span(f"// in @{name}", "comment")
            shown = graphs[name] if is_whole else graphs[name][:_OPS_SHOWN]
            yield from _rows(shown, member, is_labelled=True)
            yield from _omission(len(graphs[name]) - len(shown), stage)
        for name, lines in code.items():
            if is_whole:
                yield from _rows(lines, member)
            else:
                count = max(_CODE_SHOWN // len(code), _FEWEST_CODE_LINES)
                yield from _excerpt(name, lines, count, member, stage)

    def rows(self) -> Iterator[Row]:
        yield from _section("Python", self._sources())
        yield from _section(f"What the passes did to its ops in @{MAIN}", self._history())
        yield from _section("Kernels, at the example sizes", self._launches())
        if decisions := decisions_of(self._subject.summary, self.modules):
            yield _heading("Remarks")
            yield from decision_rows(decisions)
            yield ""
        for stage in self._subject.stages:
            yield _heading(f"Stage {stage}")
            yield from self.stage_rows(stage, is_whole=False)
            yield ""

    def _sources(self) -> list[str]:
        lines: dict[tuple[str, int], Place] = {}
        for place in self._places:
            if place.layer in self.modules and place.file:
                lines.setdefault((place.file, place.line), place)
        texts = self._subject.record.source_lines
        rows = [
            (place.file_and_line, texts.get(place.file, {}).get(place.line, "").strip())
            for place in lines.values()
        ]
        hidden = len(rows) - _SOURCES_SHOWN
        return format_table(rows[:_SOURCES_SHOWN]) + [f"and {hidden} more"] * (hidden > 0)

    def _history(self) -> list[str]:
        record = self._subject.record

        def count(member: str) -> Counter[str]:
            lines = (x for x in self._subject.lines(member) if x.function == MAIN and self.owns(x))
            return Counter(line.op.removeprefix("oar.") for line in lines)

        stage, member = next(iter(record.stages.items()))
        before = count(member)
        changes = [(stage, " ".join(f"{op}={n}" for op, n in before.most_common()))]
        for run in record.passes:
            if run.stage in _SHARED_STAGES and run.before != run.after:
                after = count(run.after)
                words = [f"{op}+{n}" for op, n in (after - before).most_common()]
                words += [f"{op}-{n}" for op, n in (before - after).most_common()]
                changes += [(run.name, " ".join(words))] * bool(words)
                before = after
        margin = max(len(name) for name, _ in changes) + 4
        return format_table(
            [
                ("" if number else name, line)
                for name, text in changes
                for number, line in enumerate(textwrap.wrap(text, _WIDTH - margin))
            ]
        )

    def _launches(self) -> list[str]:
        record = self._subject.record
        # In a pipeline, the plain call has an entry point for each position.
        entries = (entry for entry in record.entry_points if entry.startswith(MAIN))
        steps = [step for entry in entries for step in record.steps(entry=entry)]
        groups: dict[str, list[Step]] = {}
        for step in steps:
            if self._has_any(step.places):
                groups.setdefault(step.name, []).append(step)
        lines = []
        for name, own in groups.items():
            sharers = [s for s in steps if s.name == name and not self._has_any(s.places)]
            lines.append(f"{name}: {_totals(own)}")
            for note in self._notes(own, sharers):
                lines += textwrap.wrap(
                    note, _WIDTH - 2, initial_indent="  ", subsequent_indent="    "
                )
        return lines or [
            "none: its ops were folded, merged with equal ones, or done at compile time"
        ]

    def _notes(self, own: Sequence[Step], sharers: Sequence[Step]) -> Iterator[str]:
        places = [place for step in own for place in step.places]
        if mine := _operations(place for place in places if place.layer in self.modules):
            yield f"{'computes' if own[0].kind == 'launch' else 'serves'} {mine}"
        if hosts := [step.layer for step in own if step.layer not in self.modules]:
            yield f"which is fused into a kernel of {_listed(hosts)}"
        guests = [p for p in places if p.layer not in self.modules and p.layer not in hosts]
        if guests:
            yield f"and also {_operations(guests)} of {_listed(p.layer for p in guests)}"
        if sharers and own[0].kind == "launch":
            others = counted(len(sharers), "other launch", "other launches")
            yield f"the same code serves {others}: {_listed(s.layer for s in sharers)}"


def _operations(places: Iterable[Place]) -> str:
    return ", ".join(dict.fromkeys(place.operation for place in places if place.operation))


def _listed(layers: Iterable[str]) -> str:
    names = list(dict.fromkeys(layer or "the model itself" for layer in layers))
    return ", ".join(names if len(names) <= _NAMES_SHOWN else families(names))


def _totals(steps: Sequence[Step]) -> str:
    kind = steps[0].kind
    parts = [counted(len(steps), kind, "launches" if kind == "launch" else "")]
    if flops := sum(step.flops or 0 for step in steps):
        parts.append(format_count(flops, "FLOP"))
    parts.append(format_bytes(sum(step.bytes for step in steps)))
    return ", ".join(parts + ["on the CPU"] * (kind == "launch" and steps[0].on_cpu))


def _heading(title: str) -> Span:
    return Span(f"== {title} ".ljust(_WIDTH, "="), "title")


def _section(title: str, lines: Sequence[str]) -> list[Row]:
    return [_heading(title), *indented(lines), ""] if lines else []


def _is_worth_it(lines: Sequence[Line]) -> bool:
    is_wrapper = len(lines) < 2 * _CODE_SHOWN and any("call @" in line.text for line in lines)
    return len(lines) > 1 and not is_wrapper


def _rows(lines: Sequence[Line], member: str, is_labelled: bool = False) -> Iterator[Row]:
    language, label = language_of(member), ""
    margin = min(line.indentation for line in lines)
    for line in lines:
        text = line.text[margin:]
        spans = highlight(with_short_types(text) if language == "mlir" else text, language)
        if is_labelled and line.places and label != (label := line.places[0].layer):
            spans.append(Span(f"  // {label}", "comment"))
        yield spans


def _excerpt(
    name: str, lines: Sequence[Line], count: int, member: str, stage: str
) -> Iterator[Row]:
    """Of a long function, the stretch with the most arithmetic in the deepest loop."""
    if len(lines) <= count:
        yield from _rows(lines, member)
        return
    totals, loops = [0], 0
    for line in lines:
        loops = int(found[1]) if (found := _DEPTH.search(line.text)) else loops
        weight = 4 ** (loops + line.indentation // 2)
        totals.append(totals[-1] + weight * bool(_ARITHMETIC.search(line.text)))
    starts = range(len(lines) - count + 1)
    start = max(starts, key=lambda start: totals[start + count] - totals[start])
    where = f"lines {start + 1} to {start + count} of {len(lines)}"
    yield Span(f"// {name}, {where}; --stage {stage} shows them all", "comment")
    yield from _rows(lines[start : start + count], member)


def _omission(count: int, stage: str) -> list[Row]:
    return [Span(f"// and {count} more; --stage {stage} shows them all", "comment")] * (count > 0)
