"""Saves a model's state as checkpoints, and restores it from them."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_runtime._checkpoint import Checkpoint
from oarlock_runtime._checkpoint_series import NewCheckpoint, newest_whole, remove_oldest
from oarlock_runtime._native import Error
from oarlock_runtime._ranks import Ranks
from oarlock_runtime._safetensors import Entry
from oarlock_runtime._shares import Shares
from oarlock_runtime._state import State

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NAMES_SHOWN = 4


class Saver:
    """Each rank writes and reads its own boxes. At most one checkpoint is under way at a time."""

    def __init__(self, state: State, shares: Shares, ranks: Ranks) -> None:
        self._state, self._shares, self._ranks = state, shares, ranks
        self._writer: threading.Thread | None = None
        # These do not count among the checkpoints that are kept.
        self._damaged: set[Path] = set()

    def save(self, folder: Path, keep: int, wait: bool) -> None:
        state, ranks = self._state, self._ranks
        with state.lock:
            self.finish()
            owned, tensors = self._shares.owned(), self._shares.tensors
            places = {(name, box): place for name, parts in owned.items() for box, place in parts}
            with ranks.together():
                take = state.__getitem__ if wait else {name: state[name] for name in owned}.pop
            # The boxes of one state come together.
            read: Callable[[str], NDArray[Any]] = functools.lru_cache(maxsize=1)(take)
            position = state.calls
            try:
                checkpoint = NewCheckpoint(folder, ranks)
            except Error as error:
                if wait:
                    raise
                _warn_of_failure(position, error)
                return

            def write() -> None:
                with checkpoint:
                    boxes = [(tensors[name], box) for name, box in places]
                    checkpoint.add_shard(boxes, lambda name, box: read(name)[places[name, box]])
                    checkpoint.finish(list(tensors.values()), position)
                if ranks.own == 0:
                    remove_oldest(folder, keep, self._damaged)

            if wait:
                with ranks.together():
                    write()
            else:
                self._start_writer(write, position)

    def finish(self) -> None:
        if self._writer and self._writer.is_alive():
            self._writer.join()

    def load(self, folder: Path) -> int:
        state, tensors = self._state, self._shares.tensors
        parts = {name: self._shares.parts(name) for name in state.entries}

        def check(checkpoint: Checkpoint) -> None:
            require_fit(checkpoint.folder, checkpoint.tensors, tensors)
            for name, listed in parts.items():
                for box, _ in listed:
                    checkpoint.check(name, box)

        with state.lock:
            self.finish()
            with (
                newest_whole(folder, check, self._damaged, self._ranks) as checkpoint,
                self._ranks.together(),
            ):
                for name, dtype, shape in state.entries.values():
                    share = np.zeros(shape, dtype)
                    for box, place in parts[name]:
                        checkpoint.read_into(name, box, share[place])
                    state[name] = share
                state.note_restored(checkpoint.position)
            return state.calls

    def _start_writer(self, write: Callable[[], None], position: int) -> None:
        def write_or_warn() -> None:
            try:
                write()
            except Error as error:
                _warn_of_failure(position, error)

        # It is no daemon, so that the process waits for it before it exits.
        self._writer = threading.Thread(target=write_or_warn, name="oarlock-save", daemon=False)
        self._writer.start()


def _warn_of_failure(position: int, error: Error) -> None:
    message = f"saving the checkpoint of step {position} failed: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def require_fit(path: Path, saved: Mapping[str, Entry], wanted: Mapping[str, Entry]) -> None:
    def spelled(entry: Entry) -> str:
        return f"{entry.dtype.name} {list(entry.shape)}"

    problems = {
        "missing": [name for name in wanted if name not in saved],
        "that the model lacks": [name for name in saved if name not in wanted],
        "of the wrong dtype or shape": [
            f"{name} is {spelled(saved[name])}, not {spelled(entry)}"
            for name, entry in wanted.items()
            if saved.get(name, entry) != entry
        ],
    }
    lines = [
        f"{len(names)} {problem}: {', '.join(names[:_NAMES_SHOWN])}"
        + ", ..." * (len(names) > _NAMES_SHOWN)
        for problem, names in problems.items()
        if names
    ]
    if lines:
        raise Error("\n  ".join([f"the checkpoint {path} does not fit the model:", *lines]))
