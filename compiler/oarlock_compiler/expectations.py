"""Checks diagnostics against `// expected-error @+1 {{text}}` comments, as MLIR's tests do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

_EXPECTATION = re.compile(r"expected-error\s*(?:@([+-]\d+)\s*)?\{\{(.*)\}\}")


@dataclass(frozen=True)
class Diagnostic:
    # None for a pass's refusal, which meets an expectation on any line.
    line: int | None
    message: str


def unmet_expectations(text: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """The errors that were not expected, and an error for each that was expected in vain."""
    unexpected = list(diagnostics)
    missing = []
    for number, line in enumerate(text.split("\n"), 1):
        if expectation := _EXPECTATION.search(line):
            place, wanted = number + int(expectation[1] or 0), expectation[2]
            found = [d for d in unexpected if d.line in (place, None) and wanted in d.message]
            if found:
                unexpected.remove(found[0])
            else:
                missing.append(Diagnostic(number, f"expected error {wanted!r} was not produced"))
    return [Diagnostic(d.line, f"unexpected error: {d.message}") for d in unexpected] + missing
