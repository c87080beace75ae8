"""Where a mesh axis may split a tensor, without the boundaries, which propagation places."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from oarlock_dialects import sizes
from oarlock_dialects.signatures import Dimension, Factor, Role, Signature, factors_in
from oarlock_dialects.sizes import Shape, Size

# The part of a size that is a number. Its other parts are dynamic, like the two of `batch*length`.
FIXED = ""


class Place(NamedTuple):
    dimension: int
    part: str


def parts_of(size: Size) -> dict[str, Size]:
    terms = sizes.terms(size)
    if isinstance(size, int) or len(terms) != 1:
        return {FIXED if isinstance(size, int) else str(size): size}
    coefficient, atoms = terms[0]
    parts = {str(part): part for part in map(sizes.from_atom, atoms)}
    return parts | ({FIXED: coefficient} if coefficient != 1 else {})


def places_in(shape: Shape) -> dict[Place, Size]:
    return {
        Place(n, p): count for n, size in enumerate(shape) for p, count in parts_of(size).items()
    }


def place_of(factor: Factor, part: str, tensor: Sequence[Dimension], shape: Shape) -> Place | None:
    found = (Place(n, part) for n, each in enumerate(tensor) if factor in factors_in(each))
    return next((place for place in found if part in parts_of(shape[place.dimension])), None)


def factor_at(place: Place, tensor: Sequence[Dimension]) -> Factor | None:
    """The major one that can be split."""
    factors = (f for f in factors_in(tensor[place.dimension]) if f.role != Role.WHOLE)
    return next((factor for factor in factors if place.part in parts_of(factor.size)), None)


class Units:
    """Into how many pieces a fixed size can be cut. A projection's columns go by whole heads."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._counts: dict[Hashable, int] = {}

    def join(self, found: Signature, kinds: Sequence[int]) -> None:
        """`kinds` tells apart the op's tensors."""
        for kind, tensor in zip(kinds, found.tensors, strict=True):
            for number, dimension in enumerate(tensor):
                factor = factor_at(Place(number, FIXED), tensor)
                if factor and isinstance(dimension, tuple):
                    count = parts_of(factor.size)[FIXED]
                    assert isinstance(count, int)
                    ends = {self._root((kind, number)), root := self._root((kinds[-1], factor))}
                    self._parents |= dict.fromkeys(ends - {root}, root)
                    self._counts[root] = min(count, *(self._counts.get(e, count) for e in ends))

    def of_factor(self, kind: int, factor: Factor, otherwise: int) -> int:
        """`kind` is that of its op's result."""
        return self._counts.get(self._root((kind, factor)), otherwise)

    def of_dimension(self, kind: int, number: int, otherwise: int) -> int:
        return self._counts.get(self._root((kind, number)), otherwise)

    def _root(self, member: Hashable) -> Hashable:
        root = member
        while root in self._parents:
            root = self._parents[root]
        if root != member:
            self._parents[member] = root
        return root
