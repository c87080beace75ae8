"""An op's dimensions as products of shared factors, as in an einsum: all that sharding asks of it.

A matmul is (i, k), (k, j) to (i, j). A reshape of 8x4 to 2x16 is (ij, k) to (i, jk).
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_dialects import tensors
from oarlock_dialects.dtypes import Number
from oarlock_dialects.sizes import Shape, Size


class Role(enum.Enum):
    """What it takes to split a factor."""

    # Nothing: each device does the op on its share.
    PARALLEL = enum.auto()
    # The devices' results must be combined.
    REDUCED = enum.auto()
    # It cannot be split.
    WHOLE = enum.auto()
    # The op must be replaced by its decomposition.
    DECOMPOSED = enum.auto()
    # Attention's keys: partial results must be merged, and the shares may travel in a ring.
    KEYS = enum.auto()


@dataclass(frozen=True, eq=False)
class Factor:
    size: Size
    role: Role = Role.PARALLEL
    # For one that is reduced.
    combiner: str = "sum"


@dataclass(frozen=True)
class Blocks:
    """A dimension with an element for each block of a factor."""

    factor: Factor
    extent: int


@dataclass(frozen=True)
class Window:
    """An operand's dimension, of which element `i` of a factor reads `i*stride + offset` onward."""

    factor: Factor
    offset: int
    stride: int = 1
    span: int = 1
    # What lies outside of the operand.
    fill: Number = 0


# Most dimensions are a product of factors, major first.
Dimension = tuple[Factor, ...] | Blocks | Window


@dataclass(frozen=True)
class Signature:
    # Each operand's dimensions, and then the result's.
    tensors: tuple[tuple[Dimension, ...], ...]
    # The queries and the keys, which the same axes may split.
    ring: tuple[Factor, Factor] | None = None
    # Whether late queries may have more work than early ones.
    is_triangle: bool = False
    # Rows, and the experts that they choose from. The axes of the experts may split the rows too.
    dispatch: tuple[Factor, Factor] | None = None

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        found = (
            f for tensor in self.tensors for dimension in tensor for f in factors_in(dimension)
        )
        return tuple(dict.fromkeys(found))


def factors_in(dimension: Dimension) -> tuple[Factor, ...]:
    return dimension if isinstance(dimension, tuple) else (dimension.factor,)


def signature(*listed: Iterable[Factor | Dimension]) -> Signature:
    """A factor stands for a dimension of its own."""
    return Signature(
        tuple(tuple((d,) if isinstance(d, Factor) else d for d in tensor) for tensor in listed)
    )


def factors_for(value: ir.Value, axes: Sequence[int] = (), role: Role = Role.WHOLE) -> list[Factor]:
    """One for each dimension. Those of `axes` have the role, and the others are parallel."""
    shape = enumerate(tensors.shape(value))
    return [Factor(size, role if axis in axes else Role.PARALLEL) for axis, size in shape]


def alike(op: ir.Operation, axes: Sequence[int] = (), role: Role = Role.WHOLE) -> Signature:
    """For an op whose operands have its result's shape."""
    return _alike(tensors.shape(op.result), len(op.operands), tuple(axes), role)


@functools.lru_cache(maxsize=1 << 10)
def _alike(shape: Shape, operands: int, axes: tuple[int, ...], role: Role) -> Signature:
    factors = [Factor(n, role if axis in axes else Role.PARALLEL) for axis, n in enumerate(shape)]
    return signature(*[factors] * (operands + 1))


def unsplit(size: Size) -> Factor:
    return Factor(size, Role.WHOLE)


def windowed(
    length: Size, count: Size, *geometry: Size, fill: Number = 0
) -> tuple[Factor | Window, Factor]:
    """An operand's dimension and the result's. `geometry` is a window's offset, stride and span."""
    numbers = [size for size in geometry if isinstance(size, int)]
    is_static = isinstance(length, int) and isinstance(count, int) and length * count > 0
    if not is_static or len(numbers) < len(geometry):
        return unsplit(length), unsplit(count)
    factor = Factor(count)
    return Window(factor, *numbers, fill=fill), factor  # type: ignore[misc]
