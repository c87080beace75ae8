"""Small matrices in scratch memory, and their products in the register tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from oarlock_compiler.targets.cpu.llvm_faults import keep_loads_apart
from oarlock_compiler.targets.cpu.tiling import Tiles
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_dialects.dtypes import F32

_UNROLL = 4


def add_products(
    lefts: list[Pointer], stride: int, right: Pointer, pitch: int, count: Lanes, sums: list[Lanes]
) -> list[Lanes]:
    """`sums[row] += lefts[row][k * stride] * right[k * pitch :]` for each k below the count."""

    def step(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        line = (right + k * pitch).load(sums[0].width)
        pairs = zip(lefts, sums, strict=True)
        return [
            lanes.multiply_add((left + k * stride).load(), line, total) for left, total in pairs
        ]

    def unrolled(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        for offset in range(_UNROLL):
            sums = step(k + offset, sums)
            keep_loads_apart()
        return sums

    whole = count & -_UNROLL
    return lanes.loop(whole, count, 1, step, lanes.loop(0, whole, _UNROLL, unrolled, sums))


def count_tiles(tiles: Tiles, rows: Lanes) -> tuple[Lanes, Lanes]:
    """The whole register tiles, and then the short ones, that cover some rows most closely."""
    count = (rows + (tiles.rows - 1)) // tiles.rows
    short = lanes.minimum((count * tiles.rows - rows) // (tiles.rows - tiles.short_rows), count)
    return count - short, short


def covered_rows(tiles: Tiles, rows: Lanes) -> Lanes:
    whole, short = count_tiles(tiles, rows)
    return whole * tiles.rows + short * tiles.short_rows


def for_each_rows(tiles: Tiles, count: Lanes, visit: Callable[[list[Lanes]], object]) -> None:
    """Those of each register tile. The last may reach past the count."""

    def rows(height: int) -> Callable[[Lanes, list[Lanes]], None]:
        def tile(first: Lanes, _: list[Lanes]) -> None:
            visit([first + row for row in range(height)])

        return tile

    whole = count_tiles(tiles, count)[0] * tiles.rows
    lanes.loop(0, whole, tiles.rows, rows(tiles.rows))
    lanes.loop(whole, count, tiles.short_rows, rows(tiles.short_rows))


def transposed(rows: list[Lanes]) -> list[Lanes]:
    """Of a square. Each round swaps the blocks beside the diagonal, and then halves them."""
    side = len(rows)
    block = side // 2
    while block:
        low = [n + side - block if n & block else n for n in range(side)]
        high = [n + block for n in low]
        rows = [
            rows[n - block].shuffle(rows[n], high)
            if n & block
            else rows[n].shuffle(rows[n + block], low)
            for n in range(side)
        ]
        block //= 2
    return rows


class Matrix:
    """Rows of f32 that are padded to whole vectors."""

    def __init__(self, tiles: Tiles, columns: int, allocate: Callable[[int], Pointer]) -> None:
        """`allocate` takes the floats in a row."""
        self._tiles = tiles
        self.pitch = -(-columns // tiles.lanes) * tiles.lanes
        self.start = allocate(self.pitch)

    def row(self, number: Lanes) -> Pointer:
        return self.start + number * self.pitch

    def clear(self, rows: Lanes) -> None:
        zeros = constant(0, F32, self._tiles.lanes)
        stop = rows * self.pitch
        lanes.loop(0, stop, self._tiles.lanes, lambda n, _: (self.start + n).store(zeros))

    def transpose_into(self, other: Matrix, rows: Lanes) -> None:
        """In squares of a vector's width."""
        side = self._tiles.lanes

        def square(row: Lanes, column: Lanes) -> None:
            lines = [(self.row(row + n) + column).load(side) for n in range(side)]
            for number, line in enumerate(transposed(lines)):
                (other.row(column + number) + row).store(line)

        def band(row: Lanes, _: list[Lanes]) -> None:
            lanes.loop(constant(0), self.pitch, side, lambda column, _: square(row, column))

        lanes.loop(0, rows, side, band)

    def multiply(
        self,
        left: Matrix,
        right: Matrix,
        rows: Lanes,
        terms: Lanes,
        adds: Lanes | bool = False,
        pause: Callable[[Lanes], None] | None = None,
    ) -> None:
        """Sets its first rows to `left @ right`, or adds that. `pause` gets each tile's number."""
        self._multiply(left, right, (constant(0), rows), terms, False, adds, pause)

    def accumulate(
        self,
        left: Matrix,
        right: Matrix,
        rows: tuple[Lanes, Lanes],
        terms: Lanes,
        is_flipped: bool = False,
    ) -> None:
        """Adds `left @ right`, or with `left` transposed, from a first row and for so many."""
        self._multiply(left, right, rows, terms, is_flipped, adds=True)

    def _multiply(
        self,
        left: Matrix,
        right: Matrix,
        rows: tuple[Lanes, Lanes],
        terms: Lanes,
        is_flipped: bool,
        adds: Lanes | bool,
        pause: Callable[[Lanes], None] | None = None,
    ) -> None:
        (first, count), stride = rows, left.pitch if is_flipped else 1

        def panel(width: int) -> Callable[[Lanes, list[Lanes]], None]:
            def tile(column: Lanes, numbers: list[Lanes]) -> None:
                lefts = [left.start + n if is_flipped else left.row(n) for n in numbers]
                if pause:
                    tile_number = (numbers[0] + (self._tiles.rows - 1)) // self._tiles.rows
                    lanes.when(column.equals(0), lambda: pause(tile_number))
                zeros = [constant(0, F32, width)] * len(numbers)
                sums = add_products(lefts, stride, right.start + column, right.pitch, terms, zeros)
                for number, total in zip(numbers, sums, strict=True):
                    line = self.row(first + number) + column
                    if isinstance(adds, Lanes):
                        line.store(lanes.select(adds, line.load(width) + total, total))
                    else:
                        line.store(line.load(width) + total if adds else total)

            return lambda column, _: for_each_rows(self._tiles, count, lambda n: tile(column, n))

        for start, stop, width in self._panels():
            lanes.loop(constant(start), stop, width, panel(width))

    def _panels(self) -> Iterator[tuple[int, int, int]]:
        """Runs of columns, each with the width of its register tiles."""
        start, width = 0, self._tiles.columns
        while start < self.pitch:
            if count := (self.pitch - start) // width:
                yield start, start + count * width, width
            start, width = start + count * width, width // 2
