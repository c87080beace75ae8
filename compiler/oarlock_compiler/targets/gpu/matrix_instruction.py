"""What the matrix tier needs to know of an instruction that multiplies small matrices."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects.dtypes import BF16, F16, F32, DType
from oarlock_dialects.errors import CompileError

# From a lane of the warp, and an element of that lane's array, to a row and a column of a matrix.
Layout = Callable[[int, int], tuple[int, int]]
_Pair = tuple[int, int]


@dataclass(frozen=True)
class MatrixInstruction:
    """A whole warp multiplies `[rows, depth]` by `[depth, columns]`, and adds that to sums in f32.

    Kernels call `function(result, left, right, sums)` of the source language, with an array of the
    lane's elements for each. Floats of 16 bits come as their bits.
    """

    function: str
    # Of both factors.
    dtype: DType
    rows: int
    columns: int
    depth: int
    left: Layout
    right: Layout
    sums: Layout

    def fragments(self, warp_size: int) -> tuple[Fragment, Fragment, Fragment]:
        """Of the factors, both with terms for columns, and of the sums."""
        if self.dtype not in (BF16, F16, F32):
            raise CompileError(f"{self.function} multiplies {self.dtype}, not bf16, f16 or f32")
        left, right, sums = (
            _fragment(layout, shape, warp_size, f"the layout `{name}` of {self.function}")
            for name, layout, shape in (
                ("left", self.left, (self.rows, self.depth)),
                ("right", self.right, (self.depth, self.columns)),
                ("sums", self.sums, (self.rows, self.columns)),
            )
        )
        return left, right.transposed(), sums


@dataclass(frozen=True)
class Fragment:
    """A layout, as the rows and columns that each bit of a lane's or an element's number adds."""

    lane_bits: tuple[_Pair, ...]
    element_bits: tuple[_Pair, ...]

    @property
    def elements(self) -> int:
        return 1 << len(self.element_bits)

    def transposed(self) -> Fragment:
        return Fragment(
            tuple((column, row) for row, column in self.lane_bits),
            tuple((column, row) for row, column in self.element_bits),
        )

    def run(self, most: int) -> int:
        """How many elements at a time are adjacent in a row. They start at a multiple of that."""
        length = 1
        for step in self.element_bits:
            if length == most or step != (0, length):
                break
            length *= 2
        return length

    def offset(self, element: int) -> _Pair:
        return _add_bits(element, self.element_bits)

    def place(self, lane: Lanes, element: Lanes | None = None) -> tuple[Lanes, Lanes]:
        """Higher bits of either number are ignored."""
        row = column = lanes.constant(0, lane.dtype)
        for number, steps in ((lane, self.lane_bits), (element, self.element_bits)):
            for bit, (down, across) in enumerate(steps):
                if number is not None:
                    is_set = (number >> bit) & 1
                    row, column = row + is_set * down, column + is_set * across
        return row, column


def _add_bits(number: int, steps: tuple[_Pair, ...]) -> _Pair:
    chosen = [step for bit, step in enumerate(steps) if number >> bit & 1]
    return sum(row for row, _ in chosen), sum(column for _, column in chosen)


def _fragment(layout: Layout, shape: _Pair, warp_size: int, subject: str) -> Fragment:
    rows, columns = shape
    elements = rows * columns // warp_size
    if elements < 1 or any(side < 1 or side & (side - 1) for side in shape):
        raise CompileError(
            f"{subject} is of {rows}x{columns}, but needs sides that are powers of two, and an "
            f"element for each of {warp_size} lanes"
        )
    held = {key: layout(*key) for key in itertools.product(range(warp_size), range(elements))}
    if missing := set(itertools.product(range(rows), range(columns))) - set(held.values()):
        raise CompileError(
            f"{subject} gives {min(missing)} of its {rows}x{columns} matrix to none of "
            f"{warp_size} lanes"
        )
    lane_bits = tuple(held[1 << bit, 0] for bit in range(warp_size.bit_length() - 1))
    element_bits = tuple(held[0, 1 << bit] for bit in range(elements.bit_length() - 1))
    for (lane, element), place in held.items():
        if place != _add_bits(element * warp_size + lane, lane_bits + element_bits):
            raise CompileError(
                f"{subject} gives {place} to element {element} of lane {lane}, but each bit of "
                "those numbers must add a fixed number of rows or columns"
            )
    return Fragment(lane_bits, element_bits)
