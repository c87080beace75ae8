"""Finds the processes of a supervised job, and the shared memory that they have made."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

# Every process of the job inherits it. Its value names the supervisor's socket.
MARK = "_OARLOCK_SUPERVISOR"
_SHARED_MEMORY = "/dev/shm/"


def is_marked(process: int, name: str) -> bool:
    return os.fsencode(f"{MARK}={name}") in _read(process, "environ").split(b"\0")


def find_processes(name: str) -> list[int]:
    """A launcher's helpers and ranks start sessions of their own, and may outlive their parents."""
    processes = (int(entry) for entry in os.listdir("/proc") if entry.isdecimal())
    return [process for process in processes if is_marked(process, name)]


def is_stopped(process: int) -> bool:
    return _read(process, "stat").rpartition(b")")[2].split()[:1] == [b"T"]


def list_shared_memory() -> set[str]:
    try:
        return {_SHARED_MEMORY + name for name in os.listdir(_SHARED_MEMORY)}
    except OSError:
        return set()


def find_shared_memory(processes: Iterable[int], older: Collection[str]) -> set[str]:
    """The files that they have mapped for writing, except those that were there before them."""
    mappings = (
        os.fsdecode(line).split(maxsplit=5)
        for process in processes
        for line in _read(process, "maps").splitlines()
        if b" rw-s " in line
    )
    return ({fields[-1] for fields in mappings} & list_shared_memory()).difference(older)


def remove_files(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _read(process: int, name: str) -> bytes:
    """Empty if the process is gone, or is another user's."""
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""
