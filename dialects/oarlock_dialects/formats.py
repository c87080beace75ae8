"""How a tensor is held as narrow codes and scales. docs/quantization.md defines the rules."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_dialects import dtypes, sizes
from oarlock_dialects.dtypes import F8E4M3FN, F8E8M0FNU, F32, DType
from oarlock_dialects.sizes import Shape

# An extent for each axis.
Block = tuple[int, ...]
# As a block's extent: all of the axis.
WHOLE = 0

SCALE_TYPES = {
    "exact": F32,
    "power_of_two": F32,
    "shared_exponent": F8E8M0FNU,
    "two_level": F8E4M3FN,
    "integer": F32,
}


@dataclass(frozen=True)
class Format:
    element: DType
    # The rows, and the terms of a matmul's sum, that share a scale.
    block: tuple[int, int]
    rule: str

    @property
    def scale(self) -> DType:
        return SCALE_TYPES[self.rule]

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule == "two_level"

    def block_for(self, rank: int, terms_axis: int = -1) -> Block:
        """The rows run along the last of the other axes."""
        rows, terms = self.block
        if rank == 0:
            return ()
        others = [WHOLE if rows == WHOLE else 1] * (rank - 2) + [rows] * (rank > 1)
        others.insert(terms_axis % rank, terms)
        return tuple(others)


def block_counts(shape: Shape, block: Block) -> Shape:
    """The shape of a tensor's scales."""
    return tuple(
        1 if extent == WHOLE else sizes.ceil_div(size, extent)
        for size, extent in zip(shape, block, strict=True)
    )


def largest_code(element: DType) -> float:
    if dtypes.is_float(element):
        return dtypes.largest_finite(element)
    return float(dtypes.value_range(element)[1])
