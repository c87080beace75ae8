"""A kernel's `oar.flash` as loops and accesses, and the arithmetic that all targets share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_compiler.backend import loop_name
from oarlock_compiler.targets.loops import lanes, narrow_floats, vector_math
from oarlock_compiler.targets.loops.generics import Access, Generic
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vectorize_body import run_body
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.dtypes import BF16, F32
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import HIDDEN, PLAIN, TILE
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# The loops besides those over the scores.
DEPTH, WIDTH, PART, QUERY_TILE, KEY_TILE = "_depth", "_width", "_part", "_query_tile", "_key_tile"
# A query's peak starts here, so that a tile of -inf gives weights of 0 and not NaN.
LOWEST_PEAK = -dtypes.largest_finite(F32)


def flash_op(kernel: ir.Operation) -> ir.Operation | None:
    return next(
        (op for op in operations.ops_in(operations.body(kernel)) if op.name == "oar.flash"), None
    )


class Attention:
    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        given = {
            name: value.owner.operation for name, value in attending.named_operands(op).items()
        }
        scores = attending.scores_shape(op)
        loops = [loop_name(axis) for axis in range(len(scores))]
        *self.batch_loops, self.query_loop, self.key_loop = loops
        self.batches = sizes.product(scores[:-2])
        self.queries, self.keys = scores[-2:]
        self.depth: int = op.operands[0].type.shape[-1]
        self.width: int = op.operands[2].type.shape[-1]
        self.is_partial = "parts" in op.attributes
        self.parts: Size = attribute(op, "parts", (1,))[0]
        self.query_tiles, self.key_tiles = (sizes.ceil_div(size, TILE) for size in scores[-2:])
        extents = {DEPTH: self.depth, WIDTH: self.width, PART: self.parts}
        extents |= {QUERY_TILE: self.query_tiles, KEY_TILE: self.key_tiles}
        self.ranges = ranges.with_loops({**dict(zip(loops, scores, strict=True)), **extents})

        def access(name: str, rows: str, columns: str) -> Access:
            return Access.of(given[name], [*self.batch_loops, rows, columns])

        self.query = access("query", self.query_loop, DEPTH)
        self.key = access("key", self.key_loop, DEPTH)
        self.value = access("value", self.key_loop, WIDTH)
        # For each of those three, if they are codes.
        rows = (self.query_loop, self.key_loop, self.key_loop)
        self.scales = [
            access(name, loop, DEPTH)
            for name, loop in zip(attending.SCALES, rows, strict=True)
            if name in given
        ]
        self.tiles = access("tiles", QUERY_TILE, KEY_TILE) if "tiles" in given else None
        self.terms = {
            name: Generic(given[name], ranges) for name in ("mask", "bias") if name in given
        }
        self.is_tf32: bool = attribute(op, "tf32", False)
        self._softcap: float | None = attribute(op, "softcap")
        self._empty_is_nan = attribute(op, "empty_is_nan", False)
        # What each product of a query and a key is multiplied by first.
        self.scale: float = attribute(op, "scale") / (self._softcap or 1)
        self._result_dtype = tensors.dtype(op.result)
        index = [
            *[PART] * self.is_partial,
            *(loops[axis] for axis in attribute(op, "order")),
            WIDTH,
        ]
        self.result_offset = sizes.flatten_index(
            [*map(sizes.dimension, index)], tensors.shape(op.result)
        )

    @property
    def has_softcap(self) -> bool:
        return self._softcap is not None

    def cap(self, scaled: Lanes) -> Lanes:
        return scaled if self._softcap is None else vector_math.tanh(scaled) * self._softcap

    def apply_terms(self, at: Position, capped: Lanes) -> Lanes:
        """The mask and the bias, which a plain tile does without. No lane may be outside."""
        if "mask" in self.terms:
            capped = lanes.select(run_body(self.terms["mask"], at, {}), capped, 0.0)
        return capped + run_body(self.terms["bias"], at, {}) if "bias" in self.terms else capped

    def tile_state(self, at: Position, query_tile: Lanes, key_tile: Lanes) -> tuple[Lanes, Lanes]:
        """Whether a tile is hidden, and whether it is plain."""
        if self.tiles is None:
            return lanes.constant(False, dtypes.BOOL), lanes.constant(not self.terms, dtypes.BOOL)
        state = at.at({QUERY_TILE: query_tile, KEY_TILE: key_tile}).load(self.tiles)
        return state.equals(HIDDEN), state.equals(PLAIN)

    @property
    def rounds(self) -> int:
        """A second round visits the hidden tiles, for the queries that have seen nothing else."""
        return 1 if self.tiles is None else 2

    def for_each_key_tile(
        self,
        at: Position,
        visit: Callable[[Lanes, list[Lanes]], Sequence[Lanes] | None],
        carried: Sequence[Lanes] = (),
    ) -> list[Lanes]:
        """Those of the position's part."""
        return lanes.loop(*self.key_tiles_of_part(at), 1, visit, carried)

    def key_tiles_of_part(self, at: Position) -> tuple[Lanes, Lanes]:
        """The first, and the one after the last."""
        first, stop = (
            (at.values[PART] + step) * at.size(self.key_tiles) // at.divisor(self.parts)
            for step in (0, 1)
        )
        return first, stop

    def store(self, at: Position, weighted: Lanes, total: Lanes) -> None:
        """Some of a query's weighted values, at a position along WIDTH."""
        if not self.is_partial:
            # Any total but an empty row's is at least 1.
            weighted *= lanes.constant(1, F32) / (
                total if self._empty_is_nan else lanes.maximum(0.5, total)
            )
        if at.frame.rounds_to_bf16 and self._result_dtype == BF16:
            rounded = weighted.cast("arith.truncf", BF16).reinterpret(held_as(BF16))
        else:
            rounded = narrow_floats.narrow(weighted, self._result_dtype)
        at.store(at.frame.result, self.result_offset, rounded)

    def store_statistics(self, at: Position, peak: Lanes, total: Lanes) -> None:
        """Once for each query, at a position with no lanes."""
        for column, value in enumerate([peak, total] if self.is_partial else []):
            offset = sizes.substitute(self.result_offset, {WIDTH: self.width + column})
            at.store(at.frame.result, offset, value)
