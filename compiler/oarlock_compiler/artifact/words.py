"""The primitive encoding of an artifact's binary parts: 64-bit words and padded strings."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar

WORD_BYTES = 8

_Item = TypeVar("_Item")


class WordWriter:
    def __init__(self) -> None:
        self.data = bytearray()

    def integer(self, value: int) -> None:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{value} does not fit in a 64-bit word")
        self.data += int(value).to_bytes(WORD_BYTES, "little", signed=True)

    def bits(self, value: bytes) -> None:
        """One word that starts with these bytes."""
        self.data += value.ljust(WORD_BYTES, b"\0")

    def string(self, text: str) -> None:
        encoded = text.encode(errors="backslashreplace")
        if b"\0" in encoded:
            raise ValueError(f"{text!r} holds a NUL character")
        self.integer(len(encoded))
        self.data += encoded + bytes(WORD_BYTES - len(encoded) % WORD_BYTES)

    def each(self, items: Collection[_Item], write: Callable[[_Item], None]) -> None:
        self.integer(len(items))
        for item in items:
            write(item)
