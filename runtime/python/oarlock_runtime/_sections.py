"""Reads an artifact's optional sections without loading it."""

import os

from oarlock_runtime import _native
from oarlock_runtime._paths import encode_path


def read_sections(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Validates the whole file, whatever its target, and never loads its code."""
    return _native.read_sections(encode_path(path, "path"))
