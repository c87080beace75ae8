"""Prints lines, in colour on a terminal. Nothing in a model's names can act on the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

_COLOURS = {
    "title": "1",
    "faint": "2",
    "comment": "2",
    "removed": "31",
    "added": "32",
    "string": "32",
    "symbol": "1;33",
    "number": "33",
    "op": "1;34",
    "attribute": "35",
    "type": "35",
    "value": "36",
}


class Span(NamedTuple):
    text: str
    style: str = ""


Row = str | Span | list[Span]


def printable(text: str) -> str:
    """Control characters become their escapes, as do those that reorder text."""
    if text.replace("\t", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def has_colour() -> bool:
    is_unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_unwanted


def show(rows: Iterable[Row]) -> None:
    colours = _COLOURS if has_colour() else {}
    for row in rows:
        spans = [Span(row)] if isinstance(row, str) else [row] if isinstance(row, Span) else row
        parts = (
            f"\x1b[{colours[style]}m{printable(text)}\x1b[0m"
            if style in colours
            else printable(text)
            for text, style in spans
        )
        sys.stdout.write("".join(parts) + "\n")
