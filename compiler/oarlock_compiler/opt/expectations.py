"""Checks diagnostics against `// expected-error @+1 {{text}}` comments, as MLIR's tests do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_EXPECTATION = re.compile(
    r"expected-(error|remark|warning|note)(-re)?\s*(?:@([+-]\d+|above|below|unknown)\s*)?\{\{(.*)\}\}"
)


class Diagnostic(NamedTuple):
    # None if it names no line of the input, and then it meets an expectation on any.
    line: int | None
    message: str
    severity: str = "error"


def unmet_expectations(text: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that was not expected, and for each expected in vain."""
    lines = text.split("\n")
    unexpected, missing = list(diagnostics), []
    for number, line in enumerate(lines, 1):
        if not (expectation := _EXPECTATION.search(line)):
            continue
        severity, is_regular, offset, wanted = expectation.groups()
        try:
            pattern = _pattern(wanted) if is_regular else re.compile(re.escape(wanted))
        except re.error as error:
            missing.append(Diagnostic(number, f"the regular expression is not valid: {error}"))
            continue
        places = (None, _target(lines, number, offset))
        found = [
            d
            for d in unexpected
            if d.severity == severity and d.line in places and pattern.search(d.message)
        ]
        if found:
            unexpected.remove(found[0])
        else:
            missing.append(Diagnostic(number, f"expected {severity} {wanted!r} was not produced"))
    return [
        Diagnostic(d.line, f"unexpected {d.severity}: {d.message}") for d in unexpected
    ] + missing


def _pattern(wanted: str) -> re.Pattern[str]:
    """Plain text, with regular expressions between double braces."""
    parts = re.split(r"\{\{(.*?)\}\}", wanted)
    return re.compile("".join(f"(?:{p})" if n % 2 else re.escape(p) for n, p in enumerate(parts)))


def _target(lines: Sequence[str], number: int, offset: str | None) -> int | None:
    if offset == "unknown":
        return None
    if offset not in ("above", "below"):
        return number + int(offset or 0)
    others = range(number - 1, 0, -1) if offset == "above" else range(number + 1, len(lines) + 1)
    return next((other for other in others if not _EXPECTATION.search(lines[other - 1])), None)
