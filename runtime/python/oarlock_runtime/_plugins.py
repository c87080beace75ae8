"""Finds the device library of an installed backend, from its package's metadata alone."""

from __future__ import annotations

import os
import re
import sys
from importlib import metadata
from pathlib import Path

from oarlock_runtime import _native
from oarlock_runtime._native import Error

_GROUP = "oarlock.backends"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def find_library(name: str) -> Path:
    """`name` may come from an artifact, so it only selects among the installed packages."""
    claims = _claims(name) if _NAME.fullmatch(name) else {}
    if not claims:
        raise Error(
            f"this runtime has no device {name!r:.100}, and no installed backend has that name; "
            "install its package, or give the path of its library, with a slash in it, as the "
            "device"
        )
    if len(claims) > 1:
        packages = " and ".join(sorted(claims))
        raise Error(f"the device {name} is claimed by {packages}; keep one of them")
    ((package, library),) = claims.items()
    if not library.is_file():
        raise Error(
            f"the backend {name} only compiles: its package, {package}, has no device library "
            f"{library}"
        )
    return library


def find_encoded(name: bytes) -> bytes:
    return os.fsencode(find_library(os.fsdecode(name)))


def _claims(name: str) -> dict[str, Path]:
    """Where each package that has the backend would keep its library."""
    claims: dict[str, Path] = {}
    for package in metadata.distributions(path=_installation_folders()):
        try:
            entries = package.entry_points.select(group=_GROUP, name=name)
        except (TypeError, ValueError):
            continue  # One package's damaged metadata must not hide the others.
        for entry in entries:
            folder = re.split(r"[.:\s]", entry.value)[0]
            if folder.isidentifier():
                library = Path(str(package.locate_file(f"{folder}/lib{name}_device.so")))
                claims.setdefault(package.name, library)
    return claims


def _installation_folders() -> list[str]:
    """`python -c` and `python -m` put the working directory on the path, which installs nothing."""
    try:
        excluded = {Path.cwd()} - {Path(_native.__file__).resolve().parents[1]}
    except OSError:
        excluded = set()
    return [
        folder
        for folder in sys.path
        if os.path.isabs(folder) and Path(folder).resolve() not in excluded
    ]
