"""Spreads each outlier over 16 tokens, by an orthogonal matrix that cancels in a sum over them."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import ops, sizes, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.formulas import Term

_ORDER = 16
# Bit `i` says whether the token `i` of each group is negated first.
_SIGNS = 0b1101_0111_1110_1000


def mix_tokens(matrix: ir.Value) -> ir.Value:
    """Its rows are the tokens. Rows of zeros complete the last group."""
    tokens, width = tensors.shape(matrix)
    groups = sizes.ceil_div(tokens, _ORDER)
    spare = groups * _ORDER - tokens
    padded = matrix if spare == 0 else ops.pad(matrix, [0, 0], [spare, 0])
    transform = ops.broadcast(_transform(), [groups, _ORDER, _ORDER], [1, 2])
    mixed = ops.matmul(transform, ops.reshape(padded, [groups, _ORDER, width]))
    return ops.reshape(mixed, [groups * _ORDER, width])


def _transform() -> ir.Value:
    """Sylvester's matrix, which is negative where row and column share an odd number of bits."""
    row, column = (Term(ops.iota([_ORDER, _ORDER], axis)) for axis in (0, 1))
    flips = column.like(_SIGNS).apply("shr", column)
    for bit in range(_ORDER.bit_length() - 1):
        flips += (row & column).apply("shr", bit)
    return ((1 - (flips & 1) * 2).cast(F32) * _ORDER**-0.5).value
