"""Flash attention with a block for each query, for calls that would leave a tile nearly empty.

Teams of neighbouring threads share out the keys of each tile, and a team's members share a key's
depth and a value's width. Each team keeps a softmax of its own, and they are merged at the end.
"""

from __future__ import annotations

import functools
import math

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.flash import Flash
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.team import Team
from oarlock_compiler.targets.loops import lanes, narrow_floats, vector_math
from oarlock_compiler.targets.loops.attention import LOWEST_PEAK
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ops.attending import TILE, VISIBLE_SCORE
from oarlock_dialects.sizes import Size

_MEMBERS = 8
_TEAMS = BLOCK_THREADS // _MEMBERS


def few_queries(flash: Flash, is_chosen: Size) -> LaunchShape:
    frame = Frame(flash.kernel, BLOCK_THREADS, "_few")
    with frame.building():
        flash.build(frame, 1, _FewQueries(flash, frame).block)
    return frame.launch(flash.items(1) * is_chosen)


class _FewQueries:
    """Its state is a team's peak and total, and this member's vectors of sums."""

    def __init__(self, flash: Flash, frame: Frame) -> None:
        self._flash, self._attention, self._frame = flash, flash.attention, frame
        self._team = Team(frame, _MEMBERS, is_interleaved=False)
        self._across_teams = Team(frame, _TEAMS, is_interleaved=True)
        self._lanes = WIDEST_ACCESS // flash.key.access.dtype.itemsize

    def _starts(self, count: int) -> list[Lanes]:
        """Of this member's vectors in a row."""
        spans = range(0, count, _MEMBERS * self._lanes)
        return [self._team.member * self._lanes + span for span in spans]

    def _row(self, at: Position, factor: Factor, row: Lanes) -> list[Lanes]:
        if factor is self._flash.value:
            places = [(start, row, False) for start in self._starts(self._attention.width)]
        else:
            places = [(row, start, True) for start in self._starts(self._attention.depth)]
        chunks = (factor.chunk(at, index, term, self._lanes, way) for index, term, way in places)
        vectors = [narrow_floats.widen(chunk.load(), factor.access.dtype) for chunk in chunks]
        if not self._attention.scales:
            return vectors
        number = self._flash.factors.index(factor)
        loop = self._attention.query_loop if number == 0 else self._attention.key_loop
        inside = lanes.minimum(row, at.size(at.ranges.extents[loop] - 1))
        scale = at.at({loop: inside}).load(self._attention.scales[number])
        return [vector * scale for vector in vectors]

    def block(self, at: Position, query: Lanes) -> None:
        flash, merge = self._flash, self._across_teams.all_reduce
        at = at.at({self._attention.query_loop: query})
        columns = self._starts(self._attention.width)
        zeros = [constant(0, F32, self._lanes)] * len(columns)
        own_peak, total, *sums = flash.visit_tiles(
            at,
            query,
            functools.partial(self._attend, at, self._row(at, flash.query, query)),
            lambda state: merge(state[0], lanes.maximum) < VISIBLE_SCORE,
            [constant(LOWEST_PEAK, F32), constant(0, F32), *zeros],
        )
        peak = merge(own_peak, lanes.maximum)
        share = vector_math.softmax_weight(own_peak - peak)
        total, *sums = (merge(value * share, Lanes.__add__) for value in (total, *sums))

        def store() -> None:
            for column, vector in zip(columns, sums, strict=True):
                flash.store(at, query, column, vector, peak, total)

        lanes.when(self._team.number.equals(0), store)

    def _attend(
        self, at: Position, query: list[Lanes], first: Lanes, is_plain: Lanes, state: list[Lanes]
    ) -> list[Lanes]:
        flash, attention = self._flash, self._attention

        def visit(start: Lanes, state: list[Lanes]) -> list[Lanes]:
            (old_peak, total, *sums), key = state, start + self._team.number
            keys, values = self._row(at, flash.key, key), self._row(at, flash.value, key)
            products = constant(0, F32, self._lanes)
            for pair in zip(query, keys, strict=True):
                products = lanes.multiply_add(*pair, products)
            product = self._team.all_reduce(products.reduce(Lanes.__add__), Lanes.__add__)
            capped, is_key = attention.cap(product * attention.scale), key < at.size(attention.keys)
            (score,) = lanes.branch(
                is_key & ~is_plain,
                lambda: [attention.apply_terms(at.at({attention.key_loop: key}), capped)],
                [lanes.select(is_key, capped, -math.inf)],
            )
            peak = lanes.maximum(score, old_peak)
            decay, weight = (vector_math.softmax_weight(x - peak) for x in (old_peak, score))
            last = at.size(attention.keys) - 1
            kept = attention.drop(at.at({attention.key_loop: lanes.minimum(key, last)}), weight)
            pairs = zip(values, sums, strict=True)
            sums = [lanes.multiply_add(kept, value, vector * decay) for value, vector in pairs]
            return [peak, lanes.multiply_add(total, decay, weight), *sums]

        stop = lanes.minimum(first + TILE, at.size(attention.keys))
        return lanes.loop(first, stop, _TEAMS, visit, state)
