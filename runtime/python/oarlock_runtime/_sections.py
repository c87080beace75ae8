"""Reads an artifact's optional sections without loading it."""

import os
from collections.abc import Mapping

from oarlock_runtime import _native
from oarlock_runtime._paths import encode_path

ASSETS = "assets/"


def read_sections(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Validates the whole file, whatever its target, and never loads its code."""
    return _native.read_sections(encode_path(path, "path"))


def assets_of(sections: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files of a configuration, a tokenizer or a processor, by name."""
    return {n.removeprefix(ASSETS): data for n, data in sections.items() if n.startswith(ASSETS)}


def checked_file_name(asset: str) -> str:
    if asset in ("", ".", "..") or "/" in asset or "\0" in asset:
        raise _native.Error(f"the artifact has an asset named {asset!r}, which is no file name")
    return asset
