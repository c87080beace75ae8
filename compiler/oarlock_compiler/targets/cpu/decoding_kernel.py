"""Flash attention for too few queries to fill the lanes. It reads keys and values in place."""

from __future__ import annotations

import math

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.loops import lanes, narrow_floats, vector_math
from oarlock_compiler.targets.loops.attention import DEPTH, LOWEST_PEAK, PART, WIDTH, Attention
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ops.attending import TILE, VISIBLE_SCORE
from oarlock_dialects.sizes import Size

# Up to this many queries, this kernel is the faster.
MOST_QUERIES = 3


def build_decoding_kernel(frame: Frame, attention: Attention) -> Size:
    """Returns the number of work items: one for each part, batch and query."""
    kernel, start = _DecodingKernel(frame, attention), Position(frame, attention.ranges)
    count = attention.parts * attention.batches * attention.queries
    loops = [PART, *attention.batch_loops, attention.query_loop]
    frame.for_each_item(count, lambda item: kernel.query(start.unflatten(item, loops)))
    return count


def _load(at: Position, access: Access) -> Lanes:
    return narrow_floats.widen(at.load(access), access.dtype)


class _DecodingKernel:
    def __init__(self, frame: Frame, attention: Attention) -> None:
        self._attention = attention
        self._lanes = 2 * frame.lanes_of(F32)
        # Enough sums in flight to hide the latency of a multiply-add.
        self._wide = min(4 * self._lanes, 1 << attention.width.bit_length() - 1)
        self._query = frame.scratch(F32, attention.depth + self._lanes)
        self._sums = frame.scratch(F32, attention.width + self._wide)
        self._scores = frame.scratch(F32, TILE)

    def query(self, at: Position) -> None:
        attention, wide = self._attention, self._wide

        def copy(here: Position, _: list[Lanes]) -> None:
            scaled = _load(here, attention.query).spread(here.width) * attention.scale
            (self._query + here.values[DEPTH]).store(scaled)

        def one_round(number: Lanes, statistics: list[Lanes]) -> list[Lanes]:
            def visit(tile: Lanes, statistics: list[Lanes]) -> list[Lanes]:
                is_hidden, is_plain = attention.tile_state(
                    at, at.values[attention.query_loop] // TILE, tile
                )
                return lanes.branch(
                    is_hidden.equals(number > 0),
                    lambda: self._attend(at, tile, is_plain, *statistics),
                    statistics,
                )

            return lanes.branch(
                statistics[0] < VISIBLE_SCORE,
                lambda: attention.for_each_key_tile(at, visit, statistics),
                statistics,
            )

        at.vector_loop(DEPTH, self._lanes, copy)
        at.vector_loop(
            WIDTH,
            wide,
            lambda here, _: (self._sums + here.values[WIDTH]).store(constant(0, F32, wide)),
        )
        start = [constant(LOWEST_PEAK, F32), constant(0, F32)]
        peak, total = lanes.loop(constant(0), attention.rounds, 1, one_round, start)
        at.vector_loop(
            WIDTH,
            wide,
            lambda here, _: attention.store(
                here, (self._sums + here.values[WIDTH]).load(wide), total
            ),
        )
        attention.store_statistics(at, peak, total)

    def _attend(
        self, at: Position, tile: Lanes, is_plain: Lanes, old_peak: Lanes, total: Lanes
    ) -> list[Lanes]:
        attention, width = self._attention, self._lanes
        first = tile * TILE
        count = lanes.minimum(at.size(attention.keys) - first, TILE)
        lanes.loop(
            0, count, 1, lambda key, _: (self._scores + key).store(self._score(at, first + key))
        )

        def find_peak(key: Lanes, peak: list[Lanes]) -> list[Lanes]:
            here = at.vector_at(attention.key_loop, first + key, width, True)
            assert here.mask is not None
            capped = attention.cap((self._scores + key).load(width, here.mask))
            (score,) = lanes.branch(
                ~is_plain, lambda: [attention.apply_terms(here, capped)], [capped]
            )
            score = lanes.select(here.mask, score, -math.inf)
            (self._scores + key).store(score)
            return [lanes.maximum(score, peak[0])]

        peak = lanes.loop(0, count, width, find_peak, [old_peak.spread(width)])[0].reduce(
            lanes.maximum
        )

        def weigh(key: Lanes, added: list[Lanes]) -> list[Lanes]:
            weight = vector_math.softmax_weight((self._scores + key).load(width) - peak)
            here = at.vector_at(attention.key_loop, first + key, width, True)
            (self._scores + key).store(attention.drop(here, weight))
            return [added[0] + weight]

        (added,) = lanes.loop(0, count, width, weigh, [constant(0, F32, width)])
        decay = vector_math.softmax_weight(old_peak - peak)

        def accumulate(here: Position, _: list[Lanes]) -> None:
            def step(key: Lanes, sums: list[Lanes]) -> list[Lanes]:
                value = _load(here.at({attention.key_loop: first + key}), attention.value)
                return [lanes.multiply_add((self._scores + key).load(), value, sums[0])]

            sums = self._sums + here.values[WIDTH]
            sums.store(lanes.loop(0, count, 1, step, [sums.load(self._wide) * decay])[0])

        at.vector_loop(WIDTH, self._wide, accumulate)
        return [peak, lanes.multiply_add(total, decay, added.reduce(Lanes.__add__))]

    def _score(self, at: Position, key: Lanes) -> Lanes:
        def step(here: Position, sums: list[Lanes]) -> list[Lanes]:
            query = (self._query + here.values[DEPTH]).load(self._lanes, here.mask)
            return [lanes.multiply_add(query, _load(here, self._attention.key), sums[0])]

        row = at.at({self._attention.key_loop: key})
        (sums,) = row.vector_loop(DEPTH, self._lanes, step, [constant(0, F32, self._lanes)])
        return sums.reduce(Lanes.__add__)
