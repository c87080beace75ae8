"""Dynamic sizes, as users declare them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error

# The maximum of a dimension that was given none.
UNBOUNDED = 2**31 - 1


class _Linear(ABC):
    """The arithmetic that derives one size from another."""

    @abstractmethod
    def _times_plus(self, scale: int, offset: int) -> DerivedDim: ...

    def __add__(self, offset: int) -> DerivedDim:
        return self._times_plus(1, offset) if isinstance(offset, int) else NotImplemented

    def __sub__(self, offset: int) -> DerivedDim:
        return self._times_plus(1, -offset) if isinstance(offset, int) else NotImplemented

    def __mul__(self, scale: int) -> DerivedDim:
        if not isinstance(scale, int) or scale < 1:
            return NotImplemented
        return self._times_plus(scale, 0)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Dim(_Linear):
    """A named size that may change from call to call. `2*dim + 1` derives another from it."""

    name: str
    min: int = 1
    max: int = UNBOUNDED

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or not 0 <= self.min <= self.max < 2**63:
            raise Error(f"{self} needs an identifier as its name, and 0 <= min <= max")

    def _times_plus(self, scale: int, offset: int) -> DerivedDim:
        return DerivedDim(self, scale, offset)


@dataclass(frozen=True)
class DerivedDim(_Linear):
    """The size `scale*root + offset`."""

    root: Dim
    scale: int = 1
    offset: int = 0

    def _times_plus(self, scale: int, offset: int) -> DerivedDim:
        return DerivedDim(self.root, self.scale * scale, self.offset * scale + offset)

    def solve(self, size: int, where: str) -> int:
        """The value of the root in an example of this size."""
        value, rest = divmod(size - self.offset, self.scale)
        if rest or not self.root.min <= value <= self.root.max:
            raise CompileError(
                f"{where} has size {size}, which no {self.root.name} from {self.root.min} to "
                f"{self.root.max} gives"
            )
        return value


def as_derived(declared: object) -> DerivedDim | None:
    """A named dimension of Oarlock's or of PyTorch's, which is recognized by its attributes."""
    if isinstance(declared, DerivedDim):
        return declared
    if isinstance(declared, Dim):
        return DerivedDim(declared)
    root = getattr(declared, "root", declared)
    if not all(hasattr(root, attribute) for attribute in ("__name__", "min", "max")):
        return None
    name, low, high = (getattr(root, attribute) for attribute in ("__name__", "min", "max"))
    formula = getattr(declared, "fn", lambda size: size)
    return DerivedDim(
        Dim(name, low, int(min(high, UNBOUNDED))), formula(1) - formula(0), formula(0)
    )


def legal_name(wanted: str, taken: Collection[str]) -> str:
    """The nearest name that the dialect accepts for a new dimension."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", wanted)
    name = name if name[:1].isalpha() else f"size{name}"
    while name in taken or name in ("min", "max", "floordiv"):
        name += "_"
    return name
