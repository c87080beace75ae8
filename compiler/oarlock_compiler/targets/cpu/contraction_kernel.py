"""Matmul and convolution, as one register-tiled, cache-blocked loop nest.

The right operand is read in panels one tile wide, which are either packed already or copied to
scratch. The left operand is never copied: each row of a tile has a pointer, from which it
broadcasts one element at a time. A convolution moves those pointers from tap to tap, and aims them
at zeros where a tap falls in the padding.

    for each work item (batch, block of rows, group of panels):
      for each block of the sum:
        for each panel:
          for each tile of rows:
            accumulate in registers; after the last block, apply the epilogue and store
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.panels import Panels
from oarlock_compiler.targets.cpu.products import Products, codes_of, group_of
from oarlock_compiler.targets.cpu.tiling import choose_tiles
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic, LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum, select
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vectorize_body import store_results
from oarlock_dialects import operations, sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size

# Multiply-adds that are worth handing to another thread.
TASK_PRODUCTS = 1 << 17
UNROLL = 4
# Stands for the loop of a sum that has one term.
ONE_STEP = "_step"


def build_contraction_kernel(
    frame: Frame, product: Generic, *epilogues: Generic
) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    return _ContractionKernel(frame, product, epilogues).build()


@dataclass(frozen=True)
class _Block:
    """The rows of a work item, cut into full tiles and then short ones."""

    first: Lanes
    stop: Lanes
    tiles: Lanes
    full_tiles: Lanes


@dataclass(frozen=True)
class _Slice:
    """One panel over one range of the outermost loop of the sum."""

    first: Lanes
    stop: Lanes
    panel: Pointer
    column: Lanes
    # Where the sums of its first tile are kept.
    sums: Pointer


class TiledKernel(abc.ABC):
    """The work on one item. A subclass deals out the items, and says where their rows are."""

    def __init__(self, frame: Frame, product: LoopNest) -> None:
        self._frame, self._product = frame, product
        left, right = product.inputs[:2]
        assert left is not None and right is not None
        self._left, self._column = left, product.parallel[-1]
        self._sum = product.reduced or [ONE_STEP]
        self._ranges = product.ranges.with_loops({ONE_STEP: 1})
        self._start = Position(frame, self._ranges)

        depth = self._ranges.example(product.count(product.reduced))
        self._products = Products(frame, product)
        # The terms in one pass of the innermost loop.
        self._pass = UNROLL * self._products.group
        self._codes = codes_of(product, self._products.width)
        left_bytes = left.dtype.itemsize if product.is_scaled else 0
        self._tiles = choose_tiles(frame.processor, product.dtype.itemsize, depth, left_bytes)
        self._panel_count = sizes.ceil_div(product.extent(self._column), self._tiles.columns)
        # The sum is blocked along its outermost loop.
        self._inner_steps = product.count(self._sum[1:])
        self._outer_steps = self._ranges.extents[self._sum[0]]
        self._block_steps = self._choose_block_steps()
        self._is_blocked = not self._ranges.at_most(self._outer_steps, self._block_steps)

        kept_rows = self._tiles.block_rows * self._tiles.block_panels
        rows = kept_rows if self._is_blocked else self._tiles.rows
        self._sums = frame.scratch(product.dtype, rows * self._tiles.columns)
        steps = sizes.minimum(self._outer_steps, self._block_steps) * self._inner_steps
        self._panels = Panels(
            frame,
            self._start,
            right,
            self._column,
            self._sum,
            self._tiles.columns,
            steps,
            group_of(product),
        )
        if self._codes:
            self._staged = frame.last_scratch(product.dtype, steps * self._tiles.columns)
        if product.is_scaled and (self._panels.are_copied or product.scales[0]):
            where = operations.where(product.op)
            raise CompileError(f"{where} needs widen-activations and pack-weights first")

    def _choose_block_steps(self) -> int:
        inner = max(1, self._ranges.example(self._inner_steps))
        if not isinstance(self._outer_steps, int):
            return max(1, max(self._tiles.block_depth, 512) // inner)
        steps = -(-self._tiles.block_depth // inner)
        unit = 1 if self._sum[1:] else math.lcm(self._pass, self._codes.unit if self._codes else 1)
        return -(-steps // unit) * unit

    @abc.abstractmethod
    def _at_row(self, at: Position, row: Lanes) -> Position: ...

    @abc.abstractmethod
    def _store(self, at: Position, rows: tuple[Lanes, Lanes], column: Lanes, sums: Pointer) -> None:
        """Takes a panel's finished sums over a range of rows."""

    def _grain(self, rows: Size) -> Size:
        """How many work items make a task, if this many rows share a right operand."""
        tiles, depth = self._tiles, self._product.count(self._product.reduced)
        products = sizes.minimum(rows, tiles.block_rows) * depth * tiles.columns
        return sizes.ceil_div(TASK_PRODUCTS, sizes.maximum(products * tiles.block_panels, 1))

    def _cut(self, first: Lanes, stop: Lanes) -> _Block:
        rows = self._tiles.rows
        count = (stop - first + (rows - 1)) // rows
        short = minimum((count * rows - (stop - first)) // (rows - self._tiles.short_rows), count)
        return _Block(first, stop, count, count - short)

    def _item(self, at: Position, rows: _Block, first_panel: Lanes) -> None:
        tiles, steps = self._tiles, at.size(self._outer_steps)
        stop_panel = minimum(first_panel + tiles.block_panels, at.size(self._panel_count))

        def sum_block(first: Lanes, _: list[Lanes]) -> None:
            stop = minimum(first + self._block_steps, steps) if self._is_blocked else steps

            def panel(number: Lanes, _: list[Lanes]) -> None:
                column = number * tiles.columns
                kept = (number - first_panel) * (tiles.block_rows * tiles.columns)
                sums = self._sums + kept if self._is_blocked else self._sums
                piece = _Slice(first, stop, self._panel(at, column, first, stop), column, sums)
                # What is read next: this item's next panel or block, or the next item's first.
                is_last = (number + 1).equals(stop_panel) & (stop < steps)
                next_column = select(is_last, first_panel, number + 1) * tiles.columns
                next_first = select(is_last, stop, select((number + 1) < stop_panel, first, 0))
                ahead = self._panels.packed_address(at, next_column, next_first)
                lanes.loop(
                    0, rows.tiles, 1, lambda tile, _: self._tile(at, rows, piece, tile, ahead)
                )

            lanes.loop(first_panel, stop_panel, 1, panel)

        if self._is_blocked:
            # An empty sum still needs its epilogue.
            lanes.loop(0, lanes.maximum(steps, 1), self._block_steps, sum_block)
        else:
            sum_block(constant(0), [])

    def _panel(self, at: Position, column: Lanes, first: Lanes, stop: Lanes) -> Pointer:
        """Codes are widened once for all of an item's tiles, into a panel that stays in cache."""
        panel = self._panels.get(at, column, first, stop)
        if self._codes is None:
            return panel
        self._codes.stage(at, column, (first, stop), panel, self._staged)
        return self._staged

    def _tile(
        self, at: Position, rows: _Block, piece: _Slice, tile: Lanes, ahead: Pointer | None
    ) -> None:
        tiles = self._tiles
        is_full = tile < rows.full_tiles
        skipped = lanes.maximum(tile - rows.full_tiles, 0) * (tiles.rows - tiles.short_rows)
        first = rows.first + tile * tiles.rows - skipped
        stop = minimum(first + select(is_full, constant(tiles.rows), tiles.short_rows), rows.stop)
        sums = piece.sums + tile * (tiles.rows * tiles.columns) if self._is_blocked else piece.sums

        prefetch = None
        if ahead is not None:
            # Each tile fetches its share of the next slice, a little on each pass of its loop.
            line = self._codes.line if self._codes else tiles.columns
            per_pass = (rows.tiles + (self._pass * line - 1)) // rows.tiles
            passes = (piece.stop - piece.first) * at.size(self._inner_steps) // self._pass
            prefetch = (ahead + tile * passes * per_pass, per_pass)

        def accumulate(height: int) -> None:
            # Rows past the end repeat the last, and are not stored.
            places = [self._at_row(at, minimum(first + row, stop - 1)) for row in range(height)]
            self._accumulate(at, places, piece, sums, prefetch)

        lanes.branch(
            is_full, lambda: accumulate(tiles.rows), (), lambda: accumulate(tiles.short_rows)
        )

        def finish() -> None:
            self._store(at, (first, stop), piece.column, sums)

        if self._is_blocked:
            lanes.branch(piece.stop.equals(at.size(self._outer_steps)), finish)
        else:
            finish()

    def _accumulate(
        self,
        at: Position,
        places: list[Position],
        piece: _Slice,
        sums: Pointer,
        prefetch: tuple[Pointer, Lanes] | None,
    ) -> None:
        tiles = self._tiles
        slots = [sums + n * tiles.lanes for n in range(len(places) * tiles.vectors)]
        values = [constant(0, self._product.dtype, tiles.lanes)] * len(slots)
        if self._is_blocked:
            values = lanes.branch(
                piece.first > 0, lambda: [s.load(tiles.lanes) for s in slots], values
            )

        # The last carried value counts the steps that have been taken along the panel.
        def run(tap: Position, carried: list[Lanes], first: Lanes, stop: Lanes) -> list[Lanes]:
            *values, taken = carried
            rows = [place.at(tap.values) for place in places]
            panel = piece.panel + (taken - first) * tiles.columns
            ahead = prefetch and (prefetch[0] + taken // self._pass * prefetch[1], prefetch[1])
            return [
                *self._inner_loop(rows, panel, first, stop, values, ahead),
                taken + stop - first,
            ]

        def taps(outer: Lanes, carried: list[Lanes]) -> list[Lanes]:
            inner = (constant(0), at.size(self._ranges.extents[self._sum[-1]]))
            here = at.at({self._sum[0]: outer})
            return here.nest(self._sum[1:-1], lambda tap, values: run(tap, values, *inner), carried)

        carried = [*values, constant(0)]
        if len(self._sum) == 1:
            carried = run(at, carried, piece.first, piece.stop)
        else:
            carried = lanes.loop(piece.first, piece.stop, 1, taps, carried)
        for slot, value in zip(slots, carried, strict=False):
            slot.store(value)

    def _inner_loop(
        self,
        rows: list[Position],
        panel: Pointer,
        first: Lanes,
        stop: Lanes,
        sums: list[Lanes],
        prefetch: tuple[Pointer, Lanes] | None,
    ) -> list[Lanes]:
        products, loop = self._products, self._sum[-1]
        fixed, moving = sizes.split(self._left.offset, loop)

        def element(row: Position, start: Pointer, term: Lanes) -> Pointer:
            return start + row.at({loop: term}).size(moving)

        left = [functools.partial(element, r, self._row_pointer(r, fixed, moving)) for r in rows]

        def step(term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            return products.step(left, [panel], term, sums)

        def unrolled(number: Lanes, sums: list[Lanes]) -> list[Lanes]:
            if prefetch is not None:
                (prefetch[0] + number * prefetch[1]).prefetch()
            for offset in range(0, self._pass, products.group):
                sums = step(first + number * self._pass + offset, sums)
            return sums

        passes = (stop - first) // self._pass
        sums = lanes.loop(0, passes, 1, unrolled, sums)
        lengths = [self._ranges.extents[loop]]
        lengths += [self._block_steps] * (self._is_blocked and len(self._sum) == 1)
        if any(length % self._pass != 0 for length in lengths):
            sums = lanes.loop(first + passes * self._pass, stop, products.group, step, sums)
        return sums

    def _row_pointer(self, row: Position, fixed: Size, moving: Size) -> Pointer:
        left, loop = self._left, self._sum[-1]
        pointer = self._frame.operands[left.source] + row.size(fixed)
        inside = row.holds(left.guards)
        if inside is None:
            return pointer
        channels = self._ranges.extents[loop]
        assert moving == sizes.dimension(loop) and isinstance(channels, int), "see LayOutImages"
        return pointer.unless(~inside, self._frame.zeros(left.dtype, channels))


class _ContractionKernel(TiledKernel):
    def __init__(self, frame: Frame, product: Generic, epilogues: Sequence[Generic]) -> None:
        super().__init__(frame, product)
        self._generics = (product, epilogues)
        right, others = product.inputs[1], product.parallel[:-1]
        assert right is not None
        self._batch = [loop for loop in others if loop in right.loops]
        self._rows = [loop for loop in others if loop not in right.loops]

    def build(self) -> tuple[Size, Size]:
        tiles, start = self._tiles, self._start
        row_count = self._product.count(self._rows)
        blocks = sizes.ceil_div(row_count, tiles.block_rows)
        groups = sizes.ceil_div(self._panel_count, tiles.block_panels)
        # Whole tiles are dealt evenly to the blocks.
        tile_count = sizes.ceil_div(row_count, tiles.rows)

        def item(number: Lanes, _: list[Lanes]) -> None:
            leading = number // start.divisor(groups)
            group = number - leading * start.size(groups)
            batch = leading // start.divisor(blocks)
            block = leading - batch * start.size(blocks)
            first, stop = (
                index * start.size(tile_count) // start.divisor(blocks) * tiles.rows
                for index in (block, block + 1)
            )
            rows = self._cut(first, minimum(stop, start.size(row_count)))
            self._item(start.unflatten(batch, self._batch), rows, group * tiles.block_panels)

        lanes.loop(self._frame.begin, self._frame.end, 1, item)
        return self._product.count(self._batch) * blocks * groups, self._grain(row_count)

    def _at_row(self, at: Position, row: Lanes) -> Position:
        return at.unflatten(row, self._rows)

    def _store(self, at: Position, rows: tuple[Lanes, Lanes], column: Lanes, sums: Pointer) -> None:
        store_rows(at, *self._generics, self._rows, rows, column, self._tiles.columns, sums)


def store_rows(
    at: Position,
    product: Generic,
    epilogues: Sequence[Generic],
    row_loops: list[str],
    rows: tuple[Lanes, Lanes],
    column: Lanes,
    width: int,
    sums: Pointer,
) -> None:
    """Applies the epilogue to a panel's `sums` over a range of rows, and stores the results."""
    (first, stop), column_loop = rows, product.parallel[-1]

    def store_all(is_partial: bool) -> None:
        def store(row: Lanes, _: list[Lanes]) -> None:
            here = at.unflatten(row, row_loops).vector_at(column_loop, column, width, is_partial)
            reduced = {product.op.result: (sums + (row - first) * width).load(width)}
            store_results(epilogues, here, reduced)

        lanes.loop(first, stop, 1, store)

    columns = product.extent(column_loop)
    if columns % width == 0 or at.ranges.at_most(columns, width - 1):
        store_all(columns % width != 0)
    else:
        is_whole = column + width <= at.size(columns)
        lanes.branch(is_whole, lambda: store_all(False), (), lambda: store_all(True))
