"""Flash attention on any GPU, with no matrix instructions.

A block takes a tile of queries, and each thread has a patch of each tile of scores. The weights
pass through shared memory, and the operands come in steps, so that any head fits in 48 KB.
"""

from __future__ import annotations

import functools
import math

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu import simt_tiles
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.flash import Flash, suffix_of
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.simt_tiles import (
    PATCH,
    SIDE,
    SPAN,
    STEP,
    SharedFactor,
    SharedLines,
)
from oarlock_compiler.targets.gpu.team import Team, vector_of
from oarlock_compiler.targets.loops import lanes, vector_math
from oarlock_compiler.targets.loops.attention import LOWEST_PEAK
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.attending import TILE, VISIBLE_SCORE
from oarlock_dialects.sizes import Size


def simt_flash(flash: Flash, is_chosen: Size) -> LaunchShape:
    if flash.attention.scales:
        raise CompileError("attention on codes needs the tensor cores of sm_90")
    frame = Frame(flash.kernel, BLOCK_THREADS, suffix_of("simt", (TILE, TILE)))
    with frame.building():
        flash.build(frame, TILE, _SimtFlash(flash, frame).block)
    return frame.launch(flash.items(TILE) * is_chosen)


class _SimtFlash:
    """Its state is the peaks, this thread's share of the totals, and a vector for each column.

    The lanes of each vector are the thread's four queries.
    """

    def __init__(self, flash: Flash, frame: Frame) -> None:
        assert SPAN == TILE
        self._flash, self._attention, self._frame = flash, flash.attention, frame
        self._spans = math.ceil(flash.attention.width / SPAN)
        self._queries = SharedFactor(frame, flash.query, TILE, F32)
        self._keys = SharedFactor(frame, flash.key, TILE, F32)
        self._values = SharedFactor(frame, flash.value, self._spans * SPAN, F32)
        self._weights = SharedLines(frame, TILE, TILE, F32)
        self._row, self._column = simt_tiles.first_of_patch(frame)
        self._same_queries = Team(frame, SIDE, is_interleaved=False)
        self._same_keys = Team(frame, SIDE, is_interleaved=True)

    def block(self, at: Position, first_query: Lanes) -> None:
        query = first_query + self._row

        def has_seen_nothing(state: list[Lanes]) -> Lanes:
            queries = lanes.lane_numbers(PATCH, query.dtype) + query
            peaks = lanes.select(queries < at.size(self._attention.queries), state[0], 0.0)
            lowest = self._same_keys.all_reduce(peaks.reduce(lanes.minimum), lanes.minimum)
            return lowest < VISIBLE_SCORE

        zeros = constant(0, F32, PATCH)
        start = [constant(LOWEST_PEAK, F32, PATCH), zeros, *[zeros] * (self._spans * PATCH)]
        attend = functools.partial(self._attend, at, first_query)
        peak, total, *sums = self._flash.visit_tiles(
            at, first_query, attend, has_seen_nothing, start
        )
        total = self._same_queries.all_reduce_lanes(total, Lanes.__add__)
        self._store(at, query, peak, total, sums)

    def _attend(
        self,
        at: Position,
        first_query: Lanes,
        first_key: Lanes,
        is_plain: Lanes,
        state: list[Lanes],
    ) -> list[Lanes]:
        frame, (old_peak, total, *sums) = self._frame, state
        scores = self._score(at, first_query, first_key, is_plain)
        highest = functools.reduce(lanes.maximum, scores, old_peak)
        peak = self._same_queries.all_reduce_lanes(highest, lanes.maximum)
        decay = vector_math.softmax_weight(old_peak - peak)
        total *= decay
        for number, score in enumerate(scores):
            weight = vector_math.softmax_weight(score - peak)
            self._weights.at(self._column + number, self._row).store(weight, aligned=True)
            total += weight
        if self._attention.drops:
            self._drop(at, first_query + self._row, first_key)

        def multiply(step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            weights = self._weights.patches(step * STEP - first_key + term, self._row)
            return simt_tiles.add_products(self._values.patches(term, self._column), weights, sums)

        stop_key = lanes.minimum(first_key + TILE, at.size(self._attention.keys))
        steps = first_key // STEP, (stop_key + (STEP - 1)) // STEP
        decayed = [column * decay for column in sums]
        values = [(self._values, frame.index(0))]
        return [peak, total, *simt_tiles.run_steps(frame, at, values, steps, multiply, decayed)]

    def _drop(self, at: Position, query: Lanes, first_key: Lanes) -> None:
        """From the weights that this thread has stored."""
        attention = self._attention

        def turn(number: Lanes, _: list[Lanes]) -> None:
            key, line = first_key + number, self._weights.at(number, self._row)

            def inside() -> None:
                here = at.at({attention.key_loop: key}).run(query, [attention.query_loop], PATCH)
                line.store(attention.drop(here, line.load(PATCH, aligned=True)), aligned=True)

            is_inside = (key < at.size(attention.keys)) & (query < at.size(attention.queries))
            lanes.when(is_inside, inside)

        lanes.loop(self._column, self._column + PATCH, 1, turn)

    def _score(
        self, at: Position, first_query: Lanes, first_key: Lanes, is_plain: Lanes
    ) -> list[Lanes]:
        """A vector for each of this thread's keys."""
        frame, attention = self._frame, self._attention

        def multiply(step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            keys = self._keys.patches(term, self._column)
            return simt_tiles.add_products(keys, self._queries.patches(term, self._row), sums)

        products = simt_tiles.run_steps(
            frame,
            at,
            [(self._queries, first_query), (self._keys, first_key)],
            (frame.index(0), frame.index(math.ceil(attention.depth / STEP))),
            multiply,
            [constant(0, F32, PATCH)] * PATCH,
        )
        query, key = first_query + self._row, first_key + self._column

        def finish(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            """Each turn shifts the scores down, so that there is one copy of the mask."""

            def with_terms() -> list[Lanes]:
                here = at.at({attention.key_loop: key + number})
                return [
                    attention.apply_terms(here.run(query, [attention.query_loop], PATCH), score)
                ]

            score = attention.cap(left[0] * attention.scale)
            is_key = key + number < at.size(attention.keys)
            has_terms = ~is_plain & is_key & (query < at.size(attention.queries))
            (biased,) = lanes.branch(has_terms, with_terms, [score])
            return [*left[1:], lanes.select(is_key, biased, -math.inf)]

        return lanes.loop(frame.index(0), PATCH, 1, finish, products)

    def _store(
        self, at: Position, query: Lanes, peak: Lanes, total: Lanes, sums: list[Lanes]
    ) -> None:
        """Each turn takes lane 0, and shifts the lanes down."""

        def row(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            peak, total, *columns = left
            for span in range(self._spans):
                line = vector_of([x.lane(0) for x in columns[span * PATCH : (span + 1) * PATCH]])
                column = self._column + span * SPAN
                self._flash.store(at, query + number, column, line, peak.lane(0), total.lane(0))
            return [vector.shuffle(vector, range(1, PATCH + 1)) for vector in left]

        lanes.loop(self._frame.index(0), PATCH, 1, row, [peak, total, *sums])
