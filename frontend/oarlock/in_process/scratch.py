"""Loads what the compiler has made only in order to measure it."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.features.parameters import Naming
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Model, load


def fix_weights(program: Program) -> None:
    """Spares the compiler the kernels that bind a checkpoint."""
    dataclasses.replace(Naming.of(program), obstacle="it is only measured").record(program)


def load_contents(
    contents: Contents, threads: int | None = None, device: str | None = None
) -> Model:
    """The runtime maps the file, which so outlives its folder."""
    try:
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            write_artifact(contents, path := Path(folder, "scratch.oar"))
            return load(path, device, threads)
    except OSError as error:
        raise CompileError(f"cannot write a temporary artifact: {error.strerror}") from None
