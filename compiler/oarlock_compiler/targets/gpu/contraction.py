"""A matmul or convolution as batches of `[rows, depth] x [depth, columns]`, for any tier.

A tier asks this for its tiles and its factors, and to finish its sums. Addresses are
computed here, so a convolution is an implicit matmul to every tier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.gpu.tiling import GemmShape, Tile, Variant
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Access, Generic
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vectorize_body import store_results
from oarlock_dialects import sizes
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# Stand for the loops of a single row and of a sum of one term.
_ONE_ROW, _ONE_TERM = "_row", "_term"
# Tiles go down this many rows of tiles before they go across, so that blocks share factors in L2.
_ROWS_IN_A_GROUP = 16
# Rows of partial sums are padded to the widest vector that a tier finishes.
_PARTIAL_PADDING = 8
_ADDING_LANES = 4


@dataclass(frozen=True)
class Place:
    """A block's work item: one tile, over some steps of the sum."""

    batch: Lanes
    row: Lanes
    column: Lanes
    split: Lanes
    first_step: Lanes
    stop_step: Lanes


class Contraction:
    def __init__(self, kernel: Kernel, product: Generic, *epilogues: Generic) -> None:
        self.kernel, self.product, self.epilogues = kernel, product, epilogues
        left, right = product.inputs[:2]
        assert left is not None and right is not None
        *others, column = product.parallel
        self.ranges = product.ranges.with_loops({_ONE_ROW: 1, _ONE_TERM: 1})
        self.batch_loops = [loop for loop in others if loop in right.loops]
        rows = [loop for loop in others if loop not in right.loops] or [_ONE_ROW]
        rows = _in_memory_order(rows, left, self.ranges)
        terms = product.reduced or [_ONE_TERM]
        left_scales, right_scales = product.scales
        self.left = Factor(left, rows, terms, left_scales)
        self.right = Factor(right, [column], terms, right_scales)
        self.shape = GemmShape(*map(self.count, (self.batch_loops, rows, [column], terms)))

    def count(self, loops: Sequence[str]) -> Size:
        return sizes.product(self.ranges.extents[loop] for loop in loops)

    def in_batch(self, frame: Frame, batch: Lanes) -> Position:
        return Position(frame, self.ranges).unflatten(batch, self.batch_loops)


def _in_memory_order(loops: list[str], factor: Access, ranges: Ranges) -> list[str]:
    """Rows may be counted in any order. The factor's own lets one stride describe them all."""
    strides = {}
    for loop in loops:
        stride = sizes.slope(factor.offset, loop)
        if stride is None or stride == 0 or factor.guards:
            return loops
        strides[loop] = ranges.interval(stride)[1]
    return sorted(loops, key=lambda loop: -strides[loop])


class Tiling:
    """One variant of a contraction, in one function."""

    def __init__(self, contraction: Contraction, variant: Variant, frame: Frame) -> None:
        assert variant.tile is not None
        self.tile: Tile = variant.tile
        self.frame, self.dtype = frame, contraction.product.dtype
        self._contraction, self._shape, self._variant = contraction, contraction.shape, variant
        self.items = self.tile.count(self._shape) * variant.splits
        self._is_split = contraction.ranges.indicator(variant.splits, 2)
        self._padded_columns = (
            sizes.ceil_div(self._shape.columns, _PARTIAL_PADDING) * _PARTIAL_PADDING
        )
        self._partials = self._shape.batches * self._shape.rows * self._padded_columns

    def locate(self, item: Lanes) -> Place:
        at, shape, tile = Position(self.frame, self.frame.ranges), self._shape, self.tile
        splits = at.divisor(self._variant.splits)
        down = at.divisor(sizes.ceil_div(shape.rows, tile.rows))
        across = at.divisor(sizes.ceil_div(shape.columns, tile.columns))
        steps = at.size(sizes.ceil_div(shape.depth, tile.depth))
        number, split = item // splits, item % splits
        batch, number = number // (down * across), number % (down * across)
        group, number = number // (across * _ROWS_IN_A_GROUP), number % (across * _ROWS_IN_A_GROUP)
        height = lanes.minimum(down - group * _ROWS_IN_A_GROUP, _ROWS_IN_A_GROUP)
        row, column = group * _ROWS_IN_A_GROUP + number % height, number // height
        first, stop = (part * steps // splits for part in (split, split + 1))
        return Place(batch, row * tile.rows, column * tile.columns, split, first, stop)

    def hand_on(self, batch: Lanes, split: Lanes, row: Lanes, column: Lanes, sums: Lanes) -> None:
        """Takes the sums of some adjacent columns, which may lie outside the result."""
        frame, shape = self.frame, self._shape

        def keep() -> None:
            self._partial(frame, batch, split, row, column).store(sums, aligned=True)

        def finish() -> None:
            self._finish(frame, batch, row, column, sums)

        def inside() -> None:
            if isinstance(self._is_split, int):
                (keep if self._is_split else finish)()
            else:
                lanes.branch(frame.size(self._variant.splits) > 1, keep, (), finish)

        lanes.when((row < frame.size(shape.rows)) & (column < frame.size(shape.columns)), inside)

    def _partial(
        self, frame: Frame, batch: Lanes, split: Lanes, row: Lanes, column: Lanes
    ) -> Pointer:
        line = (split * frame.size(self._shape.batches) + batch) * frame.size(
            self._shape.rows
        ) + row
        sums = frame.scratch.to(self.dtype)
        return sums + (line * frame.size(self._padded_columns) + column)

    def _finish(self, frame: Frame, batch: Lanes, row: Lanes, column: Lanes, sums: Lanes) -> None:
        contraction = self._contraction
        at = contraction.in_batch(frame, batch).unflatten(row, contraction.left.own_loops)
        at = at.run(column, contraction.right.own_loops, sums.width)
        store_results(contraction.epilogues, at, {contraction.product.op.result: sums})

    def launches(self, map_scalars: Sequence[Size] = ()) -> list[LaunchShape]:
        """Of the finished function, and of one that adds up the parts of a split sum."""
        variant, itemsize = self._variant, self.dtype.itemsize
        is_split = variant.is_chosen * self._is_split
        scratch_bytes = is_split * variant.splits * self._partials * itemsize
        first = self.frame.launch(self.items * variant.is_chosen, scratch_bytes, map_scalars)
        if is_split == 0:
            return [first]
        frame = Frame(self._contraction.kernel, BLOCK_THREADS, "_add_parts")
        vectors = sizes.ceil_div(self._shape.columns, _ADDING_LANES)
        items = self._shape.batches * self._shape.rows * vectors
        with frame.building():
            frame.for_each_item(items, lambda item: self._add_parts(frame, item, vectors))
        return [first, frame.launch(sizes.ceil_div(items, BLOCK_THREADS) * is_split, scratch_bytes)]

    def _add_parts(self, frame: Frame, item: Lanes, vectors: Size) -> None:
        at = Position(frame, frame.ranges)
        line, column = item // at.divisor(vectors), item % at.divisor(vectors) * _ADDING_LANES
        batch, row = line // at.divisor(self._shape.rows), line % at.divisor(self._shape.rows)

        def add(split: Lanes, carried: list[Lanes]) -> list[Lanes]:
            part = self._partial(frame, batch, split, row, column)
            return [carried[0] + part.load(_ADDING_LANES, aligned=True)]

        zeros = lanes.constant(0, self.dtype, _ADDING_LANES)
        (sums,) = lanes.loop(0, at.size(self._variant.splits), 1, add, [zeros])
        self._finish(frame, batch, row, column, sums)


@dataclass(frozen=True)
class Tier:
    """One way to multiply tiles."""

    # From the most efficient to the smallest.
    tiles: Sequence[Tile]
    build: Callable[[Contraction, Variant], list[LaunchShape]]
    # For the user, if codes are not multiplied as they are.
    remark: str | None = None


def suffix_of(tier_name: str, variant: Variant) -> str:
    assert variant.tile is not None
    return f"_{tier_name}_{variant.tile.rows}x{variant.tile.columns}"
