"""Sizes: an int, or a canonical polynomial over named dimensions.

`+ - * // %` work on any mix of the two, and `==` compares canonical forms. A result that is
constant is always an int. `Ranges` answers what depends on the dimensions' bounds.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from oarlock_dialects import _native
from oarlock_dialects._native import Symbolic as Symbolic
from oarlock_dialects._native import dimension as dimension

Size = int | Symbolic
Shape = tuple[Size, ...]
# A dimension (its name, no operands), or "floordiv", "min" or "max" of two sizes.
Atom = tuple[str, tuple[Size, ...]]
Term = tuple[int, tuple[Atom, ...]]

T = TypeVar("T")


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _native.minimum(a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _native.maximum(a, b)


OPERATORS: Mapping[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": minimum,
    "max": maximum,
}


@functools.lru_cache(maxsize=1 << 16)
def terms(size: Size) -> tuple[Term, ...]:
    if isinstance(size, int):
        return ((size, ()),) if size else ()
    return size.terms()


def from_atom(atom: Atom) -> Size:
    name, operands = atom
    return OPERATORS[name](*operands) if operands else dimension(name)


def from_term(term: Term) -> Size:
    return term[0] * product(map(from_atom, term[1]))


def fold(size: Size, leaf: Callable[[int | str], T], combine: Callable[[str, T, T], T]) -> T:
    """Rebuilds a size in another algebra: leaves are constants and names, joined by `OPERATORS`."""

    def fold_atom(atom: Atom) -> T:
        name, operands = atom
        if not operands:
            return leaf(name)
        return combine(name, fold(operands[0], leaf, combine), fold(operands[1], leaf, combine))

    def fold_term(term: Term) -> T:
        coefficient, atoms = term
        factors = [fold_atom(atom) for atom in atoms]
        if coefficient != 1 or not factors:
            factors.append(leaf(coefficient))
        return functools.reduce(functools.partial(combine, "mul"), factors)

    summands = [fold_term(term) for term in terms(size)] or [leaf(0)]
    return functools.reduce(functools.partial(combine, "add"), summands)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replaces dimensions, all at once. A division by zero gives zero, as it does at run time."""
    if names(size).isdisjoint(values):
        return size

    def leaf(item: int | str) -> Size:
        if isinstance(item, int):
            return item
        return values[item] if item in values else dimension(item)

    def combine(name: str, left: Size, right: Size) -> Size:
        return 0 if name == "floordiv" and right == 0 else OPERATORS[name](left, right)

    return fold(size, leaf, combine)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    value = substitute(size, values)
    if not isinstance(value, int):
        raise KeyError(f"no value for {', '.join(sorted(names(value)))}")
    return value


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom, the nested ones included."""
    for _, factors in terms(size):
        for atom in factors:
            yield atom
            for operand in atom[1]:
                yield from atoms(operand)


@functools.lru_cache(maxsize=1 << 16)
def names(size: Size) -> frozenset[str]:
    return frozenset(name for name, operands in atoms(size) if not operands)


def names_in(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset().union(*map(names, sizes))


def split(size: Size, name: str) -> tuple[Size, Size]:
    """The terms that do not mention a dimension, and those that do."""
    dependent = total(term for term in map(from_term, terms(size)) if name in names(term))
    return size - dependent, dependent


def slope(size: Size, name: str) -> Size | None:
    """What one step of a dimension adds, or None if the size is not linear in it."""
    step = substitute(size, {name: dimension(name) + 1}) - size
    nested = any(name in names_in(operands) for _, operands in atoms(size))
    return None if nested or name in names(step) else step


def as_linear(size: Size) -> tuple[str, int, int] | None:
    """(name, scale, offset) if the size is `scale*name + offset` with a positive scale."""
    if len(names(size)) != 1:
        return None
    (name,) = names(size)
    scale = slope(size, name)
    if not isinstance(scale, int) or scale <= 0:
        return None
    return name, scale, evaluate(size, {name: 0})


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result


def ceil_div(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def flatten_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of a position."""
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def format_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"
