"""Compiles a model in several precisions. Importing it is the slow part, and is done once."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

import oarlock
from oarlock.api import compile_source
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.sharding.request import ShardingRequest


class ImportedModel:
    def __init__(
        self, model: object, examples: Examples | None = None, optimizer: object = None
    ) -> None:
        training = Training.checked(optimizer)
        self._source = import_model(model, examples or Examples(), Trust(), training=training)

    def compile(
        self,
        precision: str | oarlock.Recipe,
        mesh: dict[str, int] | None = None,
        sharding: str | None = None,
    ) -> oarlock.Artifact:
        """What `oarlock compile` makes with these options."""
        source = dataclasses.replace(self._source, program=self._source.program.copy())
        return compile_source(
            source, "cpu", precision, request=ShardingRequest.checked(mesh, sharding)
        )

    def load(
        self, precision: str | oarlock.Recipe, threads: int | None = None
    ) -> tuple[oarlock.Model, int]:
        """The model, and the bytes that its weights take."""
        artifact = self.compile(precision)
        return load(artifact, threads), artifact.summary()["weight_bytes"]


def load(artifact: oarlock.Artifact, threads: int | None) -> oarlock.Model:
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(path := Path(folder, "model.oar"))
        return oarlock.load(path, threads=threads)
