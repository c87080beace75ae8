"""Reads an `oar.grouped_matmul` as a batched product, and finds the rows of its groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Access, LoopNest, first_op
from oarlock_compiler.targets.loops.lanes import Lanes, constant, select
from oarlock_compiler.targets.loops.narrow_floats import narrow
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import BOOL
from oarlock_dialects.ops.experts import GROUPED
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

GROUP, ROW, COLUMN, TERM = "_expert", "_row", "_column", "_term"
# Runs over the entries of `order`.
_PLACE = "_place"

# Whether a kernel takes a group with this many rows.
Takes = Callable[[Lanes], Lanes]


def grouped_op(kernel: ir.Operation) -> ir.Operation | None:
    return first_op(kernel, GROUPED)


@dataclass(frozen=True)
class Block:
    """Some rows of one group, as a range of places in `order`."""

    group: Lanes
    first: Lanes
    stop: Lanes


class Groups(LoopNest):
    """Its loops are those of every row times every matrix. Offsets are i64."""

    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        loads = [value.owner.operation for value in op.operands]
        axes = ([ROW, TERM], [GROUP, TERM, COLUMN], [_PLACE], [GROUP])
        self.left, self.right, self._order, self._ends = map(Access.of, loads, axes)
        self.rows = tensors.shape(op.result)[0]
        self.groups, self.depth, self.columns = tensors.shape(op.operands[1])
        extents = {GROUP: self.groups, COLUMN: self.columns, TERM: self.depth}
        ranges = ranges.with_loops({**extents, ROW: self.rows, _PLACE: self.rows})
        sums = dtypes.signless(dtypes.widened(tensors.dtype(op.result)))
        super().__init__(op, sums, [self.left, self.right], ranges, [GROUP, ROW, COLUMN], [TERM])

    def row(self, at: Position, place: Lanes) -> Lanes:
        listed = at.at({_PLACE: place}).load(self._order)
        return lanes.maximum(lanes.minimum(listed, at.size(self.rows) - 1), 0)

    def store(self, at: Position, place: Lanes, column: Lanes, sums: Lanes) -> None:
        """The lanes are adjacent columns, from a multiple of their number."""
        here = at.at({ROW: self.row(at, place)}).run(column, [COLUMN], sums.width)
        offset = sizes.dimension(ROW) * self.columns + sizes.dimension(COLUMN)
        here.store(at.frame.result, offset, narrow(sums, tensors.dtype(self.op.result)))

    def most_blocks(self, height: int) -> Size:
        """However the rows fall, and counting those of no group as one more."""
        return self.ranges.apply("min", self.rows // height + self.groups + 1, self.rows)

    def count_blocks(self, at: Position, height: int, takes: Takes | None) -> tuple[Lanes, Lanes]:
        """Their number, and the first place that is in no group."""

        def add(block: Block, carried: list[Lanes]) -> list[Lanes]:
            return [carried[0] + _blocks_in(block, height, takes)]

        end, count = self._fold(at, add, [constant(0)])
        return count, end

    def find_block(self, at: Position, number: Lanes, height: int, takes: Takes | None) -> Block:
        """After the groups' own come those of the group `groups`, and then empty ones."""

        def look(whole: Block, carried: list[Lanes]) -> list[Lanes]:
            left, *found = carried
            count = _blocks_in(whole, height, takes)
            here = (whole.group, whole.first + left * height, whole.stop)
            # Compared without a sign, since `left` is negative once the block is found.
            is_here = left.compare("lt", count, BOOL)
            return [left - count, *map(select, [is_here] * len(here), here, found)]

        none = [at.size(self.groups), constant(0), at.size(self.rows)]
        end, left, group, first, stop = self._fold(at, look, [number, *none])
        first = select(left < 0, first, end + left * height)
        return Block(group, first, lanes.minimum(first + height, stop))

    def _fold(
        self,
        at: Position,
        step: Callable[[Block, list[Lanes]], list[Lanes]],
        start: Sequence[Lanes],
    ) -> list[Lanes]:
        """The last end, and then what the steps have carried through the groups."""

        def visit(here: Position, carried: list[Lanes]) -> list[Lanes]:
            first, *values = carried
            stop = lanes.minimum(lanes.maximum(here.load(self._ends), first), at.size(self.rows))
            return [stop, *step(Block(here.values[GROUP], first, stop), values)]

        return at.nest([GROUP], visit, [constant(0), *start])


def _blocks_in(whole: Block, height: int, takes: Takes | None) -> Lanes:
    rows = whole.stop - whole.first
    count = (rows + (height - 1)) // height
    return count if takes is None else select(takes(rows), count, 0)
