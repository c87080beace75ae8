"""`oarlock checkpoint`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from oarlock.cli.checkpoint_arguments import Change
from oarlock.cli.destinations import check_unused
from oarlock.cli.formatting import format_bytes
from oarlock.files import checkpoint_edits
from oarlock.files.checkpoint_edits import Tensors
from oarlock.files.safetensors_file import checkpoint_files, read_safetensors
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error, _native, _training
from oarlock_runtime._checkpoint import Box, Checkpoint
from oarlock_runtime._checkpoint_series import add_checkpoint, holds_state, newest_whole
from oarlock_runtime._export import Exporter, write_weights
from oarlock_runtime._paths import encode_path
from oarlock_runtime._safetensors import Entry, Lazy
from oarlock_runtime._saving import require_fit
from oarlock_runtime._sections import assets_of, read_sections
from oarlock_runtime._state import is_models_own

if TYPE_CHECKING:
    from numpy.typing import NDArray

# What a model folder holds beside its weights, in any of their formats.
_COMPANIONS = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".py")


def execute(options: argparse.Namespace) -> None:
    check_unused(options.destination)
    if options.precision:
        # Only this needs the compiler, which is slow to import.
        from oarlock.cli.checkpoint_fp8 import convert_to_fp8

        convert_to_fp8(options.source, options.destination)
        return
    try:
        if os.path.isdir(options.source) and holds_state(Path(options.source)):
            with newest_whole(Path(options.source)) as checkpoint:
                _convert_state(checkpoint, options)
        elif options.step or options.shards:
            raise Error(f"{options.source} holds no training checkpoint")
        else:
            with _found(options.source) as path:
                _write_weights(_changed(_stored(path), options), _companions(path), options)
    except CompileError as error:
        raise Error(str(error)) from None


@contextlib.contextmanager
def _found(source: str) -> Iterator[Path]:
    if os.path.exists(source):
        yield Path(source)
        return
    from oarlock.cli.checkpoint_fp8 import opened

    with opened(source) as checkpoint:
        yield checkpoint.folder


def _stored(path: Path) -> Tensors:
    # The runtime's reader says best what is wrong with a checkpoint.
    from oarlock.importing.weights import checked_weights

    checked_weights(path)
    return {
        name: Lazy(data.dtype, data.shape, functools.partial(_read_stored, file, name))
        for file in checkpoint_files(path)
        for name, data in read_safetensors(file).items()
    }


def _read_stored(file: Path, name: str) -> NDArray[Any]:
    """From a mapping of its own, whose pages leave the process's memory with the array."""
    return read_safetensors(file)[name]


def _companions(path: Path) -> dict[str, bytes]:
    return {
        file.name: file.read_bytes()
        for file in (sorted(path.iterdir()) if path.is_dir() else ())
        if file.is_file() and file.suffix in _COMPANIONS and not file.name.endswith(".index.json")
    }


def _changed(tensors: Tensors, options: argparse.Namespace) -> Tensors:
    changes: Sequence[Change] = options.changes or ()
    for kind, text, arguments, joint in changes:
        last = () if joint is None else (checkpoint_edits.Joint(**joint),)
        try:
            tensors = getattr(checkpoint_edits, kind)(tensors, *arguments, *last)
        except Error as error:
            raise Error(f"--{kind} {text}: {error}") from None
    if not tensors:
        raise Error("no tensor is left to write")
    return tensors


def _convert_state(checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    stored = {
        name: Lazy(dtype, tuple(shape), functools.partial(checkpoint.read, name))
        for name, dtype, shape in checkpoint.tensors.values()
    }
    own = {name: tensor for name, tensor in stored.items() if is_models_own(name)}
    if options.step:
        tensors, companions = _exported(checkpoint, own, options)
        _write_weights(_changed(tensors, options), companions, options)
    elif options.destination.suffix == ".safetensors":
        _write_weights(_changed(own, options), {}, options)
    else:
        _write_state(checkpoint, stored, _changed(stored, options), options)
    print(f"It is of step {checkpoint.position}, from {checkpoint.folder}")


def _exported(
    checkpoint: Checkpoint, own: Tensors, options: argparse.Namespace
) -> tuple[Tensors, dict[str, bytes]]:
    sections = read_sections(options.step)
    if _training.SECTION not in sections:
        raise Error(f"{options.step} is no training step")
    weights = options.weights and encode_path(options.weights, "--weights")
    source = _native.SourceParameters(encode_path(options.step, "--export"), weights or None)
    exporter = Exporter(source, json.loads(sections[_training.SECTION]))
    saved = {name: checkpoint.tensors[name] for name in own}
    require_fit(checkpoint.folder, saved, exporter.expected(saved))
    return exporter.tensors(own), assets_of(sections)


def _write_weights(
    tensors: Tensors, companions: Mapping[str, bytes], options: argparse.Namespace
) -> None:
    with _progress(tensors) as count:

        def counted(tensor: Lazy) -> Lazy:
            return tensor._replace(read=lambda: count(tensor.read()))

        write_weights(options.destination, {n: counted(t) for n, t in tensors.items()}, companions)
    print(f"Wrote {options.destination}: {_size_of(tensors)}")


def _write_state(
    checkpoint: Checkpoint, stored: Tensors, tensors: Tensors, options: argparse.Namespace
) -> None:
    shard_count = options.shards or 1
    axes = {
        n: axis
        for each, axis in options.cut
        for n in checkpoint_edits.matching_names(tensors, each)
    }
    entries = [Entry(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    shards: list[list[tuple[Entry, Box]]] = [[] for _ in range(shard_count)]
    for entry in entries:
        for shard, box in zip(shards, _cut(entry, axes.get(entry.name), shard_count), strict=False):
            shard.append((entry, box))

    with _progress(tensors) as count:

        def read(name: str, box: Box) -> NDArray[Any]:
            if tensors[name] is stored.get(name):
                return count(checkpoint.read(name, box))
            return count(tensors[name].read()[box.within(Box.whole(tensors[name].shape))])

        path = add_checkpoint(options.destination, entries, shards, read, checkpoint.position)
    print(f"Wrote {path}: {_size_of(tensors)}, in {shard_count} shard{'s' * (shard_count > 1)}")


def _cut(entry: Entry, axis: int | None, count: int) -> list[Box]:
    """Into runs of the size that a mesh axis gives its ranks. The last may be short, or missing."""
    whole = Box.whole(entry.shape)
    if axis is not None and axis >= len(entry.shape):
        raise Error(f"--cut: {entry.name} is {list(entry.shape)}, so it has no axis {axis}")
    if not entry.shape or not entry.byte_count:
        return [whole]
    at = axis or 0
    size = entry.shape[at]
    run = -(-size // count)
    return [
        Box(
            (*whole.offset[:at], begin, *whole.offset[at + 1 :]),
            (*whole.shape[:at], min(run, size - begin), *whole.shape[at + 1 :]),
        )
        for begin in range(0, size, run)
    ]


@contextlib.contextmanager
def _progress(tensors: Tensors) -> Iterator[Callable[[NDArray[Any]], NDArray[Any]]]:
    with tqdm(
        total=_bytes_of(tensors), unit="B", unit_scale=True, disable=None, leave=False
    ) as bar:

        def count(data: NDArray[Any]) -> NDArray[Any]:
            bar.update(data.nbytes)
            return data

        yield count


def _bytes_of(tensors: Tensors) -> int:
    return sum(int(np.prod(tensor.shape)) * tensor.dtype.itemsize for tensor in tensors.values())


def _size_of(tensors: Tensors) -> str:
    return f"{len(tensors)} tensors, {format_bytes(_bytes_of(tensors))}"
