"""`inspect --diff`: what one pass changed. A value keeps its name, whatever its new number."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from oarlock.inspection.ir_text import STRING, VALUE, Line, with_short_types
from oarlock.inspection.names import counted
from oarlock.inspection.record import PassRun
from oarlock.inspection.subject import Subject
from oarlock.inspection.terminal import Row, Span
from oarlock_runtime import Error

_CONTEXT = 2
_LONGEST_LINE = 400
_VALUES = re.compile(f"{STRING}|({VALUE})")
_DEFINED = re.compile(rf"({VALUE})(?=(?::\d+)?(?:, {VALUE}(?::\d+)?)* = |: )")
_ALIAS = re.compile(rf"{STRING}|#\w+")
_NUMBER = re.compile(r"\b\d+x?")
_MODULE = "module attributes {"
# The pipeline sets these as a stage ends, and not the stage's last pass.
_BOOKKEEPING = ("oar.stage ", "oar.target ", "oar.precision ", "oar.ops ", "oar.matmuls ")
_STYLES = {"-": "removed", "+": "added", " ": "faint"}


class _Change(NamedTuple):
    # "-", "+", or a space for a line that stays.
    sign: str
    text: str
    line: Line


def diff_rows(subject: Subject, name: str, is_wanted: Callable[[Line], bool] | None) -> list[Row]:
    """For each time that the pass ran."""
    runs = [run for run in subject.record.passes if run.name == name]
    if not runs:
        names = list(dict.fromkeys(run.name for run in subject.record.passes))
        near = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {near[0]}? " if near else ""
        raise Error(f"no pass {name!r:.80} has run; {hint}{_active_passes(subject)}")
    rows = [row for run in runs for row in _run_rows(subject, run, is_wanted)]
    return rows if rows[len(runs) :] else [*rows, Span(_active_passes(subject), "faint")]


def _active_passes(subject: Subject) -> str:
    def functions(member: str) -> list[list[str]]:
        return [[line.text for line in own] for own in _functions(subject.lines(member)).values()]

    runs = subject.record.passes
    # Only a stage's last pass can seem to change what it did not.
    is_last = (run.stage != after.stage for run, after in itertools.pairwise([*runs, *runs[:1]]))
    active = [
        run.name
        for run, may_seem in zip(runs, is_last, strict=True)
        if run.before != run.after
        and not (may_seem and functions(run.before) == functions(run.after))
    ]
    return f"these changed the IR: {', '.join(dict.fromkeys(active)) or 'none'}"


def _run_rows(
    subject: Subject, run: PassRun, is_wanted: Callable[[Line], bool] | None
) -> Iterator[Row]:
    title = f"{run.name}, in the stage {run.stage}"
    hunks: list[list[_Change]] = []
    if run.before != run.after:
        before, after = (_functions(subject.lines(member)) for member in (run.before, run.after))
        for function in dict.fromkeys([*after, *before]):
            changes = list(_compare(before.get(function, []), after.get(function, [])))
            hunks += _hunks(changes, is_wanted)
    signs = [change.sign for hunk in hunks for change in hunk]
    tally = f"{counted(signs.count('-'), 'line')} removed, {signs.count('+'):,} added"
    nothing = "changed nothing" + " of this layer" * bool(is_wanted)
    yield Span(f"{title}: {tally if hunks else nothing}", "title")

    # Repeated layers change alike, but for their numbers and sizes.
    alike: dict[tuple[str, ...], list[list[_Change]]] = {}
    for hunk in hunks:
        key = (c.sign + _NUMBER.sub("", _without_names(c.text)) for c in hunk if c.sign != " ")
        alike.setdefault((hunk[0].line.function, *key), []).append(hunk)
    for first, *others in alike.values():
        yield Span(_hunk_title(first, len(others)), "value")
        for sign, text, _ in first:
            short = with_short_types(text)
            cut = short if len(short) <= _LONGEST_LINE else f"{short[:_LONGEST_LINE]} ..."
            yield Span(sign + cut, _STYLES[sign])


def _hunk_title(hunk: Sequence[_Change], others: int) -> str:
    changed = [change.line for change in hunk if change.sign != " "]
    layer = next((line.places[0].layer for line in changed if line.places), "")
    parts = [f"@{changed[0].function}" if changed[0].function else "the module", layer]
    more = f", and {others} more like it" if others else ""
    return f"@@ {', '.join(filter(None, parts))}{more}"


def _functions(lines: Sequence[Line]) -> dict[str, list[Line]]:
    """Aliases are written out, since their numbers change too. "" has the module's own lines."""
    aliases = dict(x.text.partition(" = ")[::2] for x in lines if x.text.startswith("#"))
    found: dict[str, list[Line]] = {"": []}
    for line in lines:
        if line.text.startswith(_MODULE):
            found[""] += [Line(f"  {entry}") for entry in _entries(line.text[len(_MODULE) :])]
        elif line.indentation:
            text = _ALIAS.sub(lambda name: aliases.get(name[0], name[0]), line.text)
            # A kernel's declaration and its code may have one name.
            found.setdefault(line.function, []).append(Line(text, line.places, line.function))
    return found


def _entries(attributes: str) -> Iterator[str]:
    depth = start = 0
    for token in re.finditer(rf"{STRING}|->|[\[\]{{}}()<>,]", attributes):
        depth += (token[0] in ("[", "{", "(", "<")) - (token[0] in ("]", "}", ")", ">"))
        if depth < 0 or (depth == 0 and token[0] == ","):
            entry, start = attributes[start : token.start()].strip(), token.end()
            if not entry.startswith(_BOOKKEEPING):
                yield entry
        if depth < 0:
            return


def _without_names(text: str) -> str:
    return _VALUES.sub(lambda found: "%" if found[1] else found[0], text)


def _compare(before: Sequence[Line], after: Sequence[Line]) -> Iterator[_Change]:
    """Lines are paired without their values' names. Then the new IR takes the old one's names."""
    keys = [[(_without_names(x.text), x.places[:1]) for x in lines] for lines in (before, after)]
    names: dict[str, str] = {}
    fresh = (f"%new{number}" for number in itertools.count())

    def renamed(line: Line, like: Line | None) -> str:
        defined = _defined_in(line)
        old = _defined_in(like) if like else fresh if before else defined
        names.update(zip(defined, old, strict=False))
        return _VALUES.sub(lambda found: names.get(found[0], found[0]), line.text)

    matcher = difflib.SequenceMatcher(a=keys[0], b=keys[1], autojunk=False)
    for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
        old_lines, new_lines = before[start:stop], after[new_start:new_stop]
        if tag != "equal":
            yield from (_Change("-", line.text, line) for line in old_lines)
            yield from (_Change("+", renamed(line, None), line) for line in new_lines)
            continue
        for old, new in zip(old_lines, new_lines, strict=True):
            if (text := renamed(new, old)) == old.text:
                yield _Change(" ", text, new)
            else:
                yield from (_Change("-", old.text, old), _Change("+", text, new))


def _defined_in(line: Line) -> list[str]:
    return _DEFINED.findall(re.sub(STRING, "", line.text))


def _hunks(
    changes: Sequence[_Change], is_wanted: Callable[[Line], bool] | None
) -> Iterator[list[_Change]]:
    if is_wanted:
        changes = [change for change in changes if change.sign == " " or is_wanted(change.line)]
    shown = {
        near
        for number, change in enumerate(changes)
        if change.sign != " "
        for near in range(number - _CONTEXT, number + _CONTEXT + 1)
    }
    for is_shown, run in itertools.groupby(enumerate(changes), lambda item: item[0] in shown):
        if is_shown:
            yield [change for _, change in run]
