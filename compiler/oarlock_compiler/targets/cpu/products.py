"""How the registers of a contraction take in its terms, be they floats or integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import llvm, vector

from oarlock_compiler.backend import terms_in_a_group
from oarlock_compiler.targets.cpu.codes import Codes
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.tiling import tile_vectors
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, held_as
from oarlock_dialects.dtypes import F32, I32

# Where a row of the left factor has a term.
Row = Callable[[Lanes], Pointer]


def group_of(product: LoopNest) -> int:
    """The terms of a column that lie side by side in a panel, and that one step takes."""
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    return terms_in_a_group(left.dtype, right.dtype, product.dtype) if product.is_scaled else 1


def codes_of(product: LoopNest, width: int) -> Codes | None:
    """None unless the right factor is codes that must be widened to floats."""
    return Codes(product, width) if product.is_scaled and product.dtype == F32 else None


class Products:
    def __init__(self, frame: Frame, product: LoopNest) -> None:
        left = product.inputs[0]
        assert left is not None
        self._left, self._dot_intrinsic = left, frame.processor.dot_intrinsic
        self._lanes = frame.lanes_of(product.dtype)
        self._takes_dots = product.is_scaled and product.dtype == I32
        self.width = tile_vectors(frame.processor) * self._lanes
        # The terms that one step takes.
        self.group = group_of(product) if self._takes_dots else 1

    def step(
        self, rows: Sequence[Row], panels: Sequence[Pointer], term: Lanes, sums: list[Lanes]
    ) -> list[Lanes]:
        """The sums go by row, and then by panel. The panels start at term 0.

        With too few sums for a whole panel, its last registers are left out.
        """
        lines = [panel + term * self.width for panel in panels]
        used = len(sums) // (len(rows) * len(panels)) * self._lanes
        if self._takes_dots:
            return self._integer_step(rows, lines, used, term, sums)
        starts = range(0, used, self._lanes)
        right = [
            narrow_floats.widen((line + start).load(self._lanes), line.dtype)
            for line in lines
            for start in starts
        ]
        return self.multiply(rows, term, right, sums)

    def multiply(
        self, rows: Sequence[Row], term: Lanes, right: Sequence[Lanes], sums: list[Lanes]
    ) -> list[Lanes]:
        added: list[Lanes] = []
        for row in rows:
            element = narrow_floats.widen(row(term).load(), self._left.dtype)
            for part in right:
                added.append(lanes.multiply_add(element, part, sums[len(added)]))
        return added

    def registers(self, line: Lanes) -> list[Lanes]:
        """The parts of a line that is as wide as a panel."""
        line, starts = line.spread(self.width), range(0, self.width, self._lanes)
        return [line.shuffle(line, range(start, start + self._lanes)) for start in starts]

    def _integer_step(
        self,
        rows: Sequence[Row],
        lines: Sequence[Pointer],
        used: int,
        term: Lanes,
        sums: list[Lanes],
    ) -> list[Lanes]:
        held, count = held_as(self._left.dtype), self._lanes * self.group
        starts = range(0, used * self.group, count)
        right = [(line + n).load(count).resize(held) for line in lines for n in starts]
        added: list[Lanes] = []
        for row in rows:
            word = llvm.load(lanes_type(I32), row(term).address, alignment=held.itemsize)
            repeated = Lanes(word, I32).spread(self._lanes).value
            left = Lanes(vector.bitcast(lanes_type(held, count), repeated), held, count)
            for part in right:
                added.append(_dot(self._dot_intrinsic, left, part, sums[len(added)]))
        return added


def _dot(name: str | None, left: Lanes, right: Lanes, sums: Lanes) -> Lanes:
    """Adds to each sum the products of the elements that lie in its 32 bits. None saturates."""
    if name is None:
        assert left.width is not None
        products = left.resize(I32) * right.resize(I32)
        even, odd = (products.shuffle(products, range(n, left.width, 2)) for n in (0, 1))
        return sums + (even + odd)
    if left.dtype.itemsize == 1:
        return _intrinsic(name, sums, [sums, left, right])
    return _in_order(sums + _intrinsic(name, sums, [left, right]))


def _in_order(sums: Lanes) -> Lanes:
    """LLVM would regroup a chain of integer sums into a tree, and run out of registers."""
    hidden = llvm.inline_asm(sums.value.type, [sums.value], "", "=v,0", has_side_effects=True)
    return Lanes(hidden, sums.dtype, sums.width)


def _intrinsic(name: str, like: Lanes, operands: Sequence[Lanes]) -> Lanes:
    values, no_bundles = [operand.value for operand in operands], ir.DenseI32ArrayAttr.get([])
    result = llvm.call_intrinsic(like.value.type, name, values, [], no_bundles)
    return Lanes(result, like.dtype, like.width)
