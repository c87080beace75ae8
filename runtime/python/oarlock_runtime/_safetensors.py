"""Writes safetensors files, a tensor at a time. The library needs them all in memory at once."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

LENGTH_BYTES = 8
CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    # The format's own 4-bit float is packed, and these take a byte each.
    "float4_e2m1fn": "U8",
}


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy the narrow floats, and is slow to import.
    return np.dtype(name)


def bytes_of(data: NDArray[Any]) -> NDArray[np.uint8]:
    """In row-major order; a view, if the array is dense."""
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


class Entry(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Lazy(NamedTuple):
    """A tensor that is read, or worked out, when it is wanted."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


class Layout(NamedTuple):
    # All that precedes the data.
    header: bytes
    # Of each tensor, from the start of the file.
    starts: dict[str, int]
    size: int


def lay_out(entries: Sequence[Entry]) -> Layout:
    listed: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so only this order keeps every element aligned.
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):
        listed[entry.name] = {
            "dtype": CODES[entry.dtype.name],
            "shape": entry.shape,
            "data_offsets": [end, end + entry.byte_count],
        }
        end += entry.byte_count
    text = json.dumps({"__metadata__": {"format": "pt"}} | listed, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    starts = {name: len(header) + item["data_offsets"][0] for name, item in listed.items()}
    return Layout(header, starts, len(header) + end)


def write_safetensors(
    path: Path, entries: Sequence[Entry], tensors: Iterable[tuple[str, NDArray[Any]]]
) -> Layout:
    """`tensors` gives the data of each entry, in any order and one at a time."""
    layout = lay_out(entries)
    with path.open("wb") as file:
        file.write(layout.header)
        for name, data in tensors:
            file.seek(layout.starts[name])
            file.write(bytes_of(data).data)
        file.flush()
        os.fsync(file.fileno())
    return layout
