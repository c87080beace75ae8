"""The tier for any GPU whose matrix instruction a `MatrixInstruction` describes.

Warps stand in a grid over the tile, and each covers its part with the instruction's matrices. As in
the SIMT tier, the next step of the factors waits in registers while this one is multiplied from
shared memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.contraction import Contraction, Place, Tier, Tiling, suffix_of
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS, Gpu
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.matrix_instruction import Fragment, MatrixInstruction
from oarlock_compiler.targets.gpu.team import vector_of
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS, Pointer, held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import operations
from oarlock_dialects.dtypes import F32

# With these, each thread fetches at least one whole access of each factor in a step.
_SHORTEST_SIDE, _SHORTEST_LINE_BYTES = 64, 64
_MOST_FINISHED_COLUMNS = WIDEST_ACCESS // F32.itemsize


def matrix_tier(contraction: Contraction, instructions: Sequence[MatrixInstruction]) -> Tier | None:
    """With the first instruction that multiplies these factors as they are stored, if any does."""
    gpu, left, right = contraction.kernel.gpu, contraction.left, contraction.right
    if contraction.product.is_scaled or contraction.product.dtype != F32:
        return None
    for instruction in instructions:
        if left.access.dtype == right.access.dtype == instruction.dtype:
            product = _Product(instruction, gpu)
            rows, columns, depth = product.smallest_tile
            width = choose_width(
                contraction.shape.columns, (2 * columns, columns), contraction.ranges
            )
            line_bytes = depth * instruction.dtype.itemsize + WIDEST_ACCESS
            fits = (2 * rows + width) * line_bytes <= gpu.shared_bytes
            tiles = [*[Tile(2 * rows, width, depth)] * fits, Tile(rows, columns, depth)]
            return Tier(tiles, functools.partial(_build, product))
    return None


class _Product:
    """The instruction, with its operands exchanged if that gives a lane more adjacent columns."""

    def __init__(self, instruction: MatrixInstruction, gpu: Gpu) -> None:
        self._function, self.depth = instruction.function, instruction.depth
        self.rows, self.columns = instruction.rows, instruction.columns
        self.left, self.right, self.sums = instruction.fragments(gpu.warp_size)
        most = _MOST_FINISHED_COLUMNS
        self._is_exchanged = self.sums.transposed().run(most) > self.sums.run(most)
        if self._is_exchanged:
            self.rows, self.columns = self.columns, self.rows
            self.left, self.right, self.sums = self.right, self.left, self.sums.transposed()
        warps = BLOCK_THREADS // gpu.warp_size
        self.warps_down = 1 << (warps.bit_length() - 1) // 2
        self.warps_across = warps // self.warps_down
        self.smallest_tile = (
            max(_SHORTEST_SIDE, self.warps_down * self.rows),
            max(_SHORTEST_SIDE, self.warps_across * self.columns),
            max(_SHORTEST_LINE_BYTES // instruction.dtype.itemsize, self.depth),
        )

    def add(self, left: Lanes, right: Lanes, sums: Lanes) -> Lanes:
        factors = (right, left) if self._is_exchanged else (left, right)
        operands = [operand.value for operand in (*factors, sums)]
        op = operations.create("oar.extern", operands, [sums.value.type], callee=self._function)
        return Lanes(op.result, sums.dtype, sums.width)


def _build(product: _Product, contraction: Contraction, variant: Variant) -> list[LaunchShape]:
    frame = Frame(contraction.kernel, BLOCK_THREADS, suffix_of("matrix", variant))
    tiling = Tiling(contraction, variant, frame)
    with frame.building():
        kernel = _MatrixKernel(product, contraction, tiling)
        frame.for_each_block(
            frame.size(tiling.items), lambda item: kernel.tile(tiling.locate(item))
        )
    return tiling.launches()


class _SharedStep:
    """One step of a factor in shared memory, with a line of terms for each row or column."""

    def __init__(self, frame: Frame, factor: Factor, count: int, depth: int) -> None:
        self._factor, self._depth, self._dtype = factor, depth, factor.access.dtype
        self._width = WIDEST_ACCESS // self._dtype.itemsize
        # The padding spreads neighbouring lines over the banks.
        self._pitch = depth + self._width
        self._memory = frame.shared(self._dtype, count * self._pitch)
        # This thread's chunks: each has a row or column, and a term.
        self._chunks = []
        in_a_line = (depth if factor.is_depth_major else count) // self._width
        for first in range(0, count * depth // self._width, BLOCK_THREADS):
            number = frame.thread() + first
            line, start = number // in_a_line, number % in_a_line * self._width
            self._chunks.append((line, start) if factor.is_depth_major else (start, line))

    def at(self, index: Lanes, term: Lanes) -> Pointer:
        return self._memory + (index * self._pitch + term)

    def fetch(self, batch: Position, origin: Lanes, step: Lanes, is_wanted: Lanes) -> list[Lanes]:
        factor, first_term, width = self._factor, step * self._depth, self._width

        def load() -> list[Lanes]:
            places = ((origin + index, first_term + term) for index, term in self._chunks)
            return [factor.chunk(batch, *at, width, factor.is_depth_major).load() for at in places]

        zeros = lanes.constant(0, held_as(self._dtype), width)
        return lanes.branch(is_wanted, load, [zeros] * len(self._chunks))

    def put(self, fetched: list[Lanes]) -> None:
        for (index, term), values in zip(self._chunks, fetched, strict=True):
            if self._factor.is_depth_major:
                self.at(index, term).store(values, aligned=True)
            else:
                for lane in range(self._width):
                    (self.at(index, term) + lane * self._pitch).store(values.lane(lane))

    def read(self, fragment: Fragment, first: Pointer, line: int, term: int) -> Lanes:
        """A lane's elements of the matrix that lies so far from the one which `first` is in."""
        run, elements = fragment.run(self._width), []
        for element in range(0, fragment.elements, run):
            down, across = fragment.offset(element)
            start = first + ((line + down) * self._pitch + term + across)
            loaded = start.load(run if run > 1 else None, aligned=True)
            elements += [loaded.lane(number) for number in range(run)]
        return vector_of(elements)


class _MatrixKernel:
    def __init__(self, product: _Product, contraction: Contraction, tiling: Tiling) -> None:
        frame, tile = tiling.frame, tiling.tile
        self._product, self._contraction, self._tiling = product, contraction, tiling
        self._left = _SharedStep(frame, contraction.left, tile.rows, tile.depth)
        self._right = _SharedStep(frame, contraction.right, tile.columns, tile.depth)
        height, width = tile.rows // product.warps_down, tile.columns // product.warps_across
        # Where the matrices start in a warp's part of the tile, and where that part starts.
        self._rows, self._columns = range(0, height, product.rows), range(0, width, product.columns)
        self._thread = frame.thread()
        warp = self._thread // frame.gpu.warp_size
        self._row = warp // product.warps_across * height
        self._column = warp % product.warps_across * width

    def tile(self, place: Place) -> None:
        frame, first, stop = self._tiling.frame, place.first_step, place.stop_step
        batch = self._contraction.in_batch(frame, place.batch)
        origins = [(self._left, place.row), (self._right, place.column)]

        def turn(step: Lanes, sums: list[Lanes]) -> list[Lanes]:
            fetched = [factor.fetch(batch, origin, step, step < stop) for factor, origin in origins]
            new_sums = lanes.branch(step > first, lambda: self._multiply(sums), sums)
            frame.barrier()
            for (factor, _), values in zip(origins, fetched, strict=True):
                factor.put(values)
            frame.barrier()
            return new_sums

        zeros = lanes.constant(0, F32, self._product.sums.elements)
        matrices = len(self._rows) * len(self._columns)
        self._hand_on(place, lanes.loop(first, stop + 1, 1, turn, [zeros] * matrices))

    def _multiply(self, sums: list[Lanes]) -> list[Lanes]:
        product = self._product

        def read(
            factor: _SharedStep, fragment: Fragment, origin: Lanes, lines: range, term: int
        ) -> list[Lanes]:
            own_line, own_term = fragment.place(self._thread)
            first = factor.at(origin + own_line, own_term)
            return [factor.read(fragment, first, line, term) for line in lines]

        for term in range(0, self._tiling.tile.depth, product.depth):
            pairs = itertools.product(
                read(self._left, product.left, self._row, self._rows, term),
                read(self._right, product.right, self._column, self._columns, term),
            )
            sums = [product.add(*pair, total) for pair, total in zip(pairs, sums, strict=True)]
        return sums

    def _hand_on(self, place: Place, sums: list[Lanes]) -> None:
        """In a loop, so that there is one copy of the epilogue. Each turn shifts the sums down."""
        product, elements = self._product, self._product.sums.elements
        run = product.sums.run(_MOST_FINISHED_COLUMNS)
        runs = [
            matrix.shuffle(matrix, range(start, start + run)) if run > 1 else matrix.lane(start)
            for matrix in sums
            for start in range(0, elements, run)
        ]

        def turn(number: Lanes, left: list[Lanes]) -> list[Lanes]:
            matrix = number // (elements // run)
            row, column = product.sums.place(self._thread, number * run)
            row += place.row + self._row + matrix // len(self._columns) * product.rows
            column += place.column + self._column + matrix % len(self._columns) * product.columns
            self._tiling.hand_on(place.batch, place.split, row, column, left[0])
            return [*left[1:], left[-1]]

        lanes.loop(self._tiling.frame.index(0), len(runs), 1, turn, runs)
