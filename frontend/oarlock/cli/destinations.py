"""Checks where a command will write, before it does the slow work."""

import os
import tempfile
from pathlib import Path

from oarlock_runtime import Error


def check_output_file(path: Path, source: str | Path) -> None:
    """`source` is what the command reads, which the output must not replace."""
    if os.path.isdir(path):
        raise Error(f"cannot write {path}: it is a folder; give a file name")
    if os.path.exists(path) and not os.path.isfile(path):
        raise Error(f"cannot write {path}: it is not a regular file")
    if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
        raise Error(f"cannot write {path}: it is also the input")
    folder = Path(os.path.realpath(path)).parent
    if not os.path.isdir(folder):
        raise Error(f"cannot write {path}: there is no folder {folder}")
    _check_writable(folder, path)


def check_output_folder(path: Path) -> None:
    """It need not exist, and is not created."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if not os.path.isdir(nearest):
        raise Error(f"cannot write {path}: {nearest} is not a folder")
    _check_writable(nearest, path)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"cannot write {path}: it exists; name a new or empty folder")


def create_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot create the folder {path}: {error.strerror}") from None
    _check_writable(path, path)


def _check_writable(folder: Path, destination: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"cannot write {destination}: {error.strerror}") from None
