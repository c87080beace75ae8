"""A place in a loop nest: the loops' current values, and which loop runs across the lanes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.frame import Frame
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes, Operand
from oarlock_compiler.targets.loops.memory import Pointer, held_as, vector_alignment
from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import DType
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# A vector loop's variable is `width*VECTOR + LANE`.
VECTOR, LANE = "_vector", "_lane"

Step = Callable[["Position", list[Lanes]], Sequence[Lanes] | None]


@dataclass(frozen=True)
class Position:
    frame: Frame
    ranges: Ranges
    # The loops' values, and those of data that sizes use.
    values: Mapping[str, Lanes] = field(default_factory=dict)
    # The loop that runs across the lanes. Its value is that of lane 0, a multiple of the width.
    across: str | None = None
    width: int | None = None
    # The lanes that are inside the loop, if some may not be.
    mask: Lanes | None = None

    def at(self, values: Mapping[str, Lanes]) -> Position:
        return dataclasses.replace(self, values={**self.values, **values})

    def within(self, ranges: Ranges) -> Position:
        return dataclasses.replace(self, ranges=ranges)

    def vector_at(self, loop: str, start: Lanes, width: int, is_partial: bool) -> Position:
        mask = None
        if is_partial:
            remaining = lanes.minimum(self.size(self.ranges.extents[loop]) - start, width)
            mask = lanes.first_lanes(remaining, width)
        return dataclasses.replace(self.at({loop: start}), across=loop, width=width, mask=mask)

    def unflatten(self, item: Lanes, loops: Sequence[str]) -> Position:
        """The position of a row-major count over some loops."""
        values = {}
        for loop in reversed(loops[1:]):
            outer = item // self.divisor(self.ranges.extents[loop])
            values[loop] = item - outer * self.size(self.ranges.extents[loop])
            item = outer
        return self.at({**values, loops[0]: item} if loops else {})

    def run(self, item: Lanes, loops: Sequence[str], width: int | None) -> Position:
        """Lanes at consecutive row-major counts over some loops, from a multiple of the width."""
        if width is None:
            return self.unflatten(item, loops)
        extents = [self.ranges.extents[loop] for loop in loops]
        if len(loops) == 1 or extents[-1] % width == 0:
            at = self.unflatten(item, loops)
            return at.vector_at(loops[-1], at.values[loops[-1]], width, extents[-1] % width != 0)
        items = lanes.lane_numbers(width, item.dtype) + item
        mask = items < self.size(sizes.product(extents))
        return dataclasses.replace(self.unflatten(items, loops), width=width, mask=mask)

    def nest(self, loops: Sequence[str], step: Step, carried: Sequence[Lanes] = ()) -> list[Lanes]:
        """Plain loops over their whole extents, outermost first."""
        if not loops:
            return list(step(self, list(carried)) or [])
        return lanes.loop(
            0,
            self.size(self.ranges.extents[loops[0]]),
            1,
            lambda i, values: self.at({loops[0]: i}).nest(loops[1:], step, values),
            carried,
        )

    def vector_loop(
        self,
        loop: str,
        width: int,
        step: Step,
        carried: Sequence[Lanes] = (),
        bounds: tuple[Operand, Lanes] | None = None,
    ) -> list[Lanes]:
        """Whole vectors, then one with a mask. `bounds` is aligned, but for the extent's end."""
        extent = self.ranges.extents[loop]
        start, stop = bounds or (0, self.size(extent))
        whole = stop & -width

        def visit(first: Lanes, values: list[Lanes], is_partial: bool = False) -> list[Lanes]:
            return list(step(self.vector_at(loop, first, width, is_partial), values) or [])

        values = list(carried)
        if not self.ranges.at_most(extent, width - 1):
            values = lanes.loop(start, whole, width, visit, values)
        if extent % width != 0:
            values = lanes.branch(whole < stop, lambda: visit(whole, values, True), values)
        return values

    def size(self, size: Size) -> Lanes:
        """The value of a size: a vector only if it differs from lane to lane."""
        return self._evaluate(self.by_lane(size))

    def divisor(self, size: Size) -> Lanes:
        """Never zero, so that an empty tensor cannot trap."""
        return self.size(size if self.ranges.at_most(1, size) else sizes.maximum(size, 1))

    def by_lane(self, size: Size) -> Size:
        """With the vector loop in terms of VECTOR and LANE, which frees most lanes of division."""
        if self.across is None or self.across not in sizes.names(size):
            return size
        assert self.width is not None
        split = sizes.dimension(VECTOR) * self.width + sizes.dimension(LANE)
        return self.lane_ranges().simplify(sizes.substitute(size, {self.across: split}))

    def lane_ranges(self) -> Ranges:
        if self.across is None or self.width is None:
            return self.ranges
        count = sizes.ceil_div(self.ranges.extents[self.across], self.width)
        return self.ranges.with_loops({VECTOR: count, LANE: self.width})

    def load(self, access: Access) -> Lanes:
        """A scalar if the lanes read one element, a vector load if they read a run, or a gather."""
        if access.is_packed:
            return self._load_packed(access)
        first, spread = self._split(access.offset)
        pointer = self.frame.operands[access.source] + self._evaluate(first)
        inside = self.holds(access.guards)
        is_run, aligned = spread == sizes.dimension(LANE), self._is_aligned(first, access.dtype)
        if (is_run or spread == 0) and (inside is None or inside.width is None):
            width, mask = (self.width, self.mask) if is_run else (None, None)
            if inside is None:
                return pointer.load(width, mask, aligned)
            if zeros := self.frame.zeros(access.dtype, self.width or 1):
                return pointer.unless(~inside, zeros).load(width, mask)
            nothing = lanes.constant(0, held_as(access.dtype), width)
            return lanes.branch(inside, lambda: [pointer.load(width, mask, aligned)], [nothing])[0]
        if is_run:
            return pointer.load(self.width, self.masked(inside))
        if inside is None and self._is_half_of_pairs(access, first, spread):
            assert self.width is not None
            start = self.frame.operands[access.source] + self._evaluate(first - first % 2)
            both = start.load(2 * self.width, aligned=True)
            return both.shuffle(both, range(int(first % 2 == 1), 2 * self.width, 2))
        return pointer.gather(self._evaluate(spread).spread(self.width), self.masked(inside))

    def _is_half_of_pairs(self, access: Access, first: Size, spread: Size) -> bool:
        """Whether the lanes read every other element of an aligned run, as in packing codes."""
        if self.mask is not None or spread != 2 * sizes.dimension(LANE):
            return False
        unit = vector_alignment(access.dtype, 2 * (self.width or 1)) // access.dtype.itemsize
        is_inside = tensors.element_count(access.source) % 2 == 0
        return self.frame.has_aligned_buffers and is_inside and first % max(unit, 2) in (0, 1)

    def _load_packed(self, access: Access) -> Lanes:
        first, spread = self._split(access.offset)
        is_run = spread == sizes.dimension(LANE) and first % 2 == 0
        if (
            self.width
            and self.width % 2 == 0
            and is_run
            and self.mask is None
            and not access.guards
        ):
            pointer = self.frame.operands[access.source] + self._evaluate(first // 2)
            aligned = self.frame.has_aligned_buffers and first % self.width == 0
            pairs = pointer.load(self.width // 2, aligned=aligned)
            picks = [lane // 2 + lane % 2 * (self.width // 2) for lane in range(self.width)]
            return pairs.shuffle(pairs >> 4, picks) & 0xF
        byte = self.ranges.apply("floordiv", access.offset, 2)
        pairs = self.load(Access(access.source, byte, access.guards))
        return (pairs >> (self.size(access.offset - 2 * byte) * 4).resize(pairs.dtype)) & 0xF

    def aligned_run(self, access: Access) -> Pointer | None:
        """Where the lanes' elements start, if they are one aligned vector, guarded as a whole."""
        first, spread = self._split(access.offset)
        guards = map(self._for_all_lanes, access.guards)
        is_whole = self.mask is None and all(self._split(guard)[1] == 0 for guard in guards)
        if access.is_packed:
            return None
        if is_whole and spread == sizes.dimension(LANE) and self._is_aligned(first, access.dtype):
            return self.frame.operands[access.source] + self._evaluate(first)
        return None

    def store(self, pointer: Pointer, offset: Size, value: Lanes) -> None:
        """The pointer is the start of a buffer, and the offset a run along the vector loop."""
        first = self._split(offset)[0]
        aligned = self._is_aligned(first, pointer.dtype)
        (pointer + self._evaluate(first)).store(value.spread(self.width), self.mask, aligned)

    def _split(self, size: Size) -> tuple[Size, Size]:
        """The part that all lanes have in common, and the rest."""
        size = self.by_lane(size)
        varying = {LANE, *(name for name, value in self.values.items() if value.width)}
        terms = map(sizes.from_term, sizes.terms(size))
        spread = sizes.total(term for term in terms if sizes.names(term) & varying)
        return size - spread, spread

    def _is_aligned(self, offset: Size, dtype: DType) -> bool:
        unit = vector_alignment(dtype, self.width) // dtype.itemsize
        return self.frame.has_aligned_buffers and offset % unit == 0

    def holds(self, guards: Iterable[Size]) -> Lanes | None:
        result = None
        for guard in guards:
            holds = self.size(self._for_all_lanes(guard)) >= 0
            result = holds if result is None else result & holds
        return result

    def _for_all_lanes(self, guard: Size) -> Size:
        """A bound that falls between two vectors holds in all lanes or in none."""
        first, spread = self._split(guard)
        is_between = (
            self.width and spread == -sizes.dimension(LANE) and (first + 1) % self.width == 0
        )
        return first if is_between else guard

    def masked(self, condition: Lanes | None) -> Lanes | None:
        """The lanes inside the loop in which a condition holds."""
        if condition is None:
            return self.mask
        return condition.spread(self.width) if self.mask is None else condition & self.mask

    def _evaluate(self, size: Size) -> Lanes:
        result = None
        # Scalar terms come first, so that they are summed before they are broadcast.
        terms = [self._evaluate_term(term) for term in sizes.terms(size)]
        for term in sorted(terms, key=lambda term: term.width or 0):
            result = term if result is None else result + term
        return lanes.constant(0, self.frame.index_dtype) if result is None else result

    def _evaluate_term(self, term: sizes.Term) -> Lanes:
        coefficient, factors = term
        result = lanes.constant(coefficient, self.frame.index_dtype)
        for factor in sorted(map(self._evaluate_atom, factors), key=lambda f: f.width or 0):
            result = result * factor
        return result

    def _evaluate_atom(self, atom: sizes.Atom) -> Lanes:
        name, operands = atom
        if not operands:
            if name == LANE and self.width is not None:
                return lanes.lane_numbers(self.width, self.frame.index_dtype)
            if name == VECTOR and self.across is not None and self.width is not None:
                return self.values[self.across] // self.width
            return self.values[name] if name in self.values else self.frame.dimension(name)
        left = self._evaluate(operands[0])
        if name != "floordiv":
            choose = lanes.minimum if name == "min" else lanes.maximum
            return choose(left, self._evaluate(operands[1]))
        divisor = self.divisor(operands[1])
        if self.lane_ranges().at_most(0, operands[0]):
            return left // divisor
        # floor(x / d) is ~(~x / d) when x is negative.
        sign = left >> (8 * left.dtype.itemsize - 1)
        return ((left ^ sign) // divisor) ^ sign
