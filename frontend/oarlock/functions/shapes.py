"""Functions that rearrange, join and pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.functions.creation import Shape, as_data, as_shape, asarray
from oarlock.op_builders import creation, indexing, padding, views
from oarlock.tensors import recording
from oarlock.tensors.keyword_aliases import with_aliases
from oarlock.tensors.tensor import Axes, Data, Length, Tensor, apply
from oarlock_dialects import ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape

# By NumPy's name.
_PADDINGS = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def reshape(x: Data, /, shape: Shape) -> Tensor:
    return asarray(x).reshape(as_shape(shape))


def transpose(x: Data, /, axes: Sequence[int] | None = None) -> Tensor:
    return asarray(x).transpose(axes)


def swapaxes(x: Data, first: int, second: int, /) -> Tensor:
    return asarray(x).swapaxes(first, second)


def moveaxis(x: Data, /, source: Axes, destination: Axes) -> Tensor:
    return asarray(x)._view("moveaxis", views.move_axes, source, destination)


@with_aliases
def squeeze(x: Data, /, axis: Axes = None) -> Tensor:
    """Drops those of the axes whose size is a static 1."""
    return asarray(x).squeeze(axis)


@with_aliases
def expand_dims(x: Data, /, axis: int | Sequence[int]) -> Tensor:
    result, axes = asarray(x), axis if isinstance(axis, Sequence) else [axis]
    with recording.operation("expand_dims"):
        added = views.resolve_axes(axes, result.ndim + len(axes))
    for position in sorted(added):
        result = result._view("expand_dims", views.unsqueeze, position)
    return result


def _at_least(tensors: Sequence[Any], new_axes: Sequence[Sequence[int]]) -> Any:
    """`new_axes` has an entry for each rank that is too low."""
    results = tuple(
        expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x
        for x in map(asarray, tensors)
    )
    return results[0] if len(results) == 1 else results


def atleast_1d(*tensors: Any) -> Any:
    """A tensor, or a tuple of them for several."""
    return _at_least(tensors, [[0]])


def atleast_2d(*tensors: Any) -> Any:
    """A vector becomes a row."""
    return _at_least(tensors, [[0, 1], [0]])


def atleast_3d(*tensors: Any) -> Any:
    """`[n]` becomes `[1, n, 1]`, and `[m, n]` becomes `[m, n, 1]`."""
    return _at_least(tensors, [[0, 1, 2], [0, 2], [2]])


def broadcast_to(x: Data, /, shape: Shape) -> Tensor:
    """A new tensor, not a view."""
    return apply("broadcast_to", views.broadcast_to, x, as_shape(shape))


@with_aliases
def flip(x: Data, /, axis: Axes = None) -> Tensor:
    return asarray(x)._view("flip", views.flip, axis)


@with_aliases
def roll(x: Data, /, shift: Shape, axis: Axes = None) -> Tensor:
    """Without an axis, the flattened tensor rolls."""
    axes = [] if axis is None else as_shape(axis)
    shifts = shift if isinstance(shift, Sequence) else [shift] * (len(axes) or 1)
    return apply("roll", creation.roll, x, shifts, axes)


def tile(x: Data, /, reps: Shape) -> Tensor:
    return apply("tile", views.tile, x, as_shape(reps))


@with_aliases
def repeat(x: Data, /, repeats: Length, axis: int | None = None) -> Tensor:
    """Repeats each element, as NumPy does. PyTorch's `repeat` is `tile`."""
    if isinstance(repeats, Sequence | Tensor | np.ndarray):
        recording.refuse("repeat", "repeats must be one integer")
    return apply("repeat", views.repeat_each, x, repeats, axis)


@with_aliases
def concatenate(tensors: Sequence[Data], /, axis: int = 0) -> Tensor:
    pieces = list(map(as_data, tensors))
    return apply("concatenate", creation.concatenate, pieces, axis, tensor_count=0)


cat = concatenate


@with_aliases
def stack(tensors: Sequence[Data], /, axis: int = 0) -> Tensor:
    return apply("stack", creation.stack, list(map(as_data, tensors)), axis, tensor_count=0)


@with_aliases
def split(x: Data, /, indices_or_sections: int | Sequence[Length], axis: int = 0) -> list[Tensor]:
    """As in NumPy: that many equal views, or views that are cut at those positions."""
    x, cuts = asarray(x), indices_or_sections
    with recording.operation("split"):
        extent = (x.shape or (0,))[views.resolve_axis(axis, x.ndim)]
    if isinstance(cuts, int | np.integer):
        if cuts < 1 or extent % cuts != 0:
            recording.refuse("split", f"an axis of size {extent} has no {cuts} equal parts")
        cuts = [extent // cuts * part for part in range(1, cuts)]
    bounds = itertools.pairwise([None, *cuts, None])
    return [x._view("split", views.slice_axis, axis, start, stop) for start, stop in bounds]


def pad(
    x: Data, /, pad_width: Any, mode: str = "constant", *, constant_values: float = 0
) -> Tensor:
    """`pad_width` is one width, one pair (before, after), or a pair for each axis.

    `mode` is "constant", "reflect", "edge" or "wrap".
    """
    x = as_data(x)
    if mode not in _PADDINGS:
        recording.refuse("pad", f"mode must be one of {', '.join(_PADDINGS)}, not {mode!r:.80}")
    widths = pad_width if isinstance(pad_width, Sequence) else (pad_width, pad_width)
    if widths and not isinstance(widths[0], Sequence):
        widths = [widths] * x.ndim
    if len(widths) != x.ndim:
        recording.refuse("pad", f"got {len(widths)} pair(s) of widths for rank {x.ndim}")
    if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in widths):
        recording.refuse("pad", f"expected pairs of widths, but got {pad_width!r:.80}")
    return apply("pad", padding.pad, x, widths, _PADDINGS[mode], constant_values)


def _taken(value: ir.Value, indices: ir.Value, axis: int | None) -> ir.Value:
    value, axis = (views.flatten(value), 0) if axis is None else (value, axis)
    return indexing.index(value, [*[None] * views.resolve_axis(axis, rank(value)), indices])


@with_aliases
def take(x: Data, /, indices: Any, axis: int | None = None) -> Tensor:
    return apply("take", _taken, x, as_data(indices), axis)


def _taken_along(value: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    if rank(indices) != rank(value):
        raise CompileError(f"indices of rank {rank(indices)} do not suit rank {rank(value)}")
    axis = views.resolve_axis(axis, rank(value))

    def positions(other: int, size: Size) -> ir.Value:
        return ops.iota(views.replaced([1] * rank(value), other, size), other)

    sizes = enumerate(shape(value))
    return indexing.index(value, [indices if n == axis else positions(n, x) for n, x in sizes])


@with_aliases
def take_along_axis(x: Data, /, indices: Data, axis: int = -1) -> Tensor:
    """The other axes broadcast."""
    return apply("take_along_axis", _taken_along, x, indices, axis, tensor_count=2)


def diagonal(x: Data, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A new tensor, with the diagonal as its last axis."""
    return apply("diagonal", views.diagonal, x, offset, axis1, axis2)
