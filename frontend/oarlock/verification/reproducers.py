"""A reproducer is a folder with a `.mlir` file, which names the other files."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from oarlock.files.npz import Arrays, read_npz, write_npz
from oarlock.verification.calls import users_inputs
from oarlock.verification.findings import Excerpt
from oarlock_compiler.features.parameters import CHECKPOINT, set_or_clear
from oarlock_dialects import tensors
from oarlock_dialects.program import Program, output_names, returned
from oarlock_runtime import Error

FILE = "reproducer.mlir"
_INPUTS, _EXPECTED = "oar.inputs", "oar.expected"


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise Error(f"cannot write a reproducer to {folder}: it exists; name a new folder")
    if not folder.absolute().parent.is_dir():
        raise Error(f"cannot write a reproducer to {folder}: there is no folder {folder.parent}")


def unused_folder() -> Path:
    names = (
        f"reproducer-{number}" if number > 1 else "reproducer" for number in itertools.count(1)
    )
    return next(Path(name) for name in names if not os.path.lexists(name))


def write_reproducer(excerpt: Excerpt, folder: Path) -> None:
    """The folder appears whole or not at all."""
    program = excerpt.program
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".oarlock-") as scratch:
        (partial := Path(scratch, "reproducer")).mkdir()
        inputs = {name: excerpt.inputs[name] for name in users_inputs(program)}
        for attribute, arrays in ((_INPUTS, inputs), (_EXPECTED, dict(excerpt.expected))):
            name = f"{attribute.removeprefix('oar.')}.npz"
            set_or_clear(program, attribute, arrays and name)
            if arrays:
                write_npz(partial / name, arrays)
        set_or_clear(program, CHECKPOINT, None)
        set_or_clear(program, "oar.weights", program.weights and "weights.safetensors")
        if program.weights:
            weights = {name: np.asarray(data, order="C") for name, data in program.weights.items()}
            try:
                safetensors.numpy.save_file(weights, partial / "weights.safetensors")
            except safetensors.SafetensorError as error:
                raise Error(f"cannot write {folder}: {error}") from None
        (partial / FILE).write_text(program.text(), encoding="utf-8")
        partial.replace(folder)


def stored_call(program: Program, path: Path) -> tuple[Arrays, Arrays]:
    """The inputs and the expected outputs that the module in this file names."""
    main = program.main()
    outputs = dict(zip(output_names(main), returned(main), strict=True))
    inputs, expected = (
        read_npz(path.parent / str(name), {n: tensors.dtype(v).name for n, v in values.items()})
        if (name := program.get(attribute))
        else {}
        for attribute, values in ((_INPUTS, users_inputs(program)), (_EXPECTED, outputs))
    )
    return inputs, expected
