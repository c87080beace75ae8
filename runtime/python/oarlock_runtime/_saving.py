"""Saves a model's state as checkpoints, and restores it from them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock_runtime._checkpoint import Box
from oarlock_runtime._checkpoint_series import add_checkpoint, newest_whole, remove_oldest
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import Entry
from oarlock_runtime._state import State

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NAMES_SHOWN = 4


class Saver:
    """At most one checkpoint is being written at a time."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._writer: threading.Thread | None = None
        # These do not count among the checkpoints that are kept.
        self._damaged: set[Path] = set()

    def save(self, folder: Path, keep: int, wait: bool) -> None:
        state = self._state
        with state.lock:
            self.finish()
            if wait:
                self._write(folder, keep, state.__getitem__, state.calls)
                return
            copies = {name: state[name] for name in state.entries}
            # It is no daemon, so that the process waits for it before it exits.
            self._writer = threading.Thread(
                target=self._write_or_warn,
                args=(folder, keep, copies.pop, state.calls),
                name="oarlock-checkpoint",
                daemon=False,
            )
            self._writer.start()

    def finish(self) -> None:
        if self._writer and self._writer.is_alive():
            self._writer.join()

    def load(self, folder: Path) -> int:
        state = self._state
        with state.lock:
            self.finish()
            with newest_whole(folder, self._damaged) as checkpoint:
                require_fit(checkpoint.folder, checkpoint.tensors, state.entries)
                for name in state.entries:
                    state[name] = checkpoint.read(name)
                state.calls = checkpoint.position
            return state.calls

    def _write(
        self, folder: Path, keep: int, read: Callable[[str], NDArray[Any]], position: int
    ) -> None:
        tensors = list(self._state.entries.values())
        boxes = [(tensor, Box.whole(tensor.shape)) for tensor in tensors]
        add_checkpoint(folder, tensors, [boxes], lambda name, _: read(name), position)
        remove_oldest(folder, keep, self._damaged)

    def _write_or_warn(
        self, folder: Path, keep: int, read: Callable[[str], NDArray[Any]], position: int
    ) -> None:
        try:
            self._write(folder, keep, read, position)
        except Error as error:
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
