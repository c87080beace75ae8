"""What a contraction's kernel does with its finished sums."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.targets.cpu.factor_copies import Span, prefetch_run
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vectorize_body import store_results
from oarlock_dialects import sizes


def batch_and_row_loops(product: Generic) -> tuple[list[str], list[str]]:
    """The loops along which the right factor changes, and the others, but for the columns."""
    right, others = product.inputs[1], product.parallel[:-1]
    assert right is not None
    batch = [loop for loop in others if loop in right.loops]
    return batch, [loop for loop in others if loop not in batch]


class Epilogues:
    """They take the sums of a panel, which is `width` columns wide."""

    def __init__(
        self, frame: Frame, product: Generic, generics: Sequence[Generic], width: int
    ) -> None:
        self._frame, self._product, self._generics, self._width = frame, product, generics, width
        self._rows, self._column = batch_and_row_loops(product)[1], product.parallel[-1]
        self._columns = product.extent(self._column)

    def store(self, at: Position, rows: Span, column: Lanes, sums: Pointer) -> None:
        """Over a range of rows, whose sums lie one after another."""
        width, columns = self._width, self._columns

        def finish(here: Position, line: Pointer) -> None:
            store_results(self._generics, here, {self._product.op.result: line.load(here.width)})

        def whole(row: Position, line: Pointer) -> None:
            finish(row.vector_at(self._column, column, width, is_partial=False), line)

        def partial(row: Position, line: Pointer) -> None:
            row.vector_loop(
                self._column,
                self._frame.lanes_of(self._product.dtype),
                lambda here, _: finish(here, line + (here.values[self._column] - column)),
                bounds=(column, at.size(columns)),
            )

        def each_row(is_whole: bool) -> None:
            def step(row: Lanes, _: list[Lanes]) -> None:
                visit = whole if is_whole else partial
                visit(at.unflatten(row, self._rows), sums + (row - rows[0]) * width)

            lanes.loop(*rows, 1, step)

        if columns % width == 0 or at.ranges.at_most(columns, width - 1):
            each_row(columns % width == 0)
        else:
            is_whole = column + width <= at.size(columns)
            lanes.branch(is_whole, lambda: each_row(True), (), lambda: each_row(False))

    def prefetch(self, at: Position, row: Lanes, column: Lanes) -> None:
        """What they will read and write in one row of a panel."""
        frame = self._frame
        streams = [(result, self._generics[-1].result_offset()) for result in frame.results]
        accesses = (access for generic in self._generics for access in generic.inputs if access)
        streams += [
            (frame.operands[source], offset)
            for source, offset in dict.fromkeys((a.source, a.offset) for a in accesses)
            if sizes.slope(offset, self._column) == 1
            and not sizes.names(offset).isdisjoint(self._rows)
        ]
        here = at.unflatten(row, self._rows).at({self._column: column})
        length = min(self._width, at.ranges.interval(self._columns)[1])
        for buffer, offset in streams:
            prefetch_run(buffer + here.size(offset), length)
