"""A sweep for attention's gradients on any GPU, with no matrix instructions.

As in simt_flash.py, each thread has a patch of each tile of scores. Its lanes are four of the
block's own rows.
"""

from __future__ import annotations

import math

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu import simt_tiles
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.flash import suffix_of
from oarlock_compiler.targets.gpu.flash_gradient import Sweep
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.simt_tiles import PATCH, SPAN, STEP, SharedFactor, SharedLines
from oarlock_compiler.targets.gpu.team import vector_of
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ops.attending import TILE


def simt_flash_gradient(sweep: Sweep) -> LaunchShape:
    frame = Frame(sweep.kernel, BLOCK_THREADS, sweep.suffix + suffix_of("simt", (TILE, TILE)))
    with frame.building():
        frame.for_each_block(frame.size(sweep.items), _SimtSweep(sweep, frame).block)
    return frame.launch(sweep.items)


class _SimtSweep:
    """Its pairs are of what runs along the depth, and what runs along the width."""

    def __init__(self, sweep: Sweep, frame: Frame) -> None:
        self._sweep, self._gradient, self._frame = sweep, sweep.gradient, frame
        self._columns = (sweep.gradient.depth, sweep.gradient.width)
        self._spans = [math.ceil(columns / SPAN) for columns in self._columns]
        self._results = {
            n: name for n, name in enumerate((sweep.by_slopes, sweep.by_weights)) if name
        }
        # One product runs at a time, so they take turns in this memory.
        self._own_step = SharedLines(frame, STEP, TILE, F32)
        self._other_step = SharedLines(frame, STEP, max(self._spans) * SPAN, F32)
        self._scores = SharedLines(frame, TILE, TILE, F32)
        self._row, self._column = simt_tiles.first_of_patch(frame)

    def block(self, item: Lanes) -> None:
        sweep = self._sweep
        batch, first = sweep.locate(self._frame, item)
        at = sweep.in_batch(self._frame, batch)

        def visit(start: Lanes, sums: list[Lanes]) -> list[Lanes]:
            is_hidden, is_plain = sweep.tile_state(at, first // TILE, start // TILE)
            return lanes.branch(
                ~is_hidden, lambda: self._tile(at, first, start, is_plain, sums), sums
            )

        zeros = [constant(0, F32, PATCH)] * PATCH * sum(self._spans[n] for n in self._results)
        sums = lanes.loop(0, at.size(sweep.others), TILE, visit, zeros)
        for number, own in self._split(sums).items():
            self._store(at, self._results[number], first + self._row, own)

    def _split(self, sums: list[Lanes]) -> dict[int, list[Lanes]]:
        left = iter(sums)
        return {n: [next(left) for _ in range(self._spans[n] * PATCH)] for n in self._results}

    def _tile(
        self, at: Position, first: Lanes, start: Lanes, is_plain: Lanes, sums: list[Lanes]
    ) -> list[Lanes]:
        scores = of_weights = self._product(at, 0, first, start)
        if self._sweep.by_slopes:
            of_weights = self._product(at, 1, first, start)
        own, other = first + self._row, start + self._column
        factors = self._pull_back(at, own, other, is_plain, [*scores, *of_weights])
        return [
            total
            for n, totals in self._split(sums).items()
            for total in self._accumulate(at, n, start, factors[n], totals)
        ]

    def _product(self, at: Position, number: int, first: Lanes, start: Lanes) -> list[Lanes]:
        """A vector for each of this thread's other rows."""
        frame, sweep = self._frame, self._sweep
        own = SharedFactor(frame, sweep.own_factors[number], TILE, F32, self._own_step)
        other = SharedFactor(frame, sweep.other_factors[number], TILE, F32, self._other_step)

        def multiply(step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            patches = other.patches(term, self._column), own.patches(term, self._row)
            return simt_tiles.add_products(*patches, sums)

        steps = frame.index(0), frame.index(math.ceil(self._columns[number] / STEP))
        origins, zeros = [(own, first), (other, start)], [constant(0, F32, PATCH)] * PATCH
        return simt_tiles.run_steps(frame, at, origins, steps, multiply, zeros)

    def _pull_back(
        self, at: Position, own: Lanes, other: Lanes, is_plain: Lanes, products: list[Lanes]
    ) -> tuple[list[Lanes], list[Lanes]]:
        """The slopes and the weights, which are zeros outside the scores."""
        sweep, gradient = self._sweep, self._gradient
        zeros = [constant(0, F32, PATCH)] * 2

        def turn(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            """Each shifts the products down, so that there is one copy of the mask."""

            def inside() -> list[Lanes]:
                here = at.at({sweep.other_loop: other + number}).run(own, [sweep.own_loop], PATCH)
                given = (here, left[0] * gradient.scale, left[PATCH], gradient.row(here))
                return lanes.branch(
                    is_plain,
                    lambda: gradient.pull_back(*given, has_terms=False),
                    zeros,
                    lambda: gradient.pull_back(*given, has_terms=True),
                )

            is_inside = (own < at.size(sweep.owned)) & (other + number < at.size(sweep.others))
            weight, slope = lanes.branch(is_inside, inside, zeros)
            return [*left[1:PATCH], slope, *left[PATCH + 1 :], weight]

        found = lanes.loop(self._frame.index(0), PATCH, 1, turn, products)
        return found[:PATCH], found[PATCH:]

    def _accumulate(
        self, at: Position, number: int, start: Lanes, patch: list[Lanes], sums: list[Lanes]
    ) -> list[Lanes]:
        frame, rows = self._frame, self._sweep.other_factors[number]
        columns = Factor(rows.access, rows.sum_loops, rows.own_loops)
        other = SharedFactor(frame, columns, self._spans[number] * SPAN, F32, self._other_step)
        for line, vector in enumerate(patch):
            self._scores.at(self._column + line, self._row).store(vector, aligned=True)

        def multiply(step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
            scores = self._scores.patches(step * STEP - start + term, self._row)
            return simt_tiles.add_products(other.patches(term, self._column), scores, sums)

        stop = lanes.minimum(start + TILE, at.size(self._sweep.others))
        steps = start // STEP, (stop + (STEP - 1)) // STEP
        return simt_tiles.run_steps(frame, at, [(other, frame.index(0))], steps, multiply, sums)

    def _store(self, at: Position, name: str, own: Lanes, sums: list[Lanes]) -> None:
        """Each turn takes lane 0, and shifts the lanes down."""

        def row(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            for span in range(len(left) // PATCH):
                line = vector_of([x.lane(0) for x in left[span * PATCH : (span + 1) * PATCH]])
                self._sweep.store(at, name, own + number, self._column + span * SPAN, line)
            return [vector.shuffle(vector, range(1, PATCH + 1)) for vector in left]

        lanes.loop(self._frame.index(0), PATCH, 1, row, sums)
