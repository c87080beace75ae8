"""Maps safetensors files. The library copies whole files, and lacks narrow floats."""

from __future__ import annotations

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.limits import MOST_HEADER_BYTES
from oarlock_runtime._safetensors import CODES, LENGTH_BYTES, dtype_named

INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_DTYPES = {code: dtype_named(name) for name, code in CODES.items() if name != "float4_e2m1fn"}


def checkpoint_files(path: Path) -> list[Path]:
    """Those that the runtime reads, of a checkpoint that it has accepted."""
    if not path.is_dir():
        return [path]
    if (path / _SINGLE_FILE).exists():
        return [path / _SINGLE_FILE]
    if (path / INDEX).exists():
        shards = json.loads((path / INDEX).read_bytes())["weight_map"].values()
        return [path / shard for shard in sorted(set(shards))]
    return sorted(path.glob("[!.]*.safetensors"))


def read_checkpoint(path: Path) -> dict[str, Array]:
    files = map(read_safetensors, checkpoint_files(path))
    return {name: data for tensors in files for name, data in tensors.items()}


def read_safetensors(path: Path) -> dict[str, Array]:
    """Read-only views of the file's tensors."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = LENGTH_BYTES + int.from_bytes(mapped[:LENGTH_BYTES], "little")
        if start > len(mapped):
            raise ValueError("the header is cut short")
        if start - LENGTH_BYTES > MOST_HEADER_BYTES:
            raise ValueError(f"its header is larger than the limit of {MOST_HEADER_BYTES:,} bytes")
        entries = json.loads(mapped[LENGTH_BYTES:start])
        data = np.frombuffer(mapped, np.uint8)[start:]
        return {
            name: _tensor(name, entry, data)
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise CompileError(f"{path} is not a valid safetensors file: {error}") from None


def _tensor(name: str, entry: dict[str, Any], data: Array) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise CompileError(f"the weight {name!r} has the unsupported dtype {entry['dtype']}")
    begin, end = entry["data_offsets"]
    if not 0 <= begin <= end <= len(data):
        raise ValueError(f"the tensor {name!r} lies beyond the end of the file")
    return data[begin:end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
