"""Applies `compile`'s `weights` to an imported program."""

from __future__ import annotations

import os
from typing import Literal

import numpy as np

from oarlock_compiler.artifact.binding import encode_parameters
from oarlock_compiler.features.parameters import (
    CHECKPOINT,
    WEIGHTLESS,
    Naming,
    find_parameters,
    parameter_ops,
    set_or_clear,
)
from oarlock_dialects import tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Error, _native
from oarlock_runtime._checkpoint_series import weights_in

# The model's own, none, or those of the checkpoint at this absolute path.
Weights = str | Literal[False] | None


def checked_weights(weights: object) -> Weights:
    """Reads a checkpoint's headers, so that a bad one is refused before the model is loaded."""
    if weights is None or weights is False:
        return weights
    if not isinstance(weights, str | os.PathLike) or not os.fspath(weights):
        raise CompileError(
            f"weights must be a safetensors file or folder, False or None, not {weights!r:.80}"
        )
    try:
        path = os.fsdecode(weights_in(os.fsencode(os.path.abspath(weights))))
    except Error as error:
        raise CompileError(str(error)) from None
    _read(encode_parameters([], []), path)
    return path


def choose_weights(program: Program, weights: str | Literal[False]) -> None:
    naming = Naming.of(program)
    if naming.obstacle:
        raise CompileError(f"the model's weights cannot be kept apart from it: {naming.obstacle}")
    if weights is False:
        absent = parameter_ops(program).keys() - set(naming.optional)
        program.weights = {n: data for n, data in program.weights.items() if n not in absent}
    else:
        bind(program, weights)
    set_or_clear(program, WEIGHTLESS, weights is False)
    set_or_clear(program, CHECKPOINT, weights)


def require_data(program: Program) -> None:
    if missing := sorted(parameter_ops(program).keys() - program.weights.keys()):
        raise CompileError(
            f"the weight {missing[0]!r} is on the meta device, and has no data.\n"
            "Pass weights=False to compile without weights, or weights=PATH to use a checkpoint's."
        )


def bind(program: Program, path: str) -> None:
    """The runtime does the reading, so that compiling and loading accept the same checkpoints."""
    parameters, surplus = find_parameters(program)
    if not parameters:
        raise CompileError("the model has no weights that a checkpoint can replace")
    stored = parameter_ops(program)
    contents = _read(encode_parameters(parameters, surplus), path)
    program.weights = dict(program.weights) | {
        p.name: np.frombuffer(data, tensors.dtype(stored[p.name].result)).reshape(p.shape)
        for p, data in zip(parameters, contents, strict=True)
        if data is not None
    }


def _read(table: bytes, path: str) -> list[bytearray | None]:
    if "\0" in path:
        raise CompileError(f"weights holds a NUL character: {path!r:.80}")
    try:
        return _native.read_parameters(table, os.fsencode(path))
    except Error as error:
        raise CompileError(str(error)) from None
