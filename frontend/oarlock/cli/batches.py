"""The data of `oarlock train`: a batch for each step, from one tensor for each input."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oarlock.cli.formatting import format_shape
from oarlock.files.npz import Arrays
from oarlock.files.safetensors_file import read_safetensors
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error, TensorInfo


class Batches:
    """The file is mapped, so it may be larger than the memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            self._tensors = {} if path is None else read_safetensors(path)
        except CompileError as error:
            raise Error(str(error)) from None

    def check(self, inputs: Sequence[TensorInfo], steps: int, repeats: bool) -> None:
        """The first step checks what is left: the sizes that may change from call to call."""
        if problems := self._mismatches(inputs):
            if self._path is None:
                raise Error(f"give --data FILE, a safetensors file with {_listed(inputs)}")
            raise Error("\n  ".join([f"{self._path} does not fit the model:", *problems]))
        counts = {name: len(tensor) for name, tensor in self._tensors.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise Error(f"the tensors of {self._path} must have equally many steps, but {listed}")
        count = min(counts.values(), default=steps)
        if count == 0:
            raise Error(f"{self._path} holds no batches")
        if count < steps and not repeats:
            raise Error(
                f"{self._path} holds batches for {count} steps, not for {steps}\n"
                "Lower --steps, or pass --repeat to go over the data again."
            )

    def __getitem__(self, position: int) -> Arrays:
        """Copies, since a model may write to its inputs."""
        return {name: np.array(data[position % len(data)]) for name, data in self._tensors.items()}

    def _mismatches(self, inputs: Sequence[TensorInfo]) -> list[str]:
        names = [tensor.name for tensor in inputs]
        problems = [
            f"it has {name!r}, but the model's inputs are: {', '.join(names) or 'none'}"
            for name in self._tensors
            if name not in names
        ][:1]
        for wanted in inputs:
            data = self._tensors.get(wanted.name)
            if data is None:
                problems += [] if wanted.optional else [f"it lacks {_listed([wanted])}"]
            elif data.dtype.name != wanted.dtype or not _fits(data.shape, wanted.shape):
                problems.append(
                    f"{wanted.name} is {data.dtype.name} {format_shape(data.shape)}, "
                    f"not {_described(wanted)}"
                )
        return problems


def _fits(shape: Sequence[int], of_a_step: Sequence[int | str]) -> bool:
    return len(shape) == 1 + len(of_a_step) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(shape[1:], of_a_step, strict=True)
    )


def _described(tensor: TensorInfo) -> str:
    return f"{tensor.dtype} {format_shape(['steps', *tensor.shape])}"


def _listed(inputs: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{t.name} ({_described(t)})" for t in inputs if not t.optional)
