"""An `oar.flash` as work items, each a block of queries over one part of the keys, for any tier."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.attention import DEPTH, PART, WIDTH, Attention
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.dtypes import BOOL
from oarlock_dialects.ops.attending import TILE
from oarlock_dialects.sizes import Size

# The keys and values of this many batches should fit in L2 together.
_BATCHES_IN_A_GROUP = 8


@dataclass(frozen=True)
class Work:
    batch: Lanes
    part: Lanes
    first_query: Lanes


class Flash:
    def __init__(self, kernel: Kernel, attention: Attention) -> None:
        self.kernel, self.attention, self.ranges = kernel, attention, attention.ranges
        self.query = Factor(attention.query, [attention.query_loop], [DEPTH])
        self.key = Factor(attention.key, [attention.key_loop], [DEPTH])
        self.value = Factor(attention.value, [WIDTH], [attention.key_loop])

    @property
    def factors(self) -> list[Factor]:
        return [self.query, self.key, self.value]

    def items(self, height: int) -> Size:
        """With so many queries in a block."""
        attention = self.attention
        return attention.parts * attention.batches * sizes.ceil_div(attention.queries, height)

    def locate(self, frame: Frame, item: Lanes, height: int) -> Work:
        """In the item's type. Under a causal mask the last queries take longest.

        They go first where the GPU hands out the items. A persistent block has a fixed share, so it
        takes pairs of equal cost: the last queries with the first, and so on inwards.
        """
        attention, at = self.attention, Position(frame, self.ranges)
        counts = (attention.parts, sizes.ceil_div(attention.queries, height), attention.batches)
        parts, blocks, batches = (at.divisor(count).resize(item.dtype) for count in counts)
        if frame.is_persistent:
            item = _two_in_a_row(item, parts * blocks * batches, frame.grid().resize(item.dtype))
            number, slot = item // blocks, item % blocks
            batch, part = number // parts, number % parts
            # Every other batch runs backwards, so that the middles of an odd count meet.
            slot = lanes.select((number & 1).equals(0), slot, blocks - 1 - slot)
            block = lanes.select((slot & 1).equals(0), blocks - 1 - slot // 2, slot // 2)
        else:
            number, part = item // parts, item % parts
            batch, turn = in_groups_of_batches(number, blocks, batches)
            block = blocks - 1 - turn
        return Work(*(field.resize(frame.index_dtype) for field in (batch, part, block * height)))

    def in_batch(self, frame: Frame, batch: Lanes, part: Lanes | None = None) -> Position:
        at = Position(frame, self.ranges).unflatten(batch, self.attention.batch_loops)
        return at if part is None else at.at({PART: part})

    def build(self, frame: Frame, height: int, block: Callable[[Position, Lanes], object]) -> None:
        """Runs `block` for each work item, with its position and its first query."""

        def visit(item: Lanes) -> None:
            work = self.locate(frame, item, height)
            block(self.in_batch(frame, work.batch, work.part), work.first_query)

        frame.for_each_block(frame.size(self.items(height)), visit)

    def visit_tiles(
        self,
        at: Position,
        first_query: Lanes,
        attend: Callable[[Lanes, Lanes, list[Lanes]], list[Lanes]],
        has_seen_nothing: Callable[[list[Lanes]], Lanes],
        state: list[Lanes],
    ) -> list[Lanes]:
        """Both rounds, for queries of one tile. `attend` takes a first key, and if it is plain."""
        attention = self.attention

        def one_round(number: Lanes, state: list[Lanes]) -> list[Lanes]:
            def visit(tile: Lanes, state: list[Lanes]) -> list[Lanes]:
                is_hidden, is_plain = attention.tile_state(at, first_query // TILE, tile)
                is_wanted = ~(is_hidden ^ (number > 0))
                return lanes.branch(is_wanted, lambda: attend(tile * TILE, is_plain, state), state)

            is_needed = lanes.constant(True, BOOL)
            (is_needed,) = lanes.branch(number > 0, lambda: [has_seen_nothing(state)], [is_needed])
            return lanes.branch(
                is_needed, lambda: attention.for_each_key_tile(at, visit, state), state
            )

        return lanes.loop(at.size(0), attention.rounds, 1, one_round, state)

    def store(
        self, at: Position, query: Lanes, column: Lanes, sums: Lanes, peak: Lanes, total: Lanes
    ) -> None:
        """Takes the sums of some adjacent columns, which may lie outside the result."""
        attention, row = self.attention, at.at({self.attention.query_loop: query})

        def inside() -> None:
            attention.store(row.run(column, [WIDTH], sums.width), sums, total)
            lanes.when(column.equals(0), lambda: attention.store_statistics(row, peak, total))

        lanes.when((query < at.size(attention.queries)) & (column < attention.width), inside)


def in_groups_of_batches(item: Lanes, blocks: Lanes, batches: Lanes) -> tuple[Lanes, Lanes]:
    """An item's batch and block. A few batches go through their blocks side by side."""
    first = item // blocks // _BATCHES_IN_A_GROUP * _BATCHES_IN_A_GROUP
    number, group = item - first * blocks, lanes.minimum(batches - first, _BATCHES_IN_A_GROUP)
    return first + number % group, number // group


def _two_in_a_row(item: Lanes, count: Lanes, grid: Lanes) -> Lanes:
    """Renumbers the items, so that a block which strides over them gets neighbours in two turns."""
    turn = item // grid
    block, first = item - turn * grid, turn // 2 * 2 * grid
    # Only so many blocks have the second turn.
    pairs = lanes.maximum(count - first, grid) - grid
    return first + block + lanes.minimum(block, pairs) + turn % 2


# Builds the function for the sizes at which its second argument is 1.
FlashTier = Callable[[Flash, Size], LaunchShape]


def suffix_of(tier_name: str, tile: Sequence[int]) -> str:
    return f"_{tier_name}_{tile[0]}x{tile[1]}"
