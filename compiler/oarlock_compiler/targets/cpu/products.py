"""How the registers of a contraction take in its terms: wide floats, narrow codes or integers.

Codes are widened in registers. Those with scales are summed a block at a time, and each such sum is
then scaled and added to the total.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import llvm, vector

from oarlock_compiler.passes.kernels.pack_weights import terms_in_a_group
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.tiling import tile_vectors
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, constant, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32, I32

# Where a row of the left factor has a term.
Row = Callable[[Lanes], Pointer]
# Adds a range of the terms to some sums.
AddTerms = Callable[[Lanes, Lanes, list[Lanes]], list[Lanes]]


def group_of(product: LoopNest) -> int:
    """The terms of a column that lie side by side in a panel, and that one step takes."""
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    return terms_in_a_group(left.dtype, right.dtype, product.dtype) if product.is_scaled else 1


class Products:
    def __init__(self, frame: Frame, product: LoopNest) -> None:
        left, right = product.inputs[:2]
        assert left is not None and right is not None
        self._product, self._left, self._right = product, left, right
        self._dot_intrinsic = frame.processor.dot_intrinsic
        self._lanes = frame.lanes_of(product.dtype)
        self._scales = product.scales[1]
        self._widens_codes = product.is_scaled and product.dtype == F32
        self._shrinkage = narrow_floats.shrinkage(right.dtype) if self._widens_codes else 1.0
        self.width = tile_vectors(frame.processor) * self._lanes
        self.group = group_of(product)
        # The elements of a panel's memory for each term.
        self.line = self.width // 2 if right.is_packed else self.width
        # A sum may be cut only at a multiple of this many terms.
        self.unit = self._scales.terms if self._scales else self.group

    def step(
        self, rows: Sequence[Row], panels: Sequence[Pointer], term: Lanes, sums: list[Lanes]
    ) -> list[Lanes]:
        """Adds a group of terms. The sums go by row, then by panel; panels start at term 0."""
        lines = [panel + term * self.line for panel in panels]
        if self._product.is_scaled and self._product.dtype == I32:
            return self._integer_step(rows, lines, term, sums)
        for offset in range(self.group):
            right = [part for line in lines for part in self._widened(line, offset)]
            added: list[Lanes] = []
            for row in rows:
                element = narrow_floats.widen(row(term + offset).load(), self._left.dtype)
                for part in right:
                    added.append(lanes.multiply_add(element, part, sums[len(added)]))
            sums = added
        return sums

    def add_up(
        self,
        at: Position,
        columns: Sequence[Lanes],
        terms: tuple[Lanes, Lanes],
        add_terms: AddTerms,
        slots: Sequence[Pointer],
        resumes: Lanes | None = None,
    ) -> None:
        """Leaves in the slots the sums over a range of terms, and what they held if it `resumes`.

        `columns` has the first of each panel.
        """
        first, stop = terms
        zeros = start = [constant(0, self._product.dtype, self._lanes)] * len(slots)
        if resumes is not None:
            start = lanes.branch(resumes, lambda: [s.load(self._lanes) for s in slots], zeros)
        is_scaled = self._scales is not None or self._shrinkage != 1
        for slot, value in zip(
            slots, start if is_scaled else add_terms(first, stop, start), strict=True
        ):
            slot.store(value)

        def add_block(begin: Lanes, end: Lanes) -> None:
            sums = add_terms(begin, end, zeros)
            scales = [part for column in columns for part in self._scales_at(at, column, begin)]
            for number, (slot, value) in enumerate(zip(slots, sums, strict=True)):
                scale = scales[number % len(scales)]
                slot.store(lanes.multiply_add(value, scale, slot.load(self._lanes)))

        def next_block(begin: Lanes, _: list[Lanes]) -> None:
            is_whole = self._product.count(self._product.reduced) % self.unit == 0
            end = begin + self.unit
            add_block(begin, end if is_whole else lanes.minimum(end, stop))

        if self._scales is not None:
            lanes.loop(first, stop, self.unit, next_block)
        elif is_scaled:
            add_block(first, stop)

    def _parts(self, line: Lanes) -> list[Lanes]:
        starts = range(0, self.width, self._lanes)
        if line.width is None:
            return [line for _ in starts]
        return [line.shuffle(line, range(start, start + self._lanes)) for start in starts]

    def _widened(self, line: Pointer, offset: int) -> list[Lanes]:
        dtype = self._right.dtype
        if self._right.is_packed:
            return self._parts(narrow_floats.widen_shrunk(line.load(self.width), dtype, 4 * offset))
        if self._widens_codes:
            return self._parts(narrow_floats.widen_shrunk(line.load(self.width), dtype))
        starts = range(0, self.width, self._lanes)
        return [narrow_floats.widen((line + n).load(self._lanes), line.dtype) for n in starts]

    def _scales_at(self, at: Position, column: Lanes, term: Lanes) -> list[Lanes]:
        if self._scales is None:
            return self._parts(constant(self._shrinkage, F32))
        loop, (terms,) = self._product.parallel[-1], self._product.reduced
        is_partial = self._product.extent(loop) % self.width != 0
        here = at.at({terms: term}).vector_at(loop, column, self.width, is_partial)
        access = self._scales.access
        return self._parts(narrow_floats.widen(here.load(access), access.dtype) * self._shrinkage)

    def _integer_step(
        self, rows: Sequence[Row], lines: Sequence[Pointer], term: Lanes, sums: list[Lanes]
    ) -> list[Lanes]:
        held, count = held_as(self._left.dtype), self._lanes * self.group
        starts = range(0, self.width * self.group, count)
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
    return sums + _intrinsic(name, sums, [left, right])


def _intrinsic(name: str, like: Lanes, operands: Sequence[Lanes]) -> Lanes:
    values, no_bundles = [operand.value for operand in operands], ir.DenseI32ArrayAttr.get([])
    result = llvm.call_intrinsic(like.value.type, name, values, [], no_bundles)
    return Lanes(result, like.dtype, like.width)
