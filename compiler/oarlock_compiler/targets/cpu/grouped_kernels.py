"""A grouped matmul, through the kernels of a plain one.

A group of several rows is tiled, and a group of one streams its weights. A group of none has no
work items, so its weights are not read. Only a bound on the number of items is known before the
call: each task takes the same share of the real ones as it was given of that bound.
"""

from __future__ import annotations

from collections.abc import Callable

from oarlock_compiler.targets.cpu.contraction_kernel import TiledKernel
from oarlock_compiler.targets.cpu.factor_copies import Span
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.row_kernel import Streams
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.groups import COLUMN, GROUP, ROW, Groups
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size


def build_tiled_groups(frame: Frame, groups: Groups, least_rows: int) -> tuple[Size, Size]:
    """Also stores the zeros. Returns the number of work items, and how many make a task."""
    return _TiledGroups(frame, groups).build(least_rows)


def build_single_rows(frame: Frame, groups: Groups) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    streams, start = Streams(frame, groups), Position(frame, groups.ranges)
    work = groups.ranges.apply("min", groups.rows, groups.groups) * streams.items

    def has_one(rows: Lanes) -> Lanes:
        return rows.equals(1)

    def item(number: Lanes) -> None:
        block = groups.find_block(start, number // streams.items, 1, has_one)
        at = start.at({GROUP: block.group, ROW: groups.row(start, block.first)})

        def store(column: Lanes, sums: Pointer) -> None:
            groups.store(at, block.first, column, sums.load(streams.width))

        streams.run(at, number % streams.items, store)

    _for_own_share(frame, work, groups.count_blocks(start, 1, has_one)[0] * streams.items, item)
    return work, streams.grain


def _for_own_share(frame: Frame, work: Size, count: Lanes, body: Callable[[Lanes], None]) -> None:
    bound = Position(frame, frame.ranges).divisor(work)
    first, stop = (edge * count // bound for edge in (frame.begin, frame.end))
    lanes.loop(first, stop, 1, lambda number, _: body(number))


class _TiledGroups(TiledKernel):
    def __init__(self, frame: Frame, groups: Groups) -> None:
        super().__init__(frame, groups)
        self._groups = groups

    def build(self, least_rows: int) -> tuple[Size, Size]:
        groups, tiles, start = self._groups, self._tiles, self._start
        across = sizes.ceil_div(self._panel_count, tiles.block_panels)
        work = groups.most_blocks(tiles.block_rows) * across

        def takes(rows: Lanes) -> Lanes:
            return rows >= least_rows

        def item(number: Lanes) -> None:
            block = groups.find_block(
                start, number // start.divisor(across), tiles.block_rows, takes
            )
            panel = number % start.divisor(across) * tiles.block_panels
            panels = (
                panel,
                lanes.minimum(panel + tiles.block_panels, start.size(self._panel_count)),
            )
            rows = self._cut(block.first, block.stop)
            self._run(start.at({GROUP: block.group}), rows, panels, (lanes.constant(0), rows.tiles))

        blocks, end = groups.count_blocks(start, tiles.block_rows, takes)
        _for_own_share(self._frame, work, blocks * start.size(across), item)
        _for_own_share(
            self._frame, work, start.size(groups.rows) - end, lambda n: self._zero(end + n)
        )
        typical_rows = sizes.ceil_div(groups.rows, sizes.maximum(groups.groups, 1))
        return work, self._grain(sizes.minimum(typical_rows, tiles.block_rows), tiles.block_panels)

    def _zero(self, place: Lanes) -> None:
        groups, width = self._groups, self._tiles.lanes
        zeros = lanes.constant(0, groups.dtype, width)

        def store(column: Lanes, _: list[Lanes]) -> None:
            groups.store(self._start, place, column, zeros)

        lanes.loop(0, self._start.size(groups.extent(COLUMN)), width, store)

    def _at_row(self, at: Position, row: Lanes) -> Position:
        return at.at({ROW: self._groups.row(at, row)})

    def _prefetch(self, at: Position, rows: Span, column: Lanes) -> None:
        """Nothing: an expert's sum is long, and it has no epilogue."""

    def _store(self, at: Position, rows: Span, column: Lanes, sums: Pointer) -> None:
        (first, stop), width = rows, self._tiles.columns

        def store(place: Lanes, _: list[Lanes]) -> None:
            self._groups.store(at, place, column, (sums + (place - first) * width).load(width))

        lanes.loop(first, stop, 1, store)
