"""Paths as the C runtime takes them."""

import os
from pathlib import Path

from oarlock_runtime._native import Error


def encode_path(path: str | os.PathLike[str], argument: str) -> bytes:
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError):
        raise Error(f"{argument} must be a string or a path, not {path!r:.80}") from None
    if b"\0" in encoded:
        raise Error(f"{argument} holds a NUL character: {path!r:.80}")
    return encoded


def checked_path(path: str | os.PathLike[str], argument: str) -> Path:
    """Absolute, so that it outlasts a change of the working folder."""
    if not (encoded := encode_path(path, argument)):
        raise Error(f"{argument} is empty")
    return Path(os.fsdecode(encoded)).absolute()
