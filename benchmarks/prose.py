"""English text: the language reference that the Python Software Foundation ships with Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics


def prose() -> str:
    """Its long paragraphs, without its code, grammar and tables."""
    return _joined(p for p in _paragraphs() if p[:1].isalpha() and p.endswith(".") and len(p) > 200)


def more_prose() -> str:
    """Twice as much: also paragraphs that are short, indented or lead to an example."""
    sentences = (p for p in _paragraphs() if p.lstrip()[:1].isalpha() and p.endswith((".", ":")))
    return _joined(p for p in sentences if len(p) > 80)


def _paragraphs() -> Iterator[str]:
    return (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))


def _joined(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))
