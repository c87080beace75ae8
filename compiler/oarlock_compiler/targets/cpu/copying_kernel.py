"""A contraction whose right factor has not been packed: a gradient, or a weight that is trained.

A work item is a strip of rows in a group of panels. A thread takes its neighbouring items together,
so that each block of the right factor is copied once for all of them, and then stays in L2.

    for each run of items (batch, group of panels, strips of rows):
      for each block of the sum:
        copy the panels
        for each strip:
          copy it, unless its terms are near each other
          for each panel:
            for each tile of rows:
              accumulate in registers; after the last block, apply the epilogues and store

While a tile accumulates, it prefetches for its own epilogues, and its share of the next copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.cpu.contraction_kernel import ONE_STEP, TASK_PRODUCTS, UNROLL
from oarlock_compiler.targets.cpu.epilogues import Epilogues, batch_and_row_loops
from oarlock_compiler.targets.cpu.factor_copies import LeftStrip, RightBlock, Span, are_near
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.llvm_faults import keep_loads_apart
from oarlock_compiler.targets.cpu.panels import is_packed
from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_compiler.targets.cpu.tiling import choose_copied_tiles, panel_bytes
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

# A task copies the panels anew, so it has several strips, unless that would leave too few tasks.
_STRIPS_IN_A_TASK = 4
_FEWEST_TASKS = 16
_SHORTEST_DYNAMIC_BLOCK = 512
_MANY_ROWS = 512


def needs_copies(product: Generic, processor: Processor) -> bool:
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    if product.is_scaled:
        return False
    ranges, terms = product.ranges.with_loops({ONE_STEP: 1}), product.reduced or [ONE_STEP]
    width = panel_bytes(processor) // product.dtype.itemsize
    if not is_packed(right, ranges, product.parallel[-1], terms, width):
        return True
    if len(terms) > 1 or left.guards:
        return False
    # Any matrix that is one panel wide counts as packed. Past many rows its copy costs nothing,
    # and the time goes into the epilogue's memory, which only this kernel prefetches.
    rows = ranges.example(product.count(batch_and_row_loops(product)[1]))
    is_tall = product.extent(product.parallel[-1]) == width and rows >= _MANY_ROWS
    return is_tall or not are_near(left, terms[0])


def build_copying_kernel(frame: Frame, product: Generic, *epilogues: Generic) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    return _CopyingKernel(frame, product, epilogues).build()


@dataclass(frozen=True)
class _Block:
    """The panels that have been copied, and the rows that they serve."""

    at: Position
    rows: Span
    terms: Span
    first_panel: Lanes
    panels: Lanes


class _CopyingKernel:
    def __init__(self, frame: Frame, product: Generic, epilogues: Sequence[Generic]) -> None:
        left, right = product.inputs[:2]
        assert left is not None and right is not None
        self._frame, self._product, column = frame, product, product.parallel[-1]
        self._batch, self._rows = batch_and_row_loops(product)
        self._row_count, self._depth = product.count(self._rows), product.count(product.reduced)
        ranges, terms = product.ranges.with_loops({ONE_STEP: 1}), product.reduced or [ONE_STEP]
        self._start = Position(frame, ranges)

        extents = (self._row_count, self._depth, product.extent(column))
        largest = [max(1, ranges.interval(size)[1]) for size in extents]
        # A dynamic sum is taken in blocks that suit its example, unless that is a small one.
        depth = min(largest[1], max(ranges.example(self._depth), _SHORTEST_DYNAMIC_BLOCK))
        tiles = self._tiles = choose_copied_tiles(
            frame.processor, product.dtype.itemsize, largest[0], depth, largest[2]
        )
        self._panels = sizes.ceil_div(product.extent(column), tiles.columns)
        self._is_blocked = largest[1] > tiles.block_depth
        self._kept_rows = min(tiles.block_strips, -(-largest[0] // tiles.strip_rows))
        self._kept_rows *= tiles.strip_rows
        kept = self._kept_rows * tiles.block_panels if self._is_blocked else tiles.rows
        self._sums = frame.scratch(product.dtype, kept * tiles.columns)
        self._epilogues = Epilogues(frame, product, epilogues, tiles.columns)
        self._left = LeftStrip(frame, left, self._rows, terms, tiles)
        self._right = RightBlock(frame, right, column, terms, tiles)

    def build(self) -> tuple[Size, Size]:
        tiles, start, frame = self._tiles, self._start, self._frame
        strips = sizes.ceil_div(self._row_count, tiles.strip_rows)
        groups = sizes.ceil_div(self._panels, tiles.block_panels)

        def run(carried: list[Lanes]) -> list[Lanes]:
            (item,) = carried
            leading, strip = item // start.divisor(strips), item % start.divisor(strips)
            batch, group = leading // start.divisor(groups), leading % start.divisor(groups)
            count = minimum(start.size(strips) - strip, frame.end - item)
            count = minimum(count, tiles.block_strips) if self._is_blocked else count
            stop = minimum((strip + count) * tiles.strip_rows, start.size(self._row_count))
            rows = (strip * tiles.strip_rows, stop)
            self._run(start.unflatten(batch, self._batch), rows, group * tiles.block_panels)
            return [item + count]

        lanes.loop_while(lambda carried: carried[0] < frame.end, run, [frame.begin])
        work = self._product.count(self._batch) * groups * strips
        products = sizes.minimum(self._row_count, tiles.strip_rows) * self._depth * tiles.columns
        grain = sizes.ceil_div(TASK_PRODUCTS, sizes.maximum(products * tiles.block_panels, 1))
        shared = sizes.minimum(sizes.minimum(strips, _STRIPS_IN_A_TASK), work // _FEWEST_TASKS)
        return work, sizes.maximum(grain, shared)

    def _run(self, at: Position, rows: Span, first_panel: Lanes) -> None:
        tiles, depth = self._tiles, at.size(self._depth)
        panels = minimum(at.size(self._panels) - first_panel, tiles.block_panels)

        def visit_block(first_term: Lanes, _: list[Lanes]) -> None:
            terms = (first_term, minimum(first_term + tiles.block_depth, depth))
            block = _Block(at, rows, terms, first_panel, panels)
            self._right.fill(at, first_panel * tiles.columns, panels, terms)
            lanes.loop(*rows, tiles.strip_rows, lambda first, _: self._strip(block, first))

        if self._is_blocked:
            # An empty sum still needs its epilogue.
            lanes.loop(0, lanes.maximum(depth, 1), tiles.block_depth, visit_block)
        else:
            visit_block(constant(0), [])

    def _strip(self, block: _Block, first_row: Lanes) -> None:
        strip = (first_row, minimum(first_row + self._tiles.strip_rows, block.rows[1]))
        self._left.fill(block.at, strip, block.terms)

        def visit_panel(panel: Lanes, _: list[Lanes]) -> None:
            lanes.loop(
                *strip, self._tiles.rows, lambda row, _: self._tile(block, strip, panel, row)
            )

        lanes.loop(0, block.panels, 1, visit_panel)

    def _tile(self, block: _Block, strip: Span, panel: Lanes, row: Lanes) -> None:
        tiles, at, terms = self._tiles, block.at, block.terms
        column = (block.first_panel + panel) * tiles.columns
        kept = (panel * self._kept_rows + (row - block.rows[0])) * tiles.columns
        sums = self._sums + kept if self._is_blocked else self._sums
        is_last = terms[1].equals(at.size(self._depth)) if self._is_blocked else None
        # The strip's pauses before this tile's.
        paused = panel * tiles.strip_rows + (row - strip[0])

        def pause(number: Lanes) -> None:
            lanes.when(is_last, lambda: self._epilogues.prefetch(at, row + number, column))
            self._left.prefetch(at, strip[0] + tiles.strip_rows, terms, paused + number)
            earlier = (strip[0] - block.rows[0]) * tiles.block_panels + paused + number
            self._prefetch_right(block, earlier)

        left = self._left.tile(at, (strip[0], terms[0]), row, strip[1])
        self._accumulate(*left, self._right.panel(panel), terms, sums, pause)
        done = (row, minimum(row + tiles.rows, strip[1]))
        lanes.when(is_last, lambda: self._epilogues.store(at, done, column, sums))

    def _prefetch_right(self, block: _Block, share: Lanes) -> None:
        """Of the block that is copied next, if the next items are this thread's."""
        tiles, (_, stop) = self._tiles, block.terms
        goes_on = stop < block.at.size(self._depth)
        panel = lanes.select(goes_on, block.first_panel, block.first_panel + tiles.block_panels)
        self._right.prefetch(block.at, panel * tiles.columns, lanes.select(goes_on, stop, 0), share)

    def _accumulate(
        self,
        rows: Sequence[Pointer],
        stride: Lanes,
        panel: Pointer,
        terms: Span,
        sums: Pointer,
        pause: Callable[[Lanes], None],
    ) -> None:
        """The sum pauses once for each row, so that prefetches come a few at a time."""
        tiles, count = self._tiles, terms[1] - terms[0]
        slots = [sums + n * tiles.lanes for n in range(tiles.rows * tiles.vectors)]
        values = [constant(0, self._product.dtype, tiles.lanes)] * len(slots)
        if self._is_blocked:
            values = lanes.branch(
                terms[0] > 0, lambda: [s.load(tiles.lanes) for s in slots], values
            )

        def step(term: Lanes, running: list[Lanes]) -> list[Lanes]:
            line, offset = panel + term * tiles.columns, term * stride
            right = [(line + n).load(tiles.lanes) for n in range(0, tiles.columns, tiles.lanes)]
            added: list[Lanes] = []
            for row in rows:
                element = (row + offset).load().spread(tiles.lanes)
                for part in right:
                    added.append(lanes.multiply_add(element, part, running[len(added)]))
            return added

        def unrolled(first: Lanes, running: list[Lanes]) -> list[Lanes]:
            for offset in range(UNROLL):
                running = step(first + offset, running)
                keep_loads_apart()
            return running

        def stretch(number: Lanes, running: list[Lanes]) -> list[Lanes]:
            pause(number)
            ends = (n * (count // UNROLL) // tiles.rows * UNROLL for n in (number, number + 1))
            return lanes.loop(next(ends), next(ends), UNROLL, unrolled, running)

        values = lanes.loop(0, constant(tiles.rows), 1, stretch, values)
        if self._depth % UNROLL != 0:
            values = lanes.loop(count & -UNROLL, count, 1, step, values)
        for slot, value in zip(slots, values, strict=True):
            slot.store(value)
