"""The sizes of a traced tensor that change from call to call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from oarlock.op_builders import arithmetic, scope
from oarlock.tensors import recording
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size, Symbolic


def public_size(size: Size) -> int | DynamicSize:
    return size if isinstance(size, int) else DynamicSize(size)


def _as_size(item: Any) -> Size:
    return item._size if isinstance(item, DynamicSize) else operator.index(item)


def _size_operator(
    on_sizes: Callable[[Size, Size], Size] | None, name: str, on_numbers: arithmetic.Binary
) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator and its reflection. With integers it gives a size, if `on_sizes` can."""

    def forward(left: Any, right: Any) -> Any:
        if on_sizes and all(isinstance(x, int | np.integer | DynamicSize) for x in (left, right)):
            with recording.operation(name):
                return public_size(on_sizes(_as_size(left), _as_size(right)))
        # A tensor's shape holds these sizes, so that module imports this one.
        from oarlock.tensors.tensor import apply

        return apply(name, on_numbers, left, right, tensor_count=0)

    return forward, lambda right, left: forward(left, right)


def _size_comparison(test: Callable[[int, int], bool]) -> Callable[[DynamicSize, Any], Any]:
    """It has an answer only if that is the same over the whole range."""

    def compare(size: DynamicSize, other: Any) -> Any:
        if not isinstance(other, int | np.integer | DynamicSize):
            return NotImplemented
        with recording.operation("comparison"):
            gap = size._size - _as_size(other)
            answer = test(scope.builder().ranges.example(gap), 0)
            scope.require(
                sizes.names(gap),
                lambda values: test(sizes.evaluate(gap, values), 0) == answer,
                f"comparing {size} with {other} has another outcome",
            )
        return answer

    return compare


class DynamicSize:
    """An entry of `Tensor.shape` that changes from call to call.

    With integers, `+ - * // %` give another size. Any other arithmetic gives a 0-d tensor.
    """

    __array_ufunc__ = None

    def __init__(self, size: Symbolic) -> None:
        self._size = size

    def __repr__(self) -> str:
        return str(self._size)

    def __neg__(self) -> Any:
        return public_size(-self._size)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        recording.refuse(
            "conversion", f"the size {self} is dynamic, so it cannot be a Python number"
        )

    __add__, __radd__ = _size_operator(operator.add, "add", arithmetic.add)
    __sub__, __rsub__ = _size_operator(operator.sub, "subtract", arithmetic.sub)
    __mul__, __rmul__ = _size_operator(operator.mul, "multiply", arithmetic.mul)
    __floordiv__, __rfloordiv__ = _size_operator(scope.quotient, "divide", arithmetic.floor_divide)
    __mod__, __rmod__ = _size_operator(scope.modulo, "remainder", arithmetic.remainder)
    __truediv__, __rtruediv__ = _size_operator(None, "divide", arithmetic.div)
    __pow__, __rpow__ = _size_operator(None, "power", arithmetic.power)
    __lt__, __le__ = _size_comparison(operator.lt), _size_comparison(operator.le)
    __gt__, __ge__ = _size_comparison(operator.gt), _size_comparison(operator.ge)
    __eq__, __ne__ = _size_comparison(operator.eq), _size_comparison(operator.ne)
