"""Splits a line of IR, assembly or GPU source into styled spans. The page shares the patterns."""

from __future__ import annotations

import functools
import re

from oarlock.inspection.ir_text import STRING, VALUE
from oarlock.inspection.terminal import Span

_NUMBER = r"(?<![\w.])-?(?:0x[\da-fA-F]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
# For each language, a pattern for each style. They have no groups, and mean the same in JavaScript.
PATTERNS = {
    "mlir": {
        "comment": r"//.*",
        "string": STRING,
        "value": VALUE,
        "symbol": r"@[\w$.]+|\^\w+",
        "attribute": r"#[\w.]+",
        "type": r"![\w.]+|\b(?:tensor|vector|memref|index|bf16|tf32|f\d+(?:E\w+)?|[su]?i\d+)\b",
        "op": r"(?<![\w.])(?:[a-z_]\w*(?:\.\w+)+|return|module)\b(?! =)",
        "number": _NUMBER,
    },
    "assembly": {
        "comment": r"(?://|#(?![\w-])|;).*",
        "string": STRING,
        "symbol": r"^[\w.$]+:",
        "attribute": r"^\s+\.\w+",
        "op": r"^\s+[a-z][\w.]*",
        "value": r"%\w+",
        "number": _NUMBER,
    },
    "c": {
        "comment": r"//.*",
        "string": STRING,
        "attribute": r"^\s*#\s*\w+|\b__\w+",
        "op": r"\b(?:if|else|for|while|do|return|break|continue|const|constexpr|extern|inline"
        r"|static|struct|template|typename|using)\b",
        "type": r"\b(?:void|bool|char|short|int|long|unsigned|float|double|auto|[iuf]\d+|\w+_t)\b",
        "number": _NUMBER,
    },
}
_LANGUAGES = {"mlir": "mlir", "s": "assembly", "asm": "assembly", "ptx": "assembly"}


def language_of(member: str) -> str:
    return _LANGUAGES.get(member.rpartition(".")[2], "c")


@functools.cache
def _tokens(language: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{style}>{p})" for style, p in PATTERNS[language].items()))


def highlight(text: str, language: str) -> list[Span]:
    spans, end = [], 0
    for token in _tokens(language).finditer(text):
        spans += [Span(text[end : token.start()]), Span(token[0], token.lastgroup or "")]
        end = token.end()
    return [*spans, Span(text[end:])]
