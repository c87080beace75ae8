"""Writes trained weights as the source model's own checkpoints hold them."""

from __future__ import annotations

import collections
import functools
import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._drafts import draft_in, publish, write_file, writing
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import Entry, Lazy, bytes_of, dtype_named, write_safetensors
from oarlock_runtime._sections import checked_file_name

if TYPE_CHECKING:
    from numpy.typing import NDArray

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
# An offset and strides, in elements.
_View = tuple[int, Sequence[int]]


class _Piece(NamedTuple):
    """Elements that a file's tensor and a parameter have in common."""

    stored_name: str
    stored_shape: Sequence[int]
    extents: Sequence[int]
    in_stored: _View
    in_parameter: _View


class _Parameter(NamedTuple):
    entry: Entry
    pieces: Sequence[_Piece]
    read: Callable[[], NDArray[Any]]

    def kept_whole(self) -> _Parameter:
        name, _, shape = self.entry
        return self._replace(pieces=[_Piece(name, shape, [math.prod(shape)], (0, [1]), (0, [1]))])


class Exporter:
    """`description` is the artifact's section `training`."""

    def __init__(self, source: _native.SourceParameters, description: Mapping[str, Any]) -> None:
        self._source = source
        self._trained: Sequence[str] = description.get("parameters", ())
        self._complex: Collection[str] = description.get("complex", ())

    def expected(self, changed: Mapping[str, Entry]) -> dict[str, Entry]:
        """What `changed` would be if it came from this training step, as far as can be told."""
        known = {n: Entry(n, dtype_named(d), shape) for n, d, shape, _ in self._source.describe()}
        listed = {**changed, **known}
        return {name: listed[name] for name in (*self._trained, *changed) if name in listed}

    def tensors(self, changed: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """What the file is to hold, given the tensors that have new values."""
        parts: dict[str, list[tuple[_Parameter, _Piece]]] = {}
        for parameter in _in_forms_that_fit(self._parameters(changed)):
            for piece in parameter.pieces:
                parts.setdefault(piece.stored_name, []).append((parameter, piece))
        return {name: self._stored(listed) for name, listed in parts.items()}

    def _parameters(self, changed: Mapping[str, Lazy]) -> list[_Parameter]:
        # A stack of experts is read once, and not for each of the tensors that it becomes.
        @functools.lru_cache(maxsize=1)
        def value(name: str, index: int) -> NDArray[Any]:
            if name in changed:
                return changed[name].read()
            return np.frombuffer(self._source.read(index), np.uint8)

        parameters = {
            name: _Parameter(
                Entry(name, dtype_named(dtype), shape),
                list(map(_Piece._make, pieces)),
                functools.partial(value, name, index),
            )
            for index, (name, dtype, shape, pieces) in enumerate(self._source.describe())
        }
        # A model that takes no checkpoint has no such list.
        for name in changed.keys() & self._trained if parameters else changed:
            dtype, shape, read = changed[name]
            parameters.setdefault(name, _Parameter(Entry(name, dtype, shape), (), read))
        return list(parameters.values())

    def _stored(self, parts: Sequence[tuple[_Parameter, _Piece]]) -> Lazy:
        (name, dtype, _), shape = parts[0][0].entry, tuple(parts[0][1].stored_shape)
        if name in self._complex and dtype == np.float32:
            dtype, shape = np.dtype(np.complex64), shape[:-1]
        return Lazy(dtype, shape, functools.partial(_assemble, dtype, shape, parts))


def _in_forms_that_fit(parameters: Sequence[_Parameter]) -> list[_Parameter]:
    """A file's tensor that joins several parameters needs all of them, and in one dtype.

    Otherwise each of those keeps its `state_dict` name, which loaders accept too.
    """
    chosen = [p if p.pieces else p.kept_whole() for p in parameters]
    while True:
        filled: collections.Counter[tuple[str, str]] = collections.Counter()
        for entry, pieces, _ in chosen:
            for piece in pieces:
                filled[piece.stored_name, entry.dtype.name] += math.prod(piece.extents)
        fitted = [
            p
            if all(
                filled[piece.stored_name, p.entry.dtype.name] == math.prod(piece.stored_shape)
                for piece in p.pieces
            )
            else p.kept_whole()
            for p in chosen
        ]
        if all(old.pieces == new.pieces for old, new in zip(chosen, fitted, strict=True)):
            return chosen
        chosen = fitted


def _assemble(
    dtype: np.dtype[Any], shape: Sequence[int], parts: Sequence[tuple[_Parameter, _Piece]]
) -> NDArray[Any]:
    stored = np.empty(shape, dtype)
    for parameter, piece in parts if stored.size else ():
        size = parameter.entry.dtype.itemsize
        source = _elements(bytes_of(parameter.read()), size, piece.extents, piece.in_parameter)
        _elements(bytes_of(stored), size, piece.extents, piece.in_stored)[...] = source
    return stored


def _elements(
    data: NDArray[np.uint8], size: int, extents: Sequence[int], view: _View
) -> NDArray[Any]:
    offset, strides = view
    return np.ndarray(extents, f"u{size}", data, offset * size, [s * size for s in strides])


def _with_dtype(config: bytes, entries: Sequence[Entry]) -> bytes:
    """transformers would round the weights to the dtype that the configuration names."""
    counts: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if "float" in entry.dtype.name and entry.dtype.itemsize > 1:
            counts[entry.dtype.name] += math.prod(entry.shape)
    if not counts:
        return config
    ((dtype, _),) = counts.most_common(1)

    def retyped(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: dtype for key in ("dtype", "torch_dtype") if settings.get(key)}

    try:
        return json.dumps(json.loads(config, object_hook=retyped), indent=2).encode() + b"\n"
    except (RecursionError, ValueError) as error:
        raise Error(f"the model's {_CONFIG} is not valid JSON: {error}") from None


def write_weights(path: Path, tensors: Mapping[str, Lazy], companions: Mapping[str, bytes]) -> None:
    """Writes a model folder or, if `path` is named like one, a safetensors file alone.

    A new folder appears whole. In an old one the weights change in one step, after all is written.
    """
    target = Path(os.path.realpath(path))
    is_file = path.suffix == ".safetensors" and not target.is_dir()
    if target.exists() and not (target.is_file() if is_file else target.is_dir()):
        raise Error(f"cannot write {path}: it is not a {'regular file' if is_file else 'folder'}")
    entries = [Entry(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    if _CONFIG in companions:
        companions = {**companions, _CONFIG: _with_dtype(companions[_CONFIG], entries)}
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        is_old = target.is_dir()
        with draft_in(target if is_old else target.parent) as draft:
            contents = ((name, tensor.read()) for name, tensor in tensors.items())
            write_safetensors(draft / _WEIGHTS, entries, contents)
            if is_file:
                publish(draft / _WEIGHTS, target)
                return
            for name, data in companions.items():
                write_file(draft / checked_file_name(name), data)
            if not is_old:
                publish(draft, target)
                return
            for name in (*companions, _WEIGHTS):
                publish(draft / name, target / name)
