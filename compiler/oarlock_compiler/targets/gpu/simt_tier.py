"""The tier that serves any contraction on any GPU, with no matrix instructions."""

from __future__ import annotations

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu import simt_tiles
from oarlock_compiler.targets.gpu.contraction import Contraction, Place, Tier, Tiling, suffix_of
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.simt_tiles import PATCH, SIDE, SPAN, STEP, SharedFactor
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects.dtypes import F32


def simt_tier(contraction: Contraction) -> Tier:
    small = Tile(SPAN, SPAN, STEP)
    if contraction.product.dtype != F32:
        return Tier([small], _build)
    width = choose_width(contraction.shape.columns, (2 * SPAN, SPAN), contraction.ranges)
    shared_bytes = STEP * (2 * SPAN + width + 2 * PATCH) * F32.itemsize
    fits = shared_bytes <= contraction.kernel.gpu.shared_bytes
    return Tier([Tile(2 * SPAN, width, STEP), small] if fits else [small], _build)


def _build(contraction: Contraction, variant: Variant) -> list[LaunchShape]:
    frame = Frame(contraction.kernel, BLOCK_THREADS, suffix_of("simt", variant))
    tiling = Tiling(contraction, variant, frame)
    with frame.building():
        kernel = _SimtKernel(contraction, tiling)
        frame.for_each_block(
            frame.size(tiling.items), lambda item: kernel.tile(tiling.locate(item))
        )
    return tiling.launches()


class _SimtKernel:
    def __init__(self, contraction: Contraction, tiling: Tiling) -> None:
        frame, tile = tiling.frame, tiling.tile
        self._contraction, self._tiling = contraction, tiling
        self._dtype = contraction.product.dtype
        self._left = SharedFactor(frame, contraction.left, tile.rows, self._dtype)
        self._right = SharedFactor(frame, contraction.right, tile.columns, self._dtype)
        self._row, self._column = simt_tiles.first_of_patch(frame)
        self._spans_across = tile.columns // SPAN

    def tile(self, place: Place) -> None:
        frame = self._tiling.frame
        vectors = self._tiling.tile.rows // SIDE * self._spans_across
        sums = simt_tiles.run_steps(
            frame,
            self._contraction.in_batch(frame, place.batch),
            [(self._left, place.row), (self._right, place.column)],
            (place.first_step, place.stop_step),
            self._multiply,
            [lanes.constant(0, self._dtype, PATCH)] * vectors,
        )
        self._hand_on(place, sums)

    def _multiply(self, step: Lanes, term: Lanes, sums: list[Lanes]) -> list[Lanes]:
        left, right = self._left.patches(term, self._row), self._right.patches(term, self._column)
        return simt_tiles.add_products(left, right, sums)

    def _hand_on(self, place: Place, sums: list[Lanes]) -> None:
        """In a loop, so that there is one copy of the epilogue. Each turn shifts the sums down."""

        def turn(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            line, span = number // self._spans_across, number % self._spans_across
            row = place.row + self._row + line // PATCH * SPAN + line % PATCH
            column = place.column + self._column + span * SPAN
            self._tiling.hand_on(place.batch, place.split, row, column, left[0])
            return [*left[1:], left[-1]]

        lanes.loop(self._tiling.frame.index(0), len(sums), 1, turn, sums)
