"""Small matchers for the passes that recognize fused ops."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from oarlock_dialects.operations import producer
from oarlock_dialects.ops.views import changes_only_unit_axes

_COMMUTATIVE = ("oar.add", "oar.mul")


def without_unit_axes(value: ir.Value) -> ir.Value:
    """Looks through reshapes that only add or drop axes of size 1, as `keepdim` does."""
    while (reshape := producer(value, "oar.reshape")) and changes_only_unit_axes(reshape):
        value = reshape.operands[0]
    return value


def operands_of(value: ir.Value, name: str) -> Iterator[tuple[ir.Value, ...]]:
    """The operands if this op defines the value, in both orders if it commutes."""
    if op := producer(value, name):
        yield tuple(op.operands)
        if name in _COMMUTATIVE:
            yield op.operands[1], op.operands[0]
