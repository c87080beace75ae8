"""Maps a safetensors file. The library's own NumPy reader copies, and lacks the narrow floats."""

from __future__ import annotations

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from oarlock_compiler.artifact.writer import SAFETENSORS_DTYPES
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError

_LENGTH_BYTES = 8
_DTYPES = {code: np.dtype(name) for name, code in SAFETENSORS_DTYPES.items()}


def read_safetensors(path: Path) -> dict[str, Array]:
    """Read-only views of the file's tensors."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES], "little")
        if start > len(mapped):
            raise ValueError("the header is cut short")
        entries = json.loads(mapped[_LENGTH_BYTES:start])
        data = np.frombuffer(mapped, np.uint8)[start:]
        return {
            name: _tensor(name, entry, data)
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CompileError(f"{path} is not a valid safetensors file: {error}") from None


def _tensor(name: str, entry: dict[str, Any], data: Array) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise CompileError(f"the weight {name!r} has the unsupported dtype {entry['dtype']}")
    begin, end = entry["data_offsets"]
    if not 0 <= begin <= end <= len(data):
        raise ValueError(f"the tensor {name!r} lies beyond the end of the file")
    return data[begin:end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
