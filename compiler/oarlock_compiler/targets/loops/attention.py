"""A kernel's `oar.flash` as loops and accesses, and the arithmetic that all targets share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import loop_name
from oarlock_compiler.targets.loops import lanes, narrow_floats, vector_math
from oarlock_compiler.targets.loops.generics import Access, Generic, first_op
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vectorize_body import run_body
from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import BF16, F32, DType
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import HIDDEN, PLAIN, TILE
from oarlock_dialects.program import returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# The loops besides those over the scores.
DEPTH, WIDTH, PART, QUERY_TILE, KEY_TILE = "_depth", "_width", "_part", "_query_tile", "_key_tile"
# A query's peak starts here, so that a tile of -inf gives weights of 0 and not NaN.
LOWEST_PEAK = -dtypes.largest_finite(F32)


def flash_op(kernel: ir.Operation) -> ir.Operation | None:
    return first_op(kernel, "oar.flash")


@dataclass(frozen=True)
class Result:
    """One of a kernel's."""

    number: int
    offset: Size
    dtype: DType

    def store(self, at: Position, value: Lanes) -> None:
        if at.frame.rounds_to_bf16 and self.dtype == BF16:
            rounded = value.cast("arith.truncf", BF16).reinterpret(held_as(BF16))
        else:
            rounded = narrow_floats.narrow(value, self.dtype)
        at.store(at.frame.results[self.number], self.offset, rounded)

    def column(self, number: int) -> Result:
        return Result(self.number, sizes.substitute(self.offset, {WIDTH: number}), self.dtype)


class TiledScores:
    """What attention and its gradients have in common. The op may be any of its kernel's."""

    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        self._given = {
            name: value.owner.operation for name, value in attending.named_operands(op).items()
        }
        twins = [value.owner.operation for value in returned(op.parent)]
        scores = attending.scores_shape(op)
        loops = [loop_name(axis) for axis in range(len(scores))]
        *self.batch_loops, self.query_loop, self.key_loop = loops
        self.batches = sizes.product(scores[:-2])
        self.queries, self.keys = scores[-2:]
        self.depth: int = op.operands[0].type.shape[-1]
        self.width: int = op.operands[2].type.shape[-1]
        self.parts: Size = sizes.product(attribute(twin, "parts", (1,))[0] for twin in twins)
        self.query_tiles, self.key_tiles = (sizes.ceil_div(size, TILE) for size in scores[-2:])
        extents = {DEPTH: self.depth, WIDTH: self.width, PART: self.parts}
        extents |= {QUERY_TILE: self.query_tiles, KEY_TILE: self.key_tiles}
        self.ranges = ranges.with_loops({**dict(zip(loops, scores, strict=True)), **extents})

        self.query = self._access("query", self.query_loop, DEPTH)
        self.key = self._access("key", self.key_loop, DEPTH)
        self.value = self._access("value", self.key_loop, WIDTH)
        self.tiles = self._access("tiles", QUERY_TILE, KEY_TILE) if "tiles" in self._given else None
        self.terms = {
            name: Generic(self._given[name], ranges)
            for name in attending.TERMS
            if name in self._given
        }
        self.softcap: float | None = attribute(op, "softcap")
        self.gain: float = attribute(op, "gain", 1)
        # What each product of a query and a key is multiplied by first.
        self.scale: float = attribute(op, "scale") / (self.softcap or 1)
        self.results = {
            attending.result_name(twin): self._result(number, twin)
            for number, twin in enumerate(twins)
        }

    def loops_of(self, result: str) -> tuple[str, str]:
        """Over the rows and the columns of one of the results."""
        return self.query_loop, WIDTH

    def _access(self, name: str, rows: str, columns: str) -> Access:
        return Access.of(self._given[name], [*self.batch_loops, rows, columns])

    def _result(self, number: int, op: ir.Operation) -> Result:
        rows, columns = self.loops_of(attending.result_name(op))
        outer = [[*self.batch_loops, rows][axis] for axis in attribute(op, "order")]
        index = map(sizes.dimension, [*[PART] * ("parts" in op.attributes), *outer, columns])
        offset = sizes.flatten_index(list(index), tensors.shape(op.result))
        return Result(number, offset, tensors.dtype(op.result))

    @property
    def drops(self) -> bool:
        return "keep" in self.terms

    def cap(self, scaled: Lanes) -> Lanes:
        return scaled if self.softcap is None else vector_math.tanh(scaled) * self.softcap

    def term(self, name: str, at: Position) -> Lanes | None:
        """The mask, the bias or what to keep, if there is one. No lane may be outside."""
        return run_body(self.terms[name], at, {}) if name in self.terms else None

    def tile_state(self, at: Position, query_tile: Lanes, key_tile: Lanes) -> tuple[Lanes, Lanes]:
        """Whether a tile is hidden, and whether it is plain."""
        if self.tiles is None:
            is_plain = self.terms.keys() <= {"keep"}
            return lanes.constant(False, dtypes.BOOL), lanes.constant(is_plain, dtypes.BOOL)
        state = at.at({QUERY_TILE: query_tile, KEY_TILE: key_tile}).load(self.tiles)
        return state.equals(HIDDEN), state.equals(PLAIN)


class Attention(TiledScores):
    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        super().__init__(op, ranges)
        # For the queries, keys and values, if they are codes.
        rows = (self.query_loop, self.key_loop, self.key_loop)
        self.scales = [
            self._access(name, loop, DEPTH)
            for name, loop in zip(attending.SCALES, rows, strict=True)
            if name in self._given
        ]
        self._is_partial = "parts" in op.attributes
        self._empty_is_nan = attribute(op, "empty_is_nan", False)

    @property
    def has_softcap(self) -> bool:
        return self.softcap is not None

    def apply_terms(self, at: Position, capped: Lanes) -> Lanes:
        """The mask and the bias, which a plain tile does without. No lane may be outside."""
        if (mask := self.term("mask", at)) is not None:
            capped = lanes.select(mask, capped, 0.0)
        return capped if (bias := self.term("bias", at)) is None else capped + bias

    def drop(self, at: Position, weight: Lanes) -> Lanes:
        """In any tile, once the weight is part of the total. No lane may be outside."""
        keep = self.term("keep", at)
        return weight if keep is None else lanes.select(keep, weight * self.gain, 0.0)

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
        if "result" not in self.results:
            return
        if not self._is_partial:
            # Any total but an empty row's is at least 1.
            weighted *= lanes.constant(1, F32) / (
                total if self._empty_is_nan else lanes.maximum(0.5, total)
            )
        self.results["result"].store(at, weighted)

    def store_statistics(self, at: Position, peak: Lanes, total: Lanes) -> None:
        """Once for each query, at a position with no lanes."""
        name, first = ("result", self.width) if self._is_partial else ("statistics", 0)
        for column, value in enumerate([peak, total] if name in self.results else [], first):
            self.results[name].column(column).store(at, value)
