"""The gradients of attention as sweeps, for any tier.

A block owns a tile of queries or of keys, and goes through the other side's tiles. The gradient by
the queries thus takes one sweep, and those by the keys and values another. Both compute the scores,
which costs two products more than atomic sums would, but gives the same result on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.flash import in_groups_of_batches
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.attention import DEPTH, WIDTH
from oarlock_compiler.targets.loops.attention_gradient import AttentionGradient
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.ops.attending import TILE

# With more columns than this, the sums by the keys and the values do not fit in registers together.
_MOST_COLUMNS = 256


class Sweep:
    def __init__(self, kernel: Kernel, gradient: AttentionGradient, wanted: Sequence[str]) -> None:
        self.kernel, self.gradient = kernel, gradient
        self.owns_keys = "query" not in wanted
        self.suffix = "_" + "_".join(wanted)
        # The result that sums slopes times the other side's first factor, if it is wanted. That by
        # the values sums weights times its second.
        self.by_slopes = next((name for name in wanted if name != "value"), None)
        self.by_weights = "value" if "value" in wanted else None

        query, key = gradient.query_loop, gradient.key_loop
        sides = [
            [
                Factor(gradient.query, [query], [DEPTH]),
                Factor(gradient.cotangent, [query], [WIDTH]),
            ],
            [Factor(gradient.key, [key], [DEPTH]), Factor(gradient.value, [key], [WIDTH])],
        ]
        self.own_factors, self.other_factors = sides[:: -1 if self.owns_keys else 1]
        self.own_loop, self.other_loop = (key, query) if self.owns_keys else (query, key)
        self.owned, self.others = (
            gradient.ranges.extents[x] for x in (self.own_loop, self.other_loop)
        )
        self.items = gradient.batches * sizes.ceil_div(self.owned, TILE)

    def locate(self, frame: Frame, item: Lanes) -> tuple[Lanes, Lanes]:
        """A batch and a first row. Under a causal mask, those that take longest come first."""
        at = Position(frame, self.gradient.ranges)
        counts = (sizes.ceil_div(self.owned, TILE), self.gradient.batches)
        tiles, batches = (at.divisor(count).resize(item.dtype) for count in counts)
        batch, turn = in_groups_of_batches(item, tiles, batches)
        return batch, (turn if self.owns_keys else tiles - 1 - turn) * TILE

    def in_batch(self, frame: Frame, batch: Lanes) -> Position:
        return Position(frame, self.gradient.ranges).unflatten(batch, self.gradient.batch_loops)

    def tile_state(self, at: Position, own_tile: Lanes, other_tile: Lanes) -> tuple[Lanes, Lanes]:
        query, key = (other_tile, own_tile) if self.owns_keys else (own_tile, other_tile)
        return self.gradient.tile_state(at, query, key)

    def store(self, at: Position, name: str, row: Lanes, column: Lanes, sums: Lanes) -> None:
        """Takes the sums of some adjacent columns, which may lie outside the result."""
        gradient, (_, columns) = self.gradient, self.gradient.loops_of(name)

        def inside() -> None:
            here = at.at({self.own_loop: row}).run(column, [columns], sums.width)
            gradient.results[name].store(here, sums if name == "value" else sums * gradient.scale)

        stops = (at.size(at.ranges.extents[loop]) for loop in (self.own_loop, columns))
        lanes.when((row < next(stops)) & (column < next(stops)), inside)


GradientTier = Callable[[Sweep], LaunchShape]


def sweeps_of(kernel: Kernel, gradient: AttentionGradient) -> list[Sweep]:
    is_wide = gradient.depth + gradient.width > _MOST_COLUMNS
    groups = [["query"], *([["key"], ["value"]] if is_wide else [["key", "value"]])]
    wanted = ([name for name in group if name in gradient.results] for group in groups)
    return [Sweep(kernel, gradient, names) for names in wanted if names]
