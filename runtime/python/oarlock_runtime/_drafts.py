"""Hidden folders in which files are made whole, to be renamed into place."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from oarlock_runtime._native import Error

_PREFIX = ".oarlock-draft-"
_SECONDS_TO_LOCK = 60


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a refusal of any failure to write."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """Yields an empty folder. It is removed at the end, unless `publish` has moved it."""
    _remove_abandoned(parent)
    draft = _unused_name(parent)
    draft.mkdir()
    try:
        with _opened(draft) as descriptor:
            _try_to_lock(descriptor)
            yield draft
    finally:
        with contextlib.suppress(OSError):
            discard(draft)


def write_file(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def publish(draft: Path, path: Path) -> None:
    """Renames a file or a folder, so that even a power cut leaves the old or all of the new."""
    _synchronize(draft)
    os.replace(draft, path)
    _synchronize(path.parent)


def discard(folder: Path) -> None:
    """Nobody sees it half removed, or adds to it meanwhile, if it can be renamed."""
    hidden = _unused_name(folder.parent)
    try:
        os.rename(folder, hidden)
    except OSError:
        shutil.rmtree(folder)
    shutil.rmtree(hidden, ignore_errors=True)


def _unused_name(parent: Path) -> Path:
    return parent / f"{_PREFIX}{os.urandom(8).hex()}"


def _remove_abandoned(parent: Path) -> None:
    """Those whose writers were killed. A new one may be about to be locked."""
    for draft in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _opened(draft) as descriptor:
            is_new = time.time() - os.fstat(descriptor).st_mtime < _SECONDS_TO_LOCK
            if (os.listdir(descriptor) or not is_new) and _try_to_lock(descriptor):
                shutil.rmtree(draft)


def _try_to_lock(descriptor: int) -> bool:
    """Some network file systems have no locks. Drafts are then never taken to be abandoned."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _synchronize(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
