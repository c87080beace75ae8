"""Renames, drops, transposes, casts, splits and fuses the tensors of a checkpoint, lazily.

In a pattern, each `*` stands for any text, and the `*`s of a new name receive those texts in order.
What the optimizer keeps for a parameter, such as `NAME#exp_avg`, goes through the same change.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_runtime import Error
from oarlock_runtime._safetensors import Lazy, dtype_named

if TYPE_CHECKING:
    from numpy.typing import NDArray

Tensors = dict[str, Lazy]
FLOATS = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Joint:
    """How parts lie in a fused tensor."""

    axis: int = 0
    # Each part is cut into this many, and they alternate: one for each key and value head.
    groups: int = 1
    # The parts' sizes, in proportion. By default they are equal.
    sizes: Sequence[int] = ()


def rename(tensors: Tensors, old: str, new: str) -> Tensors:
    moved = {
        name + suffix: _filled(new, texts) + suffix
        for name, texts in _matches(tensors, old)
        for suffix in _suffixes(tensors, name)
    }
    return _replaced(tensors, list(moved), [(to, tensors[name]) for name, to in moved.items()])


def drop(tensors: Tensors, pattern: str) -> Tensors:
    found = _matches(tensors, pattern)
    return _replaced(
        tensors, [n + suffix for n, _ in found for suffix in _suffixes(tensors, n)], []
    )


def transpose(tensors: Tensors, pattern: str) -> Tensors:
    """Swaps the last two axes."""
    result = dict(tensors)
    for name, _ in _matches(tensors, pattern):
        if len(tensors[name].shape) < 2:
            raise Error(f"{name} is {list(tensors[name].shape)}, which cannot be transposed")
        for suffix in _like_suffixes(tensors, name):
            dtype, (*others, rows, columns), _ = tensor = tensors[name + suffix]
            read = functools.partial(_transposed, tensor)
            result[name + suffix] = Lazy(dtype, (*others, columns, rows), read)
    return result


def cast(tensors: Tensors, pattern: str, dtype: str) -> Tensors:
    """Only the floats of 16 bits or more, and not their optimizer's state."""
    names = [name for name, _ in _matches(tensors, pattern) if tensors[name].dtype.name in FLOATS]
    if not names:
        raise Error(f"{pattern!r} matches no tensor of {', '.join(FLOATS)}")
    kind = dtype_named(dtype)
    return tensors | {
        name: Lazy(kind, tensors[name].shape, functools.partial(_cast, name, tensors[name], kind))
        for name in names
    }


def split(tensors: Tensors, whole: str, parts: Sequence[str], joint: Joint) -> Tensors:
    shares = joint.sizes or [1] * len(parts)
    if len(shares) != len(parts):
        raise Error(f"there are {len(parts)} parts, but {len(shares)} sizes")
    removed, added = [], []
    for name, texts in _matches(tensors, whole):
        shape = tensors[name].shape
        axis = _checked_axis(name, shape, joint.axis)
        unit, left_over = divmod(shape[axis], joint.groups * sum(shares))
        if left_over:
            raise Error(
                f"{name} has {shape[axis]} on axis {axis}, which does not divide into "
                f"{joint.groups} times {' + '.join(map(str, shares))} equal shares"
            )
        for suffix in _like_suffixes(tensors, name):
            tensor, begin = tensors[name + suffix], 0
            removed.append(name + suffix)
            for part, share in zip(parts, shares, strict=True):
                run = slice(begin, begin := begin + unit * share)
                read = functools.partial(_taken, tensor, axis, joint.groups, run)
                size = joint.groups * unit * share
                lazy = Lazy(tensor.dtype, _resized(shape, axis, size), read)
                added.append((_filled(part, texts) + suffix, lazy))
    return _replaced(tensors, removed, added)


def fuse(tensors: Tensors, parts: Sequence[str], whole: str, joint: Joint) -> Tensors:
    removed, added = [], []
    for first, texts in _matches(tensors, parts[0]):
        for suffix in _like_suffixes(tensors, first):
            names = [_filled(part, texts) + suffix for part in parts]
            added.append((_filled(whole, texts) + suffix, _fused(tensors, names, joint)))
            removed += names
    return _replaced(tensors, removed, added)


def _fused(tensors: Tensors, names: Sequence[str], joint: Joint) -> Lazy:
    dtype, shape, _ = tensors[names[0]]
    axis = _checked_axis(names[0], shape, joint.axis)
    for name in names:
        if (part := tensors.get(name)) is None:
            raise Error(f"there is no {name} to fuse with {names[0]}")
        fits = len(part.shape) == len(shape) and _resized(part.shape, axis, shape[axis]) == shape
        if not fits or part.dtype != dtype:
            raise Error(
                f"{name} is {part.dtype} {list(part.shape)}, so it cannot follow {names[0]}, "
                f"which is {dtype} {list(shape)}, on axis {axis}"
            )
        if part.shape[axis] % joint.groups:
            raise Error(
                f"{name} has {part.shape[axis]} on axis {axis}, which does not divide into "
                f"{joint.groups} groups"
            )
    parts = [tensors[name] for name in names]
    fused_shape = _resized(shape, axis, sum(part.shape[axis] for part in parts))

    def read() -> NDArray[Any]:
        grouped = [_grouped(part, axis, joint.groups) for part in parts]
        return np.concatenate(grouped, axis + 1).reshape(fused_shape)

    return Lazy(dtype, fused_shape, read)


def _transposed(tensor: Lazy) -> NDArray[Any]:
    return tensor.read().swapaxes(-1, -2)


def _cast(name: str, tensor: Lazy, dtype: np.dtype[Any]) -> NDArray[Any]:
    data = tensor.read()
    with np.errstate(over="ignore"):
        # NumPy has no cast between the two floats of 16 bits.
        result = data.astype(np.float32) if data.itemsize == dtype.itemsize == 2 else data
        result = result.astype(dtype, copy=False)
    if np.count_nonzero(np.isinf(result)) > np.count_nonzero(np.isinf(data)):
        raise Error(f"{name} has a value too large for {dtype}")
    return result


def _grouped(tensor: Lazy, axis: int, groups: int) -> NDArray[Any]:
    shape = tensor.shape
    return tensor.read().reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _taken(tensor: Lazy, axis: int, groups: int, run: slice) -> NDArray[Any]:
    part = _grouped(tensor, axis, groups)[(*[slice(None)] * (axis + 1), run)]
    return part.reshape(_resized(tensor.shape, axis, groups * (run.stop - run.start)))


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _checked_axis(name: str, shape: Sequence[int], axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise Error(f"{name} is {list(shape)}, so it has no axis {axis}")
    return axis % len(shape)


def matching_names(tensors: Tensors, pattern: str) -> list[str]:
    """With the optimizer's tensors of the same shapes."""
    found = _matches(tensors, pattern)
    return [name + suffix for name, _ in found for suffix in _like_suffixes(tensors, name)]


def _matches(tensors: Tensors, pattern: str) -> list[tuple[str, Sequence[str]]]:
    """Only a pattern with a `#` matches the names that have one."""
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    names = [name for name in tensors if ("#" in name) == ("#" in pattern)]
    if found := [(n, match.groups()) for n in names if (match := expression.fullmatch(n))]:
        return list(found)
    nearest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0)) or "none"
    raise Error(f"{pattern!r} matches no tensor; the nearest names are {nearest}")


def _filled(template: str, texts: Sequence[str]) -> str:
    first, *others = template.split("*")
    if len(others) != len(texts):
        raise Error(f"{template!r} must have as many *s as the pattern before it, {len(texts)}")
    return first + "".join(text + other for text, other in zip(texts, others, strict=True))


def _suffixes(tensors: Tensors, owner: str) -> Iterator[str]:
    yield ""
    yield from (name.removeprefix(owner) for name in tensors if name.startswith(f"{owner}#"))


def _like_suffixes(tensors: Tensors, owner: str) -> list[str]:
    shape = tensors[owner].shape
    return [each for each in _suffixes(tensors, owner) if tensors[owner + each].shape == shape]


def _replaced(
    tensors: Tensors, removed: Sequence[str], added: Sequence[tuple[str, Lazy]]
) -> Tensors:
    gone = set(removed)
    result = {name: tensor for name, tensor in tensors.items() if name not in gone}
    for name, tensor in added:
        if name in result or name in ("", "__metadata__"):
            raise Error(f"the name {name!r} is taken")
        result[name] = tensor
    return result
