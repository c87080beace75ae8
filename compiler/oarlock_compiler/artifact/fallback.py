"""The sections that hold the kernels which run on the CPU. runtime/src/fallback.c reads them."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.artifact.words import WordWriter

_VERSION = 1


def fallback_sections(
    first_kernel: int, architecture: str, features: Sequence[str], code: bytes
) -> dict[str, bytes]:
    """The plan's kernels from `first_kernel` on are in `code`."""
    words = WordWriter()
    words.integer(_VERSION)
    words.integer(first_kernel)
    words.string(architecture)
    words.each(features, words.string)
    return {"fallback": bytes(words.data), "fallback/code": code}
