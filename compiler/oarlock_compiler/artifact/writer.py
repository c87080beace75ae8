"""Writes an artifact: a safetensors file whose first tensor is a directory of the others."""

from __future__ import annotations

import errno
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from oarlock_compiler.artifact import FORMAT_VERSION
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.artifact.plan import AbsentWeight, Contents, Weight
from oarlock_compiler.artifact.plan_encoding import encode_plan
from oarlock_compiler.artifact.words import WORD_BYTES, WordWriter
from oarlock_dialects.limits import MOST_HEADER_BYTES

_MAGIC = b"OARLOCK\0"
_ALIGNMENT = 64
_CHUNK_BYTES = 8 << 20
_HUGE_PAGE_BYTES = 2 << 20
_RESERVED_PREFIX = "__oarlock__/"

# The runtime has such a table too, since neither package may import the other.
_STORED_AS = {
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
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    # The 4-bit float of safetensors is packed, whereas these codes take a byte each.
    "float4_e2m1fn": "U8",
}


@dataclass
class _Region:
    kind: str
    name: str
    data: NDArray[Any]
    # A shard's weight, and its position on that weight's axes.
    place: tuple[int, ...] = ()
    # From the start of the directory.
    offset: int = 0
    checksum: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.data.nbytes

    @property
    def tensor_name(self) -> str:
        if self.kind == "weight":
            return self.name
        if self.kind == "shard":
            return f"{self.name}#{self.place[1]}"
        return _RESERVED_PREFIX + (f"{self.kind}/{self.name}" if self.name else self.kind)


class _Declaration(NamedTuple):
    """An entry of the directory that has no bytes in the file."""

    kind: str
    name: str
    numbers: Sequence[int]


class _PageWriter:
    """Writes whole huge pages, so that Linux caches the file in them and a model maps them."""

    def __init__(self, file: BinaryIO) -> None:
        self.position = 0
        self._file = file
        self._page = memoryview(bytearray(_HUGE_PAGE_BYTES))

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            start = self.position % _HUGE_PAGE_BYTES
            count = min(len(rest), _HUGE_PAGE_BYTES - start)
            self._page[start : start + count] = rest[:count]
            self.position += count
            rest = rest[count:]
            if start + count == _HUGE_PAGE_BYTES:
                self._file.write(self._page)

    def finish(self) -> None:
        self._file.write(self._page[: self.position % _HUGE_PAGE_BYTES])


def write_artifact(contents: Contents, path: str | os.PathLike[str]) -> None:
    """Writes the whole file, or raises `OSError` and leaves `path` as it was."""
    entries = _directory_entries(contents)
    regions = [entry for entry in entries if isinstance(entry, _Region)]
    directory_bytes = len(_directory(entries, b"", end=0))
    end = directory_bytes
    for region in regions:
        region.offset = end + -end % _ALIGNMENT
        end = region.end
    header = _safetensors_header(contents, directory_bytes, regions)

    with replace_atomically(path) as file:
        pages = _PageWriter(file)
        pages.write(header)
        # The directory holds the checksums, so it is filled in last.
        for region in regions:
            pages.write(bytes(len(header) + region.offset - pages.position))
            region.checksum = _stream(region.data, pages)
        pages.finish()
        file.seek(len(header))
        file.write(_directory(entries, header, end))


def _directory_entries(contents: Contents) -> list[_Region | _Declaration]:
    def of_bytes(kind: str, name: str, data: bytes) -> _Region:
        return _Region(kind, name, np.frombuffer(data, np.uint8))

    def of_weight(weight: Weight | AbsentWeight) -> _Region | _Declaration:
        if isinstance(weight, AbsentWeight):
            return _Declaration("absent weight", weight.name, [weight.byte_count])
        if weight.axes:
            numbers = [weight.data[0].nbytes, len(weight.axes), *weight.axes]
            return _Declaration("sharded weight", weight.name, numbers)
        return _Region("weight", weight.name, np.asarray(weight.data))

    shards = _shards(contents)
    return [
        of_bytes("plan", "", encode_plan(contents.plan)),
        of_bytes("code", "", contents.code),
        *(_Declaration("mesh axis", name, [size]) for name, size in contents.plan.mesh),
        *(of_bytes("section", name, data) for name, data in contents.sections.items()),
        *map(of_weight, contents.weights),
        *shards,
    ]


def _shards(contents: Contents) -> list[_Region]:
    """Those that the same ranks hold lie together, so that a rank maps few runs of pages."""
    runs: dict[tuple[tuple[int, ...], int], list[_Region]] = {}
    for index, weight in enumerate(contents.weights):
        if isinstance(weight, AbsentWeight) or not weight.axes:
            continue
        count = math.prod(contents.plan.mesh[axis][1] for axis in weight.axes)
        if weight.data.shape[:1] != (count,):
            raise ValueError(f"the first axis of {weight.name!r} must count its {count} shards")
        for position in range(count):
            shard = _Region("shard", weight.name, weight.data[position, ...], (index, position))
            runs.setdefault((weight.axes, position), []).append(shard)
    return [shard for run in runs.values() for shard in run]


def _directory(entries: Sequence[_Region | _Declaration], header: bytes, end: int) -> bytes:
    body = WordWriter()

    def entry(item: _Region | _Declaration) -> None:
        body.string(item.kind)
        body.string(item.name)
        if isinstance(item, _Declaration):
            for number in item.numbers:
                body.integer(number)
            return
        for number in (*item.place, item.offset, item.data.nbytes):
            body.integer(number)
        body.bits(_word(item.checksum))

    body.integer(len(header) + end)
    body.bits(_word(xxhash.xxh64_intdigest(header)))
    body.each(entries, entry)
    checksum = xxhash.xxh64_intdigest(body.data)
    return _MAGIC + _word(FORMAT_VERSION) + _word(len(body.data)) + _word(checksum) + body.data


def _safetensors_header(
    contents: Contents, directory_bytes: int, regions: Sequence[_Region]
) -> bytes:
    sources = {
        weight.name: {name: [int(size) for size in shape] for name, shape in weight.sources.items()}
        for weight in contents.weights
        if isinstance(weight, Weight)
    }
    entries: dict[str, object] = {
        "__metadata__": {
            "format": "oarlock",
            "format_version": str(FORMAT_VERSION),
            "sources": json.dumps(sources, separators=(",", ":")),
        }
    }

    def add(name: str, dtype: np.dtype[Any], shape: Sequence[int], begin: int, end: int) -> None:
        if name in entries:
            raise ValueError(f"two tensors are named {name!r}")
        if dtype.name not in _STORED_AS or not dtype.isnative:
            raise ValueError(f"the weight {name!r} has the dtype {dtype}, which cannot be stored")
        entries[name] = {
            "dtype": _STORED_AS[dtype.name],
            "shape": shape,
            "data_offsets": [begin, end],
        }

    byte = np.dtype(np.uint8)
    add(f"{_RESERVED_PREFIX}directory", byte, [directory_bytes], 0, directory_bytes)
    end = directory_bytes
    for index, region in enumerate(regions):
        # safetensors allows no gap between tensors.
        if gap := region.offset - end:
            add(f"{_RESERVED_PREFIX}padding/{index}", byte, [gap], end, region.offset)
        add(region.tensor_name, region.data.dtype, region.data.shape, region.offset, region.end)
        end = region.end

    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(WORD_BYTES + len(text)) % _ALIGNMENT)
    if len(text) > MOST_HEADER_BYTES:
        cause = f"its header would have {len(text):,} bytes, and the limit is {MOST_HEADER_BYTES:,}"
        raise OSError(errno.EFBIG, cause)
    return _word(len(text)) + text


def _stream(data: NDArray[Any], pages: _PageWriter) -> int:
    """Writes the elements in row-major order, and returns their checksum."""
    checksum = xxhash.xxh64()
    for chunk in _dense_chunks(data):
        raw = chunk.reshape(-1).view(np.uint8).data
        checksum.update(raw)
        pages.write(raw)
    return checksum.intdigest()


def _dense_chunks(data: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views of a dense array; of any other, copies small enough not to count."""
    if data.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(data)
    elif len(data) == 1:
        yield from _dense_chunks(data[0])
    else:
        rows = max(1, _CHUNK_BYTES // (data.nbytes // len(data)))
        for start in range(0, len(data), rows):
            yield from _dense_chunks(data[start : start + rows])


def _word(value: int) -> bytes:
    return value.to_bytes(WORD_BYTES, "little")
