"""Compiles a model in several precisions. Importing it is the slow part, and is done once."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

import oarlock
from oarlock.api import compile_source
from oarlock.request import Examples, Trust
from oarlock.sources import import_model


class ImportedModel:
    def __init__(self, name: str | Path) -> None:
        self._source = import_model(name, Examples(), Trust())

    def load(self, precision: str, threads: int | None = None) -> tuple[oarlock.Model, int]:
        """What `oarlock compile --precision` makes, and the bytes that its weights take."""
        source = dataclasses.replace(self._source, program=self._source.program.copy())
        artifact = compile_source(source, "cpu", precision)
        with tempfile.TemporaryDirectory() as folder:
            artifact.save(path := Path(folder, "model.oar"))
            return oarlock.load(path, threads=threads), artifact.summary()["weight_bytes"]
