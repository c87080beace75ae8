"""Reads calibration data, and divides it into calls of a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oarlock.files.assets import TOKENIZER, Assets
from oarlock.files.npz import Arrays, read_npz
from oarlock.hub.preprocessing import Tokenizer
from oarlock_compiler.features.generation import can_generate, is_for_step_only
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.decoding import decode_text
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program, input_attributes
from oarlock_dialects.sizes import Shape, Size, format_shape

# A text, or arrays by input name.
Data = str | Arrays

TOKENS = "input_ids"
MASK = "attention_mask"
# Each trial runs all of the data, and a language model's f32 logits stay in memory.
_MOST_TOKENS = 2048
_MOST_CHARACTERS = 64 * _MOST_TOKENS
_WINDOW = 512
# The rows of tokens or images that go in one call, if the model takes any number.
_BATCH = 4
_BATCHED_INPUTS = (TOKENS, "pixel_values", "input_features", "input_values")
_SHORTEST_SAMPLE = 32


def read_data(given: object) -> Data:
    """Before the model is loaded, which may take minutes."""
    if isinstance(given, Mapping):
        return _checked({name: _as_array(name, value) for name, value in given.items()})
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise CompileError(
            "calibrate must be a text file, a .npz file or a dict of arrays by input name, "
            f"not {given!r:.80}"
        )
    path = Path(os.fsdecode(given))
    return _checked(read_npz(path, {})) if path.suffix.lower() == ".npz" else _read_text(path)


def _as_array(name: object, value: object) -> Array:
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise CompileError(f"the calibration data's {name!r} is no array: {error}") from None


def _checked(arrays: Arrays) -> Arrays:
    if not arrays:
        raise CompileError("the calibration data is empty: it holds no arrays")
    for name, array in arrays.items():
        if not array.size:
            shape = format_shape(array.shape)
            raise CompileError(f"the calibration data is empty: {name!r} is {shape}")
    return arrays


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # Enough for as many characters in any encoding.
            data = file.read(most := 4 * (_MOST_CHARACTERS + 1))
        text = decode_text(data, path, len(data) < most).replace("\r", "\n")[:_MOST_CHARACTERS]
    except OSError as error:
        raise CompileError(f"cannot read {path!s:.200}: {error.strerror}") from None
    except CompileError as error:
        raise CompileError(f"{error}, or name it .npz if it holds arrays") from None
    if not text.strip():
        raise CompileError(f"the calibration data is empty: {path} holds no text")
    return text


@dataclass(frozen=True)
class _Input:
    shape: Shape
    dtype: DType
    optional: bool


class Inputs:
    """What the plain call of a program takes."""

    def __init__(self, program: Program) -> None:
        if program.complex_names("inputs") or program.complex_names("outputs"):
            raise CompileError("calibrate takes no model whose inputs or outputs are complex")
        main = program.main()
        self._dimensions = program.ranges().dimensions
        self._inputs = {
            entry["oar.name"]: _Input(*tensors.describe_type(value.type), "oar.default" in entry)
            for entry, value in zip(
                input_attributes(main), operations.body(main).arguments, strict=True
            )
            if not (can_generate(program) and is_for_step_only(entry["oar.name"]))
        }

    def calls(self, data: Data, assets: Assets) -> list[Arrays]:
        parts = self._tokenized(data, assets) if isinstance(data, str) else [data]
        calls = [call for part in parts for call in self._divided(self._converted(part))]
        for call in calls:
            self.dimensions_of(call)
        return calls

    def dimensions_of(self, call: Arrays) -> dict[str, int]:
        """The value of each dimension in a call, whose shapes are checked on the way."""
        values: dict[str, int] = {}
        for name, array in call.items():
            for size, extent in zip(self._inputs[name].shape, array.shape, strict=True):
                if linear := sizes.as_linear(size):
                    dimension, scale, offset = linear
                    values.setdefault(dimension, (extent - offset) // scale)
        for name, array in call.items():
            shape = self._inputs[name].shape
            for dimension in sorted(sizes.names_in(shape) & values.keys()):
                bounds = self._dimensions[dimension]
                if not bounds.minimum <= values[dimension] <= bounds.maximum:
                    span = f"{dimension} from {bounds.minimum} to {bounds.maximum}"
                    raise self._misshapen(name, array, f", with {span}")
            expected = tuple(sizes.substitute(size, values) for size in shape)
            if any(
                isinstance(a, int) and a != b for a, b in zip(expected, array.shape, strict=True)
            ):
                here = f", which here is {format_shape(expected)}" if expected != shape else ""
                raise self._misshapen(name, array, here)
        return values

    def shortened(self, call: Arrays, share: float) -> Arrays:
        """About that share of a call, as far as its batch and its tokens can shrink."""
        values = self.dimensions_of(call)
        axes = [(self._leading_size(call), 1)]
        if TOKENS in call:
            axes.append((self._inputs[TOKENS].shape[-1], _SHORTEST_SAMPLE))
        for size, fewest in axes:
            if (name := str(size)) in values:
                wanted = max(int(share * values[name]), fewest, self._dimensions[name].minimum)
                kept = min(wanted, values[name])
                share, values[name] = share * values[name] / kept, kept
        return {
            name: array[tuple(slice(sizes.evaluate(n, values)) for n in self._inputs[name].shape)]
            for name, array in call.items()
        }

    def _misshapen(self, name: str, array: Array, detail: str = "") -> CompileError:
        return CompileError(
            f"the calibration data's {name!r} is {format_shape(array.shape)}, "
            f"but the model takes {format_shape(self._inputs[name].shape)}{detail}"
        )

    def _tokenized(self, text: str, assets: Assets) -> list[Arrays]:
        remedy = f"give a .npz file of its inputs: {', '.join(self._inputs)}"
        required = [name for name, taken in self._inputs.items() if not taken.optional]
        if TOKENIZER not in assets.files:
            raise CompileError(f"the model has no tokenizer to calibrate on text with; {remedy}")
        if TOKENS not in required or not set(required) <= {TOKENS, MASK}:
            raise CompileError(f"a text does not give all that the model needs; {remedy}")
        if len(self._inputs[TOKENS].shape) != 2 or self._is_static(TOKENS):
            raise CompileError(f"a text needs a model of any batch and length; {remedy}")
        longest = self._dimensions[str(self._inputs[TOKENS].shape[1])].maximum
        length = min(longest, _WINDOW)
        windows = Tokenizer(assets, "the calibration text").encode_windows(text, length)
        return [
            {TOKENS: np.array([ids])}
            | ({MASK: np.ones((1, len(ids)), int)} if MASK in required else {})
            for ids in windows[: _MOST_TOKENS // length]
        ]

    def _is_static(self, name: str) -> bool:
        return any(str(size) not in self._dimensions for size in self._inputs[name].shape)

    def _converted(self, arrays: Arrays) -> Arrays:
        known = f"its inputs are: {', '.join(self._inputs) or 'none'}"
        for name in arrays:
            if name not in self._inputs:
                raise CompileError(
                    f"the calibration data holds {name!r}, which the model does not take; {known}"
                )
        for name, taken in self._inputs.items():
            if name not in arrays and not taken.optional:
                raise CompileError(f"the calibration data lacks the input {name!r}")
        return {name: self._as_input(name, array) for name, array in arrays.items()}

    def _as_input(self, name: str, array: Array) -> Array:
        taken = self._inputs[name]
        if array.ndim != len(taken.shape):
            raise self._misshapen(name, array)
        if dtypes.is_narrow_float(taken.dtype) and array.dtype == f"V{taken.dtype.itemsize}":
            array = array.view(taken.dtype)
        is_float = dtypes.is_float(array.dtype)
        if not (is_float if dtypes.is_float(taken.dtype) else array.dtype.kind in "biu"):
            raise CompileError(
                f"the calibration data's {name!r} is {array.dtype}, "
                f"but the model takes {taken.dtype}"
            )
        if is_float and np.isnan(array).any():
            raise CompileError(f"the calibration data's {name!r} holds NaN")
        return array.astype(taken.dtype, copy=False)

    def _leading_size(self, arrays: Arrays) -> Size | None:
        """The size of the first axis, if all of the arrays share it and no other axis has it."""
        shapes = [self._inputs[name].shape for name in arrays]
        if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            return None
        others = sizes.names_in(size for shape in shapes for size in shape[1:])
        return shapes[0][0] if others.isdisjoint(sizes.names_in(shapes[0][:1])) else None

    def _divided(self, arrays: Arrays) -> list[Arrays]:
        """Along the first axis, if that is longer than a call's."""
        size = self._leading_size(arrays)
        if size is None or len(lengths := {len(array) for array in arrays.values()}) > 1:
            return [arrays]
        (rows,) = lengths
        count = 1
        if isinstance(size, int):
            count = rows // size if size and rows % size == 0 else 1
        elif bounds := self._dimensions.get(str(size)):
            is_batch = not arrays.keys().isdisjoint(_BATCHED_INPUTS)
            most = min(bounds.maximum, max(_BATCH, 2 * bounds.minimum) if is_batch else rows)
            count = -(-rows // most)
        pieces = (np.array_split(array, count) for array in arrays.values())
        return [dict(zip(arrays, call, strict=True)) for call in zip(*pieces, strict=True)]
