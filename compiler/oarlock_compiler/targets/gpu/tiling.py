"""Chooses a kernel's tiles. Sizes may be symbolic, so that each call makes its own choice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_dialects import sizes
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# Up to this many rows, reading the right operand once for each beats filling a tile with zeros.
_MOST_VECTOR_ROWS = 2
# A part of a sum must be long enough to pay for the launch that adds the parts up.
_FEWEST_SPLIT_STEPS = 8
_MOST_SPLITS = 16
# Up to this many queries, reading the keys once for each beats filling a tile with zeros.
_MOST_LONE_QUERIES = 4


@dataclass(frozen=True)
class GemmShape:
    batches: Size
    rows: Size
    columns: Size
    depth: Size


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    # The terms of the sum in one step.
    depth: int

    @property
    def area(self) -> int:
        return self.rows * self.columns

    def count(self, shape: GemmShape) -> Size:
        across = sizes.ceil_div(shape.columns, self.columns)
        return shape.batches * sizes.ceil_div(shape.rows, self.rows) * across


@dataclass(frozen=True)
class Variant:
    """With no tile, it is the matrix-vector kernel."""

    tile: Tile | None
    # 1 at the sizes that it serves, and 0 at the others.
    is_chosen: Size
    # The number of blocks that share each tile's sum.
    splits: Size = 1


def choose_variants(
    shape: GemmShape, tiles: Sequence[Tile], multiprocessors: int, ranges: Ranges
) -> list[Variant]:
    """Exactly one serves any size. `tiles` runs from the most efficient to the smallest."""
    undecided = ranges.indicator(shape.rows, _MOST_VECTOR_ROWS + 1)
    variants = [Variant(None, 1 - undecided)]
    for tile, smaller in itertools.pairwise(tiles):
        # Arithmetic for each byte fetched grows with a tile's side, which pays for some idleness.
        busy = math.ceil(multiprocessors * math.sqrt(smaller.area / tile.area))
        fits = ranges.indicator(shape.rows, tile.rows // 2 + 1)
        fills = fits * ranges.indicator(tile.count(shape), busy)
        variants.append(Variant(tile, undecided * fills))
        undecided *= 1 - fills

    smallest = tiles[-1]
    idle = multiprocessors // ranges.apply("max", smallest.count(shape), 1)
    longest = ranges.apply(
        "min", shape.depth // (smallest.depth * _FEWEST_SPLIT_STEPS), _MOST_SPLITS
    )
    splits = ranges.apply("max", ranges.apply("min", idle, longest), 1)
    variants.append(Variant(smallest, undecided, splits))
    return [variant for variant in variants if variant.is_chosen != 0]


def tiles_queries(queries: Size, keys: Size, items: Size, ranges: Ranges) -> Size:
    """1 where attention goes by tiles of queries, and 0 where each query has a block of its own.

    A tensor map needs at least one key, and the tiers count in 32 bits.
    """
    fits = sizes.product(1 - ranges.indicator(count, 2**31) for count in (queries, keys, items))
    return fits * ranges.indicator(queries, _MOST_LONE_QUERIES + 1) * ranges.indicator(keys, 1)


def choose_width(columns: Size, widths: Sequence[int], ranges: Ranges) -> int:
    """The first width whose last tile wastes at most an eighth of the work, or else the last."""
    count = columns if isinstance(columns, int) else ranges.interval(columns)[1]
    return next((width for width in widths if -count % width <= count // 8), widths[-1])
