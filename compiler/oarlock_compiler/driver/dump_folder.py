"""The folder of `--dump-dir`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from oarlock_compiler.features.parameters import CHECKPOINT, set_or_clear
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

Folder = str | os.PathLike[str]

_WEIGHTS_FILE = "weights.safetensors"


class DumpFolder:
    """With no path, it does nothing."""

    def __init__(self, path: Folder | None) -> None:
        self._path = Path(path) if path else None

    def keep_text(self, name: str, text: Callable[[], str]) -> None:
        self._write(name, lambda path: path.write_text(text(), encoding="utf-8"))

    def keep_files(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self._write(name, functools.partial(Path.write_bytes, data=data))

    def keep_weights(self, program: Program) -> None:
        """The program then names this copy of them."""
        if self._path is not None and program.weights:
            arrays = {name: np.asarray(a, order="C") for name, a in program.weights.items()}
            self._write(_WEIGHTS_FILE, lambda path: safetensors.numpy.save_file(arrays, path))
            program.set("oar.weights", _WEIGHTS_FILE)
            set_or_clear(program, CHECKPOINT, None)

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        """By way of another name, since the old file may be the one being compiled."""
        if self._path is None:
            return
        partial = self._path / f".{name}.partial"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                write(partial)
                partial.replace(self._path / name)
            finally:
                partial.unlink(missing_ok=True)
        except (OSError, safetensors.SafetensorError) as error:
            raise CompileError(f"cannot write {self._path / name}: {error}") from None
