"""Matmul and convolution, as one register-tiled, cache-blocked loop nest.

The right operand is read in panels one tile wide, which are either packed already or copied to
scratch. The left operand is never copied: each row of a tile has a pointer, from which it
broadcasts one element at a time. A convolution moves those pointers from tap to tap, and aims them
at zeros where a tap falls in the padding.

A work item is a few tiles of one panel, so that any number of threads finish together. A thread
takes its neighbouring items as one run.

    for each run of items (batch, block of rows, some panels or a part of one):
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

from oarlock_compiler.targets.cpu.epilogues import Epilogues, batch_and_row_loops
from oarlock_compiler.targets.cpu.factor_copies import Span
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.llvm_faults import keep_loads_apart
from oarlock_compiler.targets.cpu.matrices import count_tiles
from oarlock_compiler.targets.cpu.panels import Panels
from oarlock_compiler.targets.cpu.products import Products, Row, codes_of, group_of
from oarlock_compiler.targets.cpu.tiling import choose_tiles, last_panel_vectors
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic, LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum, select
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import operations, sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size

# Multiply-adds that are worth handing to another thread.
TASK_PRODUCTS = 1 << 17
UNROLL = 4
# Stands for the loop of a sum that has one term.
ONE_STEP = "_step"
_TILES_IN_AN_ITEM = 2


def build_contraction_kernel(
    frame: Frame, product: Generic, *epilogues: Generic
) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    return _ContractionKernel(frame, product, epilogues).build()


@dataclass(frozen=True)
class _Block:
    """Rows that share each panel, cut into full tiles and then short ones."""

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
    """The work on one run. A subclass deals out the items, and says where their rows are."""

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
        self._last_vectors = last_panel_vectors(self._tiles, product.extent(self._column))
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
    def _store(self, at: Position, rows: Span, column: Lanes, sums: Pointer) -> None:
        """Takes a panel's finished sums over a range of rows."""

    @abc.abstractmethod
    def _prefetch(self, at: Position, rows: Span, column: Lanes) -> None:
        """Asks for the memory that `_store` will touch there."""

    def _grain(self, rows: Size, panels: int) -> Size:
        """How many work items of that size make a task."""
        products = rows * self._product.count(self._product.reduced) * self._tiles.columns * panels
        return sizes.ceil_div(TASK_PRODUCTS, sizes.maximum(products, 1))

    def _cut(self, first: Lanes, stop: Lanes) -> _Block:
        full, short = count_tiles(self._tiles, stop - first)
        return _Block(first, stop, full + short, full)

    def _run(self, at: Position, rows: _Block, panels: Span, own_tiles: Span) -> None:
        """At most a block of panels."""
        tiles, steps, (first_panel, stop_panel) = self._tiles, at.size(self._outer_steps), panels

        def sum_block(first: Lanes, _: list[Lanes]) -> None:
            stop = minimum(first + self._block_steps, steps) if self._is_blocked else steps

            def panel(number: Lanes, _: list[Lanes]) -> None:
                column = number * tiles.columns
                kept = (number - first_panel) * (tiles.block_rows * tiles.columns)
                sums = self._sums + kept if self._is_blocked else self._sums
                piece = _Slice(first, stop, self._panel(at, column, first, stop), column, sums)
                # What is read next: this run's next panel or block, or the next run's first.
                is_last = (number + 1).equals(stop_panel) & (stop < steps)
                next_column = select(is_last, first_panel, number + 1) * tiles.columns
                next_first = select(is_last, stop, select((number + 1) < stop_panel, first, 0))
                ahead = self._panels.packed_address(at, next_column, next_first)
                lanes.loop(*own_tiles, 1, lambda tile, _: self._tile(at, rows, piece, tile, ahead))

            lanes.loop(first_panel, stop_panel, 1, panel)

        if self._is_blocked:
            # An empty sum still needs its epilogue.
            lanes.loop(0, lanes.maximum(steps, 1), self._block_steps, sum_block)
        else:
            sum_block(constant(0), [])

    def _panel(self, at: Position, column: Lanes, first: Lanes, stop: Lanes) -> Pointer:
        """Codes are widened once for all of a run's tiles, into a panel that stays in cache."""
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

        def accumulate(height: int, vectors: int) -> None:
            # Rows past the end repeat the last, and are not stored.
            places = [self._at_row(at, minimum(first + row, stop - 1)) for row in range(height)]
            self._accumulate(at, places, vectors, piece, sums, prefetch)

        def whole() -> None:
            full, short = (
                functools.partial(accumulate, height, tiles.vectors)
                for height in (tiles.rows, tiles.short_rows)
            )
            lanes.branch(is_full, full, (), short)

        is_last = piece.stop.equals(at.size(self._outer_steps)) if self._is_blocked else None
        lanes.when(is_last, lambda: self._prefetch(at, (first, stop), piece.column))
        narrow = functools.partial(accumulate, tiles.rows, self._last_vectors)
        if self._last_vectors == tiles.vectors:
            whole()
        elif self._panel_count == 1:
            narrow()
        else:
            is_whole = piece.column < at.size((self._panel_count - 1) * tiles.columns)
            lanes.branch(is_whole, whole, (), narrow)
        lanes.when(is_last, lambda: self._store(at, (first, stop), piece.column, sums))

    def _accumulate(
        self,
        at: Position,
        places: list[Position],
        vectors: int,
        piece: _Slice,
        sums: Pointer,
        prefetch: tuple[Pointer, Lanes] | None,
    ) -> None:
        tiles = self._tiles
        lines = range(0, len(places) * tiles.columns, tiles.columns)
        slots = [sums + (line + n * tiles.lanes) for line in lines for n in range(vectors)]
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

        def later(row: Row, origin: Lanes, offset: Lanes) -> Pointer:
            """A constant offset from a pointer costs no instruction."""
            stride = sizes.slope(moving, loop)
            return (
                row(origin) + offset * stride if isinstance(stride, int) else row(origin + offset)
            )

        def step(term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            return products.step(left, [panel], term, sums)

        def unrolled(number: Lanes, sums: list[Lanes]) -> list[Lanes]:
            if prefetch is not None:
                (prefetch[0] + number * prefetch[1]).prefetch()
            origin = first + number * self._pass
            lines = panel + origin * products.width
            shifted = [functools.partial(later, row, origin) for row in left]
            for offset in range(0, self._pass, products.group):
                sums = products.step(shifted, [lines], constant(offset), sums)
                keep_loads_apart()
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
        self._epilogues = Epilogues(frame, product, epilogues, self._tiles.columns)
        self._batch, self._rows = batch_and_row_loops(product)

    def build(self) -> tuple[Size, Size]:
        tiles, start, frame = self._tiles, self._start, self._frame
        row_count = self._product.count(self._rows)
        blocks = sizes.ceil_div(row_count, tiles.block_rows)
        # Whole tiles are dealt evenly to the blocks, and a block's to the items of each panel.
        tile_count = sizes.ceil_div(row_count, tiles.rows)
        parts = sizes.maximum(tile_count // (sizes.maximum(blocks, 1) * _TILES_IN_AN_ITEM), 1)
        ranges = self._ranges.with_loops({"_block": blocks, "_panel": self._panel_count})
        loops, items = [*self._batch, "_block", "_panel"], start.size(parts)

        def run(carried: list[Lanes]) -> list[Lanes]:
            (item,) = carried
            at, part = start.within(ranges).unflatten(item // items, loops), item % items
            block, panel, remaining = at.values["_block"], at.values["_panel"], frame.end - item
            first, stop = (
                index * at.size(tile_count) // at.divisor(blocks) * tiles.rows
                for index in (block, block + 1)
            )
            rows = self._cut(first, minimum(stop, at.size(row_count)))
            most = minimum(at.size(self._panel_count) - panel, tiles.block_panels)
            whole = select(part.equals(0), minimum(remaining // items, most), 0)
            panels, count = lanes.maximum(whole, 1), minimum(items - part, remaining)
            own_tiles = (part * rows.tiles // items, (part + count) * rows.tiles // items)
            self._run(at, rows, (panel, panel + panels), own_tiles)
            return [item + panels * count]

        lanes.loop_while(lambda carried: carried[0] < frame.end, run, [frame.begin])
        work = self._product.count(self._batch) * blocks * self._panel_count * parts
        return work, self._grain(sizes.minimum(row_count, _TILES_IN_AN_ITEM * tiles.rows), 1)

    def _at_row(self, at: Position, row: Lanes) -> Position:
        return at.unflatten(row, self._rows)

    def _prefetch(self, at: Position, rows: Span, column: Lanes) -> None:
        lanes.loop(*rows, 1, lambda row, _: self._epilogues.prefetch(at, row, column))

    def _store(self, at: Position, rows: Span, column: Lanes, sums: Pointer) -> None:
        self._epilogues.store(at, rows, column, sums)
