"""The tier that serves any contraction on any GPU, with no matrix instructions.

A block's threads form a square, and each holds patches of 4x4 sums. In each turn they load one step
of both factors into registers, multiply the step before from shared memory, and then put the new
one there, so that the loads are in flight during the arithmetic.
"""

from __future__ import annotations

from oarlock_compiler.targets.base import LaunchShape
from oarlock_compiler.targets.gpu.contraction import (
    Contraction,
    Factor,
    Place,
    Tier,
    Tiling,
    suffix_of,
)
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_dialects.dtypes import F32, DType

_SIDE, _PATCH = 16, 4
# The rows or columns that one patch of each thread covers.
_SPAN = _SIDE * _PATCH
_STEP = 16


def simt_tier(contraction: Contraction) -> Tier:
    small = Tile(_SPAN, _SPAN, _STEP)
    if contraction.product.dtype != F32:
        return Tier([small], _build)
    width = choose_width(contraction.shape.columns, (2 * _SPAN, _SPAN), contraction.ranges)
    return Tier([Tile(2 * _SPAN, width, _STEP), small], _build)


def _build(contraction: Contraction, variant: Variant) -> list[LaunchShape]:
    frame = Frame(contraction.kernel, BLOCK_THREADS, suffix_of("simt", variant))
    tiling = Tiling(contraction, variant, frame)
    with frame.building():
        kernel = _SimtKernel(contraction, tiling)
        frame.for_each_block(
            frame.size(tiling.items), lambda item: kernel.tile(tiling.locate(item))
        )
    return tiling.launches()


class _SharedFactor:
    """One step of a factor in shared memory: a line of rows or columns for each term."""

    def __init__(self, tiling: Tiling, factor: Factor, count: int, dtype: DType) -> None:
        self._tiling, self._factor, self._count = tiling, factor, count
        # The padding spreads the stores that transpose over the banks.
        self._pitch = count + _PATCH
        self._memory = tiling.frame.shared(dtype, _STEP * self._pitch)
        # This thread's chunks: each has a row or column, and a term.
        self._chunks = []
        for first in range(0, count * _STEP // _PATCH, BLOCK_THREADS):
            number = tiling.frame.thread() + first
            in_a_line = (_STEP if factor.is_depth_major else count) // _PATCH
            line, start = number // in_a_line, number % in_a_line * _PATCH
            self._chunks.append((line, start) if factor.is_depth_major else (start, line))

    def zeros(self) -> list[Lanes]:
        return [lanes.constant(0, held_as(self._factor.access.dtype), _PATCH) for _ in self._chunks]

    def fetch(self, batch: Lanes, origin: Lanes, step: Lanes) -> list[Lanes]:
        factor = self._factor
        return [
            self._tiling.chunk(
                factor, batch, origin + index, step * _STEP + term, _PATCH, factor.is_depth_major
            ).load()
            for index, term in self._chunks
        ]

    def put(self, fetched: list[Lanes]) -> None:
        for (index, term), values in zip(self._chunks, fetched, strict=True):
            wide = narrow_floats.widen(values, self._factor.access.dtype)
            first = self._memory + (term * self._pitch + index)
            if self._factor.is_depth_major:
                for lane in range(_PATCH):
                    (first + lane * self._pitch).store(wide.lane(lane))
            else:
                first.store(wide, aligned=True)

    def patches(self, term: Lanes, index: Lanes) -> list[Lanes]:
        line = self._memory + (term * self._pitch + index)
        return [(line + span).load(_PATCH, aligned=True) for span in range(0, self._count, _SPAN)]


class _SimtKernel:
    def __init__(self, contraction: Contraction, tiling: Tiling) -> None:
        self._tiling, self._dtype = tiling, contraction.product.dtype
        self._left = _SharedFactor(tiling, contraction.left, tiling.tile.rows, self._dtype)
        self._right = _SharedFactor(tiling, contraction.right, tiling.tile.columns, self._dtype)
        thread = tiling.frame.thread()
        self._row, self._column = thread // _SIDE * _PATCH, thread % _SIDE * _PATCH
        self._spans_across = tiling.tile.columns // _SPAN

    def tile(self, place: Place) -> None:
        frame, left, right = self._tiling.frame, self._left, self._right

        def fetch(step: Lanes) -> list[Lanes]:
            return left.fetch(place.batch, place.row, step) + right.fetch(
                place.batch, place.column, step
            )

        def multiply(sums: list[Lanes]) -> list[Lanes]:
            return lanes.loop(frame.index(0), _STEP, 1, self._multiply, sums)

        def turn(step: Lanes, sums: list[Lanes]) -> list[Lanes]:
            nothing = left.zeros()
            fetched = lanes.branch(
                step < place.stop_step, lambda: fetch(step), nothing + right.zeros()
            )
            sums = lanes.branch(step > place.first_step, lambda: multiply(sums), sums)
            frame.barrier()
            left.put(fetched[: len(nothing)])
            right.put(fetched[len(nothing) :])
            frame.barrier()
            return sums

        vectors = self._tiling.tile.rows // _SIDE * self._spans_across
        zeros = [lanes.constant(0, self._dtype, _PATCH)] * vectors
        self._hand_on(place, lanes.loop(place.first_step, place.stop_step + 1, 1, turn, zeros))

    def _multiply(self, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
        patches = self._left.patches(term, self._row)
        rows = [patch.lane(lane) for patch in patches for lane in range(_PATCH)]
        columns = self._right.patches(term, self._column)
        pairs = ((row, column) for row in rows for column in columns)
        return [lanes.multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

    def _hand_on(self, place: Place, sums: list[Lanes]) -> None:
        """In a loop, so that there is one copy of the epilogue. Each turn shifts the sums down."""

        def turn(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            line, span = number // self._spans_across, number % self._spans_across
            row = place.row + self._row + line // _PATCH * _SPAN + line % _PATCH
            column = place.column + self._column + span * _SPAN
            self._tiling.hand_on(place.batch, place.split, row, column, left[0])
            return [*left[1:], left[-1]]

        lanes.loop(self._tiling.frame.index(0), len(sums), 1, turn, sums)
