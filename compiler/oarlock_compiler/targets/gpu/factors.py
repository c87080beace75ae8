"""The operands of a product of tiles, which every tier fetches in chunks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Access, BlockScales
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# The loop over a sum's terms, some at a time.
_RUN = "_run"


@dataclass(frozen=True)
class Chunk:
    """Some adjacent elements of a factor, which are zeros outside it."""

    position: Position
    access: Access
    is_inside: Lanes

    def load(self) -> Lanes:
        at = self.position
        zeros = lanes.constant(0, held_as(self.access.dtype), at.width)

        def inside() -> list[Lanes]:
            loaded = at.load(self.access)
            # One element may stand for all lanes, but not for those past the end.
            return [
                loaded if loaded.width or at.mask is None else lanes.select(at.mask, loaded, zeros)
            ]

        return lanes.branch(self.is_inside, inside, [zeros])[0]


@dataclass(frozen=True)
class Factor:
    access: Access
    # The loops over its rows or columns, and those of the sum.
    own_loops: Sequence[str]
    sum_loops: Sequence[str]
    scales: BlockScales | None = None

    def reading(self, access: Access) -> Factor:
        """Another operand, over the same loops."""
        return Factor(access, self.own_loops, self.sum_loops)

    @property
    def is_depth_major(self) -> bool:
        """False if memory runs along its rows or columns, and not along the sum."""
        own, depth = (
            sizes.slope(self.access.offset, loops[-1]) for loops in (self.own_loops, self.sum_loops)
        )
        return depth == 1 or own != 1

    @property
    def has_whole_bytes(self) -> bool:
        """Whether its codes are packed along the sum, and each line starts a byte."""
        offset, (*outer, term) = self.access.offset, self.sum_loops
        starts_a_byte = sizes.substitute(offset, {term: 0}) % 2 == 0
        is_run = sizes.slope(offset, term) == 1 and not outer
        return self.access.is_packed and is_run and starts_a_byte

    def by_bytes(self, ranges: Ranges) -> tuple[Factor, Ranges]:
        """Its packed codes, as a factor with a term for each byte."""
        offset, ranges = self._in_runs(self.access.offset, 2, ranges)
        return Factor(Access(self.access.source, offset // 2, ()), self.own_loops, [_RUN]), ranges

    def by_blocks(self, ranges: Ranges) -> tuple[Factor, Ranges]:
        """Its scales, as a factor with a term for each block."""
        assert self.scales is not None
        offset, ranges = self._in_runs(self.scales.access.offset, self.scales.terms, ranges)
        return Factor(Access(self.scales.access.source, offset, ()), self.own_loops, [_RUN]), ranges

    def _in_runs(self, offset: Size, length: int, ranges: Ranges) -> tuple[Size, Ranges]:
        (term,) = self.sum_loops
        ranges = ranges.with_loops({_RUN: sizes.ceil_div(ranges.extents[term], length)})
        first = sizes.substitute(offset, {term: sizes.dimension(_RUN) * length})
        return ranges.simplify(first), ranges

    def chunk(
        self, batch: Position, index: Lanes, term: Lanes, width: int | None, along_depth: bool
    ) -> Chunk:
        """From a row or column and a term. The one that it runs along is a multiple of `width`."""
        if along_depth:
            at = batch.unflatten(index, self.own_loops).run(term, self.sum_loops, width)
        else:
            at = batch.unflatten(term, self.sum_loops).run(index, self.own_loops, width)
        count, terms = (
            at.size(sizes.product(at.ranges.extents[loop] for loop in loops))
            for loops in (self.own_loops, self.sum_loops)
        )
        return Chunk(at, self.access, (index < count) & (term < terms))
