"""What is known of sizes from the bounds of their dimensions and of the loops around them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from oarlock_dialects import sizes
from oarlock_dialects.sizes import Atom, Size

# Up to this many combinations of dimensions, a claim that resists proof is tried on each.
_MAX_TRIALS = 1024


@dataclass(frozen=True)
class Dimension:
    name: str
    minimum: int
    maximum: int
    example: int


class Ranges:
    """Answers are safe: False means that a claim could not be proved, not that it is untrue."""

    def __init__(self, dimensions: Iterable[Dimension] = (), slacks: Iterable[Size] = ()) -> None:
        self.dimensions = {dimension.name: dimension for dimension in dimensions}
        # Bounds on several dimensions together: no call makes one of these negative.
        self.slacks = tuple(slacks)
        # Each loop variable runs from 0 to below its extent, which depends only on dimensions.
        self.extents: dict[str, Size] = {}
        self._proved: dict[Size, bool] = {}

    def with_loops(self, extents: Mapping[str, Size]) -> Ranges:
        nested = Ranges(self.dimensions.values(), self.slacks)
        nested.extents = {**self.extents, **extents}
        nested._proved = self._proved
        return nested

    def example(self, size: Size) -> int:
        return sizes.evaluate(size, {name: dim.example for name, dim in self.dimensions.items()})

    def typical(self, size: Size) -> int:
        """As `example`, but an example of 1 does not hide a dimension."""
        dimensions = self.dimensions.values()
        return sizes.evaluate(size, {d.name: max(d.example, min(d.maximum, 8)) for d in dimensions})

    def interval(self, size: Size) -> tuple[int, int]:
        """Bounds, both included, on a size without loop variables."""
        return _interval(
            size, {name: (d.minimum, d.maximum) for name, d in self.dimensions.items()}
        )

    def at_most(self, left: Size, right: Size) -> bool:
        least = self._extreme(right - left, upper=False)
        if least is None or isinstance(least, int):
            return least is not None and least >= 0
        if least not in self._proved:
            self._proved[least] = self._prove_nonnegative(least)
        return self._proved[least]

    def indicator(self, size: Size, limit: Size) -> Size:
        """1 where the size is at least the limit, and 0 elsewhere."""
        return self.apply("min", self.apply("max", size - limit + 1, 0), 1)

    def corners(self, names: Iterable[str]) -> Iterator[dict[str, int]]:
        """Values at which a claim about these dimensions most likely fails."""
        chosen = [self.dimensions[name] for name in sorted(names)]
        choices = [sorted({dim.minimum, dim.example, dim.maximum}) for dim in chosen]
        for values in itertools.islice(itertools.product(*choices), _MAX_TRIALS):
            corner = {dim.name: value for dim, value in zip(chosen, values, strict=True)}
            if self.admits(corner):
                yield corner

    def admits(self, values: Mapping[str, int]) -> bool:
        """Whether these values of some dimensions may keep within the bounds that they share."""
        return all(self.interval(sizes.substitute(s, values))[1] >= 0 for s in self.slacks)

    def simplify(self, size: Size) -> Size:
        """Drops the divisions, minima and maxima that the ranges decide."""
        if not any(operands for _, factors in sizes.terms(size) for _, operands in factors):
            return size
        return sizes.fold(
            size, lambda leaf: leaf if isinstance(leaf, int) else sizes.dimension(leaf), self.apply
        )

    def apply(self, operator: str, left: Size, right: Size) -> Size:
        """One of `sizes.OPERATORS`, simplified."""
        if operator in ("min", "max"):
            for low, high in ((left, right), (right, left)):
                if self.at_most(low, high):
                    return low if operator == "min" else high
        if operator == "floordiv":
            return self._divide(left, right)
        return sizes.OPERATORS[operator](left, right)

    def unflatten(self, offset: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
        """The position of a row-major offset that lies within the shape."""
        index: list[Size] = []
        for size in reversed(shape[1:]):
            outer = self._divide(offset, size) if size != 0 else 0
            index.append(offset - outer * size)
            offset = outer
        return (offset, *reversed(index)) if shape else ()

    def _divide(self, dividend: Size, divisor: Size) -> Size:
        result: Size = 0
        for coefficient, factors in sizes.terms(dividend // divisor):
            result += coefficient * sizes.product(map(self._trim_division, factors))
        return result

    def _trim_division(self, atom: Atom) -> Size:
        """floordiv(g*a + b, g*c) is floordiv(a, c) when b lies in [0, g)."""
        name, operands = atom
        if name != "floordiv" or not operands:
            return sizes.from_atom(atom)
        dividend, divisor = operands
        if self._lies_below(dividend, divisor):
            return 0
        if self._lies_below(dividend + divisor, divisor):
            return -1
        if isinstance(divisor, int):
            terms = sizes.terms(dividend)
            for unit in sorted({math.gcd(term[0], divisor) for term in terms} - {1}, reverse=True):
                low = sizes.total(sizes.from_term(term) for term in terms if term[0] % unit)
                if self._lies_below(low, unit):
                    return (dividend - low) // divisor
        return dividend // divisor

    def _lies_below(self, size: Size, limit: Size) -> bool:
        return self.at_most(0, size) and self.at_most(size, limit - 1)

    def _extreme(self, size: Size, upper: bool) -> Size | None:
        """A bound on a size that is free of loop variables, if one can be found."""
        if sizes.names(size).isdisjoint(self.extents):
            return size
        if found := _find_remainder(size):
            rest, multiple, divisor = found
            bound = self._extreme(rest, upper)
            largest = multiple * (divisor - 1) if upper == (multiple > 0) else 0
            return None if bound is None else bound + largest
        result: Size = 0
        for coefficient, factors in sizes.terms(size):
            term: Size = coefficient
            for atom in factors:
                if len(factors) > 1 and not self.at_most(0, sizes.from_atom(atom)):
                    return None
                bound = self._extreme_of_atom(atom, upper == (coefficient > 0))
                if bound is None:
                    return None
                term *= bound
            result += term
        return result

    def _extreme_of_atom(self, atom: Atom, upper: bool) -> Size | None:
        name, operands = atom
        if not operands:
            if name not in self.extents:
                return sizes.dimension(name)
            return self.extents[name] - 1 if upper else 0
        left, right = (self._extreme(operand, upper) for operand in operands)
        if left is None or right is None or (name == "floordiv" and right != operands[1]):
            return None
        return self.apply(name, left, right)

    def _prove_nonnegative(self, size: Size) -> bool:
        if any(self.interval(size - slack)[0] >= 0 for slack in (0, *self.slacks)):
            return True
        chosen = [self.dimensions[name] for name in sorted(sizes.names(size))]
        # Counting from each minimum proves such claims as batch*seq - seq >= 0.
        shifted = sizes.substitute(
            size, {dim.name: sizes.dimension(dim.name) + dim.minimum for dim in chosen}
        )
        if _interval(shifted, {dim.name: (0, dim.maximum - dim.minimum) for dim in chosen})[0] >= 0:
            return True
        if (scaled := _without_division(size)) is not None and self.at_most(0, scaled):
            return True
        if math.prod(dim.maximum - dim.minimum + 1 for dim in chosen) > _MAX_TRIALS:
            return False
        trials = itertools.product(*(range(dim.minimum, dim.maximum + 1) for dim in chosen))
        order = [dim.name for dim in chosen]
        return all(sizes.evaluate(size, dict(zip(order, t, strict=True))) >= 0 for t in trials)


def _lone_divisions(size: Size) -> Iterator[tuple[int, Size, int]]:
    """(c, x, d) for each term c*floordiv(x, d) with a constant divisor."""
    for coefficient, factors in sizes.terms(size):
        if len(factors) == 1 and factors[0][0] == "floordiv" and factors[0][1]:
            dividend, divisor = factors[0][1]
            if isinstance(divisor, int):
                yield coefficient, dividend, divisor


def _find_remainder(size: Size) -> tuple[Size, int, int] | None:
    """(rest, k, d) such that the size is rest + k*(x % d), where that is the shorter spelling."""
    for coefficient, dividend, divisor in _lone_divisions(size):
        if coefficient % divisor == 0:
            multiple = -coefficient // divisor
            rest = size - multiple * (dividend % divisor)
            if len(sizes.terms(rest)) < len(sizes.terms(size)):
                return rest, multiple, divisor
    return None


def _without_division(size: Size) -> Size | None:
    """A size with one division fewer that is negative wherever this one is."""
    for coefficient, dividend, divisor in _lone_divisions(size):
        rest = size - coefficient * (dividend // divisor)
        worst = dividend - (divisor - 1) if coefficient > 0 else dividend
        return divisor * rest + coefficient * worst + divisor - 1
    return None


def _interval(size: Size, bounds: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    def combine(operator: str, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
        if operator == "add":
            return left[0] + right[0], left[1] + right[1]
        if operator == "floordiv":
            values = [a // max(b, 1) for a in left for b in right]
        elif operator == "mul":
            values = [a * b for a in left for b in right]
        else:
            values = list(map(min if operator == "min" else max, left, right))
        return min(values), max(values)

    return sizes.fold(size, lambda x: (x, x) if isinstance(x, int) else bounds[x], combine)
