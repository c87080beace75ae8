"""Python numbers that may differ from one call of a jitted function to the next.

Their arithmetic is noted, and done again in Python at each call. Whatever the trace learns of one,
such as the outcome of a comparison, must come out the same for the trace to serve again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

Real = int | float | np.integer[Any] | np.floating[Any]
REALS = (int, float, np.integer, np.floating)
_ANYTHING = object()


class Calculation:
    """Values in numbered slots: first the call's numbers, then one for each step."""

    def __init__(self, numbers: Sequence[Real]) -> None:
        self.values: list[Any] = list(numbers)
        # A function, the slots of its operands, and the result that it must have.
        self._steps: list[tuple[Callable[..., Any], Sequence[int], object]] = []
        self._pinned: set[int] = set()
        # While the trace lasts, it makes a slot an input of the program, if it can.
        self.feed: Callable[[int], ir.Value | None] | None = None

    def step(self, function: Callable[..., Any], slots: Sequence[int], is_fixed: bool) -> int:
        value = function(*(self.values[slot] for slot in slots))
        self._steps.append((function, slots, value if is_fixed else _ANYTHING))
        self.values.append(value)
        return len(self.values) - 1

    def pin(self, slot: int) -> Any:
        if self.feed and slot not in self._pinned:
            self._pinned.add(slot)
            # Unlike `==`, it tells -0.0 from 0.0, and takes NaN for NaN.
            self.step(repr, [slot], is_fixed=True)
        return self.values[slot]

    def repeat(self, numbers: Sequence[Real]) -> list[Any] | None:
        """The slots for another call, or None if the trace does not hold for it."""
        values: list[Any] = list(numbers)
        for function, slots, expected in self._steps:
            values.append(function(*[values[slot] for slot in slots]))
            if expected is not _ANYTHING and values[-1] != expected:
                return None
        return values


def _noted(function: Callable[..., Any], *operands: Any, is_fixed: bool = False) -> Any:
    calculation = next(x._calculation for x in operands if type(x) is Varying)
    if not all(isinstance(x, (*REALS, complex)) for x in operands):
        return NotImplemented
    if calculation.feed is None or not all(isinstance(x, REALS) for x in operands):
        return function(*map(pinned, operands))
    slots = []
    for item in operands:
        if type(item) is Varying and item._calculation is calculation:
            slots.append(item._slot)
        else:
            slots.append(calculation.step(_constant(pinned(item)), [], is_fixed=False))
    slot = calculation.step(function, slots, is_fixed)
    if function is operator.pow:
        # A power of integers may be a float, and one of floats complex.
        calculation.step(type, [slot], is_fixed=True)
    return calculation.values[slot] if is_fixed else Varying(calculation, slot)


def _constant(value: Real) -> Callable[[], Real]:
    return lambda: value


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator and its reflection."""
    return lambda a, b: _noted(function, a, b), lambda a, b: _noted(function, b, a)


def _outcome(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: _noted(function, *operands, is_fixed=True)


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **keywords: function(*map(pinned, operands), **keywords)


def pinned(item: Any) -> Any:
    return item._calculation.pin(item._slot) if type(item) is Varying else item


class Varying:
    """It passes for the number that it stands for, also with `isinstance`."""

    def __init__(self, calculation: Calculation, slot: int) -> None:
        self._calculation, self._slot = calculation, slot

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._calculation.values[self._slot])

    def _as_input(self) -> ir.Value | None:
        feed = self._calculation.feed
        return feed(self._slot) if feed else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(pinned(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords and all(isinstance(x, REALS) for x in inputs):
            gives_number = ufunc.nout == 1 and not ufunc.types[0].endswith("?")
            if gives_number:
                return _noted(ufunc, *inputs)
        return getattr(ufunc, method)(*map(pinned, inputs), **keywords)

    def __neg__(self) -> Any:
        return _noted(operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _noted(abs, self)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)

    __lt__, __le__ = _outcome(operator.lt), _outcome(operator.le)
    __gt__, __ge__ = _outcome(operator.gt), _outcome(operator.ge)
    __eq__, __ne__ = _outcome(operator.eq), _outcome(operator.ne)
    __bool__ = _outcome(bool)

    __int__, __float__, __complex__ = _pinning(int), _pinning(float), _pinning(complex)
    __index__, __invert__ = _pinning(operator.index), _pinning(operator.invert)
    __round__, __trunc__ = _pinning(round), _pinning(math.trunc)
    __floor__, __ceil__ = _pinning(math.floor), _pinning(math.ceil)
    __divmod__, __rdivmod__ = _pinning(divmod), _pinning(lambda a, b: divmod(b, a))
    __repr__, __str__, __format__ = _pinning(repr), _pinning(str), _pinning(format)
    __hash__, __array__ = _pinning(hash), _pinning(np.asarray)
