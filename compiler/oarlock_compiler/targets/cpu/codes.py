"""Widens the packed codes of a scaled matmul's right factor, in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32


class Codes:
    def __init__(self, product: LoopNest, width: int) -> None:
        right = product.inputs[1]
        assert right is not None
        self._product, self._right, self._scales = product, right, product.scales[1]
        self._width, self.has_scales = width, self._scales is not None
        # The terms in a byte, and the bytes of a panel for each term.
        self.group = 1 + right.is_packed
        self.line = width // self.group
        # A sum may be cut only at a multiple of this many terms.
        self.unit = self._scales.terms if self._scales else self.group

    def shrunk(self, panel: Pointer, term: Lanes) -> list[Lanes]:
        """A line for each term of a group, still to be multiplied by its block's `scales`."""
        codes = (panel + term * self.line).load(self._width)
        return [
            narrow_floats.widen_shrunk(codes, self._right.dtype, 4 * n) for n in range(self.group)
        ]

    def scales(self, at: Position, column: Lanes, term: Lanes) -> Lanes:
        """For the panel that starts at a column. A scalar serves all of its columns."""
        shrinkage = narrow_floats.shrinkage(self._right.dtype)
        if self._scales is None:
            return constant(shrinkage, F32)
        loop, (terms,) = self._product.parallel[-1], self._product.reduced
        is_partial = self._product.extent(loop) % self._width != 0
        here = at.at({terms: term}).vector_at(loop, column, self._width, is_partial)
        access = self._scales.access
        return narrow_floats.widen(here.load(access), access.dtype) * shrinkage

    def for_each_block(
        self, first: Lanes, stop: Lanes, body: Callable[[Lanes, Lanes], object]
    ) -> None:
        """Over the ranges of terms that share their scales."""

        def block(begin: Lanes, _: list[Lanes]) -> None:
            is_whole = self._product.count(self._product.reduced) % self.unit == 0
            body(begin, begin + self.unit if is_whole else lanes.minimum(begin + self.unit, stop))

        if self._scales is None:
            body(first, stop)
        else:
            lanes.loop(first, stop, self.unit, block)

    def stage(
        self, at: Position, column: Lanes, terms: Sequence[Lanes], codes: Pointer, values: Pointer
    ) -> None:
        """Writes the values of a panel's codes. Both pointers are at the first of the terms."""
        first, stop = terms

        def block(begin: Lanes, end: Lanes) -> None:
            scales = self.scales(at, column, begin)

            def step(term: Lanes, _: list[Lanes]) -> None:
                for offset, line in enumerate(self.shrunk(codes, term)):
                    (values + (term + offset) * self._width).store(line * scales)

            lanes.loop(begin - first, end - first, self.group, step)

        self.for_each_block(first, stop, block)
