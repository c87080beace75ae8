"""A write as a new value for the whole tensor, from which its views are then taken again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from oarlock.op_builders import indexing
from oarlock.op_builders.promotion import Operand, convert
from oarlock_dialects.tensors import dtype, shape

# The builder of a view, and its settings.
Step = tuple[Callable[..., ir.Value], Sequence[Any]]


def replayed(value: ir.Value, steps: Sequence[Step]) -> ir.Value:
    for build, settings in steps:
        value = build(value, *settings)
    return value


def assigned(old: ir.Value, indices: Sequence[ir.Value | None], new: Operand) -> ir.Value:
    """A copy of `old` after `old[indices] = new`."""
    if indices:
        return indexing.index_put(old, indices, convert(new, dtype(old)))
    return convert(new, dtype(old), shape(old))


def written(whole: ir.Value, new: ir.Value, steps: Sequence[Step]) -> ir.Value:
    """A copy of `whole` after a write to all of the view that the steps give."""
    if not steps:
        return convert(new, dtype(whole), shape(whole))
    return indexing.replace_view(whole, new, replayed(indexing.flat_positions(shape(whole)), steps))
