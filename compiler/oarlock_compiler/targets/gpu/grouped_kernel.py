"""A grouped matmul with no matrix instructions. Each block takes one tile of one group's rows."""

from __future__ import annotations

from dataclasses import dataclass, field

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu import simt_tiles
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.factors import Chunk, Factor
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.gpu.simt_tiles import PATCH, SPAN, STEP, SharedFactor
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.groups import COLUMN, GROUP, ROW, TERM, Block, Groups
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes


def build_grouped_kernel(kernel: Kernel, groups: Groups) -> LaunchShape:
    """It has blocks for the worst split of the rows, and those that find no rows leave at once."""
    frame = Frame(kernel, BLOCK_THREADS, f"_simt_{SPAN}x{SPAN}")
    across = sizes.ceil_div(groups.columns, SPAN)
    items = groups.most_blocks(SPAN) * across
    with frame.building():
        start, tiles = Position(frame, groups.ranges), _Tiles(frame, groups)

        def item(number: Lanes) -> None:
            block = groups.find_block(start, number // start.divisor(across), SPAN, None)
            column = number % start.divisor(across) * SPAN
            lanes.when(block.first < block.stop, lambda: tiles.run(start, block, column))

        frame.for_each_block(frame.size(items), item)
    return frame.launch(items)


@dataclass(frozen=True)
class _ListedRows(Factor):
    """The left factor, by places in `order`. A tile's spare rows hold anything."""

    groups: Groups = field(kw_only=True)

    @property
    def is_depth_major(self) -> bool:
        return True

    def chunk(
        self, batch: Position, index: Lanes, term: Lanes, width: int | None, along_depth: bool
    ) -> Chunk:
        row = self.groups.row(batch, lanes.minimum(index, batch.size(self.groups.rows) - 1))
        return super().chunk(batch, row, term, width, along_depth)


class _Tiles:
    def __init__(self, frame: Frame, groups: Groups) -> None:
        self._frame, self._groups = frame, groups
        left = _ListedRows(groups.left, [ROW], [TERM], groups=groups)
        self._left = SharedFactor(frame, left, SPAN, groups.dtype)
        self._right = SharedFactor(
            frame, Factor(groups.right, [COLUMN], [TERM]), SPAN, groups.dtype
        )
        self._row, self._column = simt_tiles.first_of_patch(frame)

    def run(self, at: Position, block: Block, first_column: Lanes) -> None:
        groups = self._groups
        has_matrix = block.group < at.size(groups.groups)
        steps = lanes.select(has_matrix, at.size(sizes.ceil_div(groups.depth, STEP)), 0)
        sums = simt_tiles.run_steps(
            self._frame,
            at.at({GROUP: block.group}),
            [(self._left, block.first), (self._right, first_column)],
            (self._frame.index(0), steps),
            self._multiply,
            [lanes.constant(0, groups.dtype, PATCH)] * PATCH,
        )
        for line, values in enumerate(sums):
            self._store(
                at, block, block.first + self._row + line, first_column + self._column, values
            )

    def _multiply(self, step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
        left, right = self._left.patches(term, self._row), self._right.patches(term, self._column)
        return simt_tiles.add_products(left, right, sums)

    def _store(self, at: Position, block: Block, place: Lanes, column: Lanes, sums: Lanes) -> None:
        is_inside = (place < block.stop) & (column < at.size(self._groups.columns))
        lanes.when(is_inside, lambda: self._groups.store(at, place, column, sums))
