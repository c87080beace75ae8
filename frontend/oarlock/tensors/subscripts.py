"""What stands between the brackets of `tensor[...]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from oarlock.op_builders import scope, views
from oarlock.tensors.interop import Convertible
from oarlock_dialects.dtypes import BOOL
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, Symbolic

_Index = Convertible | np.ndarray


@dataclass(frozen=True)
class Subscript:
    """As in PyTorch, integers and slices apply first, and then the index tensors."""

    # Integers, slices and None, with a whole slice in the place of each index tensor.
    basic: Sequence[Any]
    # For each axis of the view that `basic` gives: its index tensor, or None. Empty without any.
    indices: Sequence[Any]

    @staticmethod
    def parse(items: Sequence[Any], axis_count: int) -> Subscript:
        spare = axis_count - sum(map(_axes_taken, items))
        if spare < 0 or sum(item is ... for item in items) > 1:
            raise CompileError(f"too many indices for a tensor of rank {axis_count}")
        basic: list[Any] = []
        indices: list[Any] = []
        for item in items:
            if isinstance(item, _Index):
                basic += [slice(None)] * _axes_taken(item)
                indices.append(item)
            else:
                expanded = [slice(None)] * spare if item is ... else [item]
                basic += expanded
                indices += [None for entry in expanded if not isinstance(entry, int | Symbolic)]
        while indices and indices[-1] is None:
            indices.pop()
        return Subscript(basic, indices)

    @property
    def keeps_order(self) -> bool:
        steps = (item.step for item in self.basic if isinstance(item, slice))
        return all(step is None or step > 0 for step in steps)


def basic_view(value: ir.Value, items: Sequence[Any]) -> ir.Value:
    axis = 0
    for item in items:
        if item is None:
            value = views.unsqueeze(value, axis)
        elif isinstance(item, slice):
            value = _slice(value, axis, item)
        else:
            value = views.select(value, axis, item)
            continue
        axis += 1
    return value


def _axes_taken(item: object) -> int:
    if isinstance(item, _Index):
        return item.ndim if item.dtype == BOOL else 1
    if item is None or item is ...:
        return 0
    parts = [item.start, item.stop, item.step] if isinstance(item, slice) else [item]
    for part in parts:
        if isinstance(part, bool) or not isinstance(part, int | Symbolic | None):
            kind = "tensor" if isinstance(part, _Index) else type(part).__name__
            raise CompileError(f"expected an integer in the subscript, but got a {kind}")
    return 1


def _slice(value: ir.Value, axis: int, item: slice) -> ir.Value:
    step = 1 if item.step is None else scope.static(item.step, "the step of a slice")
    if step >= 0:
        return views.slice_axis(value, axis, item.start, item.stop, step)

    def mirrored(position: Size | None) -> Size | None:
        return None if position is None else -1 - position

    flipped = views.flip(value, axis)
    return views.slice_axis(flipped, axis, mirrored(item.start), mirrored(item.stop), -step)
