"""The keys of the random numbers that eager and jitted functions draw. Each thread has its own."""

from __future__ import annotations

import os
import random
import threading

import numpy as np

from oarlock.tensors import recording


class _Keys(threading.local):
    def __init__(self) -> None:
        self.source = random.Random()
        self.is_seeded = False


_KEYS = _Keys()


def seed(number: int, /) -> None:
    """Makes what this thread draws from now on repeatable, whether it is eager or jitted."""
    if recording.is_active():
        recording.refuse("seed", "a compiled function cannot set the seed; set it before the call")
    if not isinstance(number, int | np.integer) or number < 0:
        recording.refuse("seed", f"expected an integer of at least 0, but got {number!r:.80}")
    _KEYS.source.seed(int(number))
    _KEYS.is_seeded = True


def next_key() -> int:
    return _KEYS.source.getrandbits(63)


def _part_from_parent() -> None:
    if not _KEYS.is_seeded:
        _KEYS.source.seed()


os.register_at_fork(after_in_child=_part_from_parent)
