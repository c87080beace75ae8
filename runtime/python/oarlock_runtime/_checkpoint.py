"""One checkpoint: safetensors shards of boxes of tensors, and an index with their checksums."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._drafts import write_file
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import CODES, Entry, bytes_of, dtype_named, write_safetensors

if TYPE_CHECKING:
    from numpy.typing import NDArray

INDEX = "index.json"
_FORMAT = "oarlock-checkpoint"
_VERSION = 1
# A reader of a box reads at most twice this much more than its span.
_BLOCK_BYTES = 1 << 20
_BLANK_CHECKSUM = "0" * 16
_NO_FAULT_OF_THE_FILE = (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DamageError(Error):
    """The checkpoint is not as it was written. An earlier one may be."""


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    def overlap(self, other: Box) -> Box | None:
        begins = tuple(map(max, self.offset, other.offset))
        shape = tuple(min(a, b) - at for a, b, at in zip(self.end, other.end, begins, strict=True))
        return Box(begins, shape) if all(size > 0 for size in shape) else None

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(at + size for at, size in zip(self.offset, self.shape, strict=True))

    def within(self, outer: Box) -> tuple[Any, ...]:
        """Its place in an array that holds `outer`. The ellipsis makes even a scalar's a view."""
        sides = zip(self.offset, self.end, outer.offset, strict=True)
        return (*(slice(begin - origin, end - origin) for begin, end, origin in sides), ...)


class _Piece(NamedTuple):
    shard: str
    start: int
    box: Box
    checksums: Sequence[str]


def _checksum(data: bytes | NDArray[np.uint8]) -> str:
    return f"{_native.checksum(np.frombuffer(data, np.uint8)):016x}"


def write_shard(
    folder: Path,
    number: int,
    boxes: Sequence[tuple[Entry, Box]],
    read: Callable[[str, Box], NDArray[Any]],
) -> dict[str, Any]:
    """Returns the shard's part of the index."""
    keys = [_key(tensor, box) for tensor, box in boxes]
    checksums: dict[str, list[str]] = {}

    def contents() -> Iterator[tuple[str, NDArray[Any]]]:
        for key, (tensor, box) in zip(keys, boxes, strict=True):
            data = bytes_of(read(tensor.name, box))
            blocks = range(0, len(data), _BLOCK_BYTES)
            checksums[key] = [_checksum(data[at : at + _BLOCK_BYTES]) for at in blocks]
            yield key, data

    file = f"shard-{number:05}.safetensors"
    entries = [Entry(key, t.dtype, box.shape) for key, (t, box) in zip(keys, boxes, strict=True)]
    header, starts, size = write_safetensors(folder / file, entries, contents())
    return {
        "file": file,
        "bytes": size,
        "header_bytes": len(header),
        "header_checksum": _checksum(header),
        "pieces": [
            {
                "name": tensor.name,
                **box._asdict(),
                "start": starts[key],
                "checksums": checksums[key],
            }
            for key, (tensor, box) in zip(keys, boxes, strict=True)
        ],
    }


def _key(tensor: Entry, box: Box) -> str:
    """Other readers of safetensors must not take a part for the whole."""
    if box == Box.whole(tensor.shape):
        return tensor.name
    return f"{tensor.name}@{','.join(map(str, box.offset))}"


def write_index(
    folder: Path, tensors: Sequence[Entry], shards: Sequence[Mapping[str, Any]], position: int
) -> None:
    index = {
        "format": _FORMAT,
        "version": _VERSION,
        "checksum": _BLANK_CHECKSUM,
        "position": position,
        "block_bytes": _BLOCK_BYTES,
        "tensors": {t.name: {"dtype": t.dtype.name, "shape": t.shape} for t in tensors},
        "shards": shards,
    }
    text = json.dumps(index).encode() + b"\n"
    write_file(folder / INDEX, text.replace(_BLANK_CHECKSUM.encode(), _checksum(text).encode(), 1))


class Checkpoint:
    """Reads boxes of tensors, however they were cut for writing. It checks all that it reads.

    A shard is opened when it is first needed, so a reader touches only those that hold its boxes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptors: dict[str, int] = {}
        with self._reading(INDEX):
            text = (folder / INDEX).read_bytes()
        try:
            self._read_index(text)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise self._damage(f"{INDEX} is not valid: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    @property
    def is_cut(self) -> bool:
        return any(len(pieces) > 1 for pieces in self._pieces.values())

    def read(self, name: str, box: Box | None = None) -> NDArray[Any]:
        """A new array of a box of the tensor, or of all of it."""
        box = box or Box.whole(self.tensors[name].shape)
        result = np.empty(box.shape, self.tensors[name].dtype)
        self.read_into(name, box, result)
        return result

    def read_into(self, name: str, box: Box, into: NDArray[Any]) -> None:
        for piece, part in self._overlaps(name, box):
            place = into[part.within(box)]
            if part == piece.box and place.flags.c_contiguous:
                self._read_blocks(name, piece, 0, bytes_of(place))
                continue
            blocks, first, strides = self._locate(name, piece, part)
            span = np.empty(blocks.stop - blocks.start, np.uint8)
            self._read_blocks(name, piece, blocks.start, span)
            place[...] = np.ndarray(part.shape, into.dtype, span, first - blocks.start, strides)

    def check(self, name: str, box: Box) -> None:
        """Checks all that reading the box would, in the memory of one block."""
        for piece, part in self._overlaps(name, box):
            blocks, _, _ = self._locate(name, piece, part)
            block = np.empty(min(blocks.step, blocks.stop - blocks.start), np.uint8)
            for at in blocks:
                self._read_blocks(name, piece, at, block[: blocks.stop - at])

    def verify(self) -> None:
        """Checks every byte."""
        self.check_shards()
        for name, _, shape in self.tensors.values():
            self.check(name, Box.whole(shape))

    def check_shards(self) -> None:
        """Checks only their sizes and headers."""
        for file in self._shards:
            self._open(file)

    def _read_index(self, text: bytes) -> None:
        index = json.loads(text)
        stated = index["checksum"]
        if _checksum(text.replace(stated.encode(), _BLANK_CHECKSUM.encode(), 1)) != stated:
            raise self._damage(f"{INDEX} does not match its checksum")
        if index["format"] != _FORMAT or index["version"] > _VERSION:
            raise Error(
                f"{self.folder} is an {index['format']} of version {index['version']}, but this "
                f"runtime reads only up to version {_VERSION}; upgrade Oarlock"
            )
        self.position = _count(index["position"])
        self._block_bytes = _count(index["block_bytes"], least=1)
        self.tensors = {name: _tensor(name, **item) for name, item in index["tensors"].items()}
        self._shards: dict[str, Any] = {}
        self._pieces: dict[str, list[_Piece]] = {name: [] for name in self.tensors}
        for shard in index["shards"]:
            file = shard["file"]
            if Path(file).name != file or "\0" in file:
                raise ValueError(f"the shard {file!r} is not in the folder")
            sizes = _count(shard["bytes"]), _count(shard["header_bytes"])
            self._shards[file] = (*sizes, shard["header_checksum"])
            for item in shard["pieces"]:
                box = Box(tuple(map(_count, item["offset"])), tuple(map(_count, item["shape"])))
                piece = _Piece(file, _count(item["start"]), box, list(item["checksums"]))
                self._pieces[item["name"]].append(piece)
        for name, pieces in self._pieces.items():
            self._check_pieces(self.tensors[name], pieces)

    def _check_pieces(self, tensor: Entry, pieces: Sequence[_Piece]) -> None:
        if not _tile([piece.box for piece in pieces], tensor.shape):
            raise ValueError(f"the pieces of {tensor.name} do not make up the tensor")
        for piece in pieces:
            size = math.prod(piece.box.shape) * tensor.dtype.itemsize
            fits = piece.start + size <= self._shards[piece.shard][0]
            if not fits or len(piece.checksums) != -(-size // self._block_bytes):
                raise ValueError(f"a piece of {tensor.name} does not fit its shard or checksums")

    def _overlaps(self, name: str, box: Box) -> list[tuple[_Piece, Box]]:
        shape = self.tensors[name].shape
        if math.prod(box.shape) and box.overlap(Box.whole(shape)) != box:
            raise Error(f"{name} has the shape {list(shape)}, so it has no {box}")
        return [(piece, part) for piece in self._pieces[name] if (part := box.overlap(piece.box))]

    def _locate(self, name: str, piece: _Piece, part: Box) -> tuple[range, int, list[int]]:
        """In the piece's bytes: the part's blocks, its first element and its strides."""
        size, shape = self.tensors[name].dtype.itemsize, piece.box.shape
        strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        sides = list(zip(part.within(piece.box)[:-1], strides, strict=True))
        first = sum(side.start * stride for side, stride in sides)
        end = size + sum((side.stop - 1) * stride for side, stride in sides)
        end = min(end + -end % self._block_bytes, size * math.prod(shape))
        return range(first - first % self._block_bytes, end, self._block_bytes), first, strides

    def _read_blocks(self, name: str, piece: _Piece, begin: int, into: NDArray[np.uint8]) -> None:
        for at in range(0, len(into), self._block_bytes):
            block, descriptor = into[at : at + self._block_bytes], self._open(piece.shard)
            with self._reading(piece.shard):
                count = os.preadv(descriptor, [block.data], piece.start + begin + at)
            stated = piece.checksums[(begin + at) // self._block_bytes]
            if count != len(block) or _checksum(block) != stated:
                raise self._damage(f"{name} in {piece.shard} does not match its checksum")

    def _open(self, file: str) -> int:
        if file in self._descriptors:
            return self._descriptors[file]
        size, header_size, header_checksum = self._shards[file]
        with self._reading(file), contextlib.ExitStack() as on_failure:
            descriptor = os.open(self.folder / file, os.O_RDONLY | os.O_NONBLOCK)
            on_failure.callback(os.close, descriptor)
            if (actual := os.fstat(descriptor).st_size) != size:
                raise self._damage(f"{file} has {actual} bytes, not {size}")
            if _checksum(os.pread(descriptor, min(header_size, size), 0)) != header_checksum:
                raise self._damage(f"the header of {file} does not match its checksum")
            on_failure.pop_all()
        self._descriptors[file] = descriptor
        return descriptor

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _NO_FAULT_OF_THE_FILE:
                raise Error(f"cannot read {self.folder / file}: {error.strerror}") from None
            raise self._damage(f"cannot read {file}: {error.strerror}") from None

    def _damage(self, cause: str) -> DamageError:
        return DamageError(f"the checkpoint {self.folder} is damaged: {cause}")


def _tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether they hold each element once. Then their signed corners add up to the whole's."""
    if any(len(box.offset) != len(shape) for box in boxes):
        return False
    whole = Box.whole(shape)
    cut = [
        axis
        for axis, size in enumerate(shape)
        if any((box.offset[axis], box.end[axis]) != (0, size) for box in boxes)
    ]
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for sign, box in [(-1, whole), *((1, box) for box in boxes)]:
        for ends in itertools.product((False, True), repeat=len(cut)):
            sides = zip(cut, ends, strict=True)
            corner = tuple((box.end if is_end else box.offset)[axis] for axis, is_end in sides)
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values()) or not math.prod(shape)


def _count(value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r:.40} is not an integer of {least} or more")
    return value


def _tensor(name: str, dtype: str, shape: Sequence[int], **_: object) -> Entry:
    if dtype not in CODES:
        raise ValueError(f"{name} has the unknown dtype {dtype!r}")
    return Entry(name, dtype_named(dtype), tuple(map(_count, shape)))
