"""Python's operators on the values of a graph, so that a rule reads as its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.dtypes import DType, Number
from oarlock_dialects.operations import build
from oarlock_dialects.tensors import dtype, shape


def _operator(name: str) -> Callable[[Term, Term | Number], Term]:
    return lambda left, right: left.apply(name, right)


def _comparison(predicate: str) -> Callable[[Term, Term | Number], Term]:
    def compare(left: Term, right: Term | Number) -> Term:
        operands = [left.value, left.like(right).value]
        return Term(build("compare", operands, shape(left.value), dtypes.BOOL, predicate=predicate))

    return compare


class Term:
    """A number stands for a tensor of the other operand's type. Nothing else is implicit."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def like(self, other: Term | Number) -> Term:
        if isinstance(other, Term):
            return other
        fill = operations.scalar_attribute(other, dtype(self.value))
        return Term(build("full", [], shape(self.value), dtype(self.value), value=fill))

    def apply(self, name: str, *others: Term | Number) -> Term:
        operands = [self.value, *(self.like(other).value for other in others)]
        return Term(build(name, operands, shape(self.value), dtype(self.value)))

    def cast(self, new: DType) -> Term:
        is_same = dtype(self.value) == new
        return self if is_same else Term(build("cast", [self.value], shape(self.value), new))

    def wide(self) -> Term:
        return self.cast(dtypes.widened(dtype(self.value)))

    def where(self, condition: Term, otherwise: Term | Number = 0) -> Term:
        operands = [condition.value, self.value, self.like(otherwise).value]
        return Term(build("select", operands, shape(self.value), dtype(self.value)))

    def sum(self, axes: Sequence[int]) -> Term:
        kept = [size for axis, size in enumerate(shape(self.value)) if axis not in axes]
        settings = {"kind": "sum", "axes": tuple(sorted(axes))}
        return Term(build("reduce", [self.value], kept, dtype(self.value), **settings))

    def mean(self, axes: Sequence[int]) -> Term:
        total, count = self.sum(axes), sizes.product(shape(self.value)[axis] for axis in axes)
        if isinstance(count, int):
            return total / count
        size = tensors.sizes_attribute([count])
        counted = Term(build("size", [], shape(total.value), dtypes.I64, value=size))
        return total / counted.cast(dtype(total.value))

    def spread(self, like: Term, axes: Sequence[int]) -> Term:
        """Puts back the axes that a reduction of `like` has dropped."""
        if not axes:
            return self
        kept = tuple(axis for axis in range(tensors.rank(like.value)) if axis not in axes)
        long = [(a, size) for a, size in zip(kept, shape(self.value), strict=True) if size != 1]
        source = self.value
        if len(long) < len(kept):
            source = build("reshape", [source], [size for _, size in long], dtype(source))
        targets = tuple(axis for axis, _ in long)
        return Term(build("broadcast", [source], shape(like.value), dtype(source), axes=targets))

    def __rtruediv__(self, number: Number) -> Term:
        return self.like(number) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self.apply("not")

    def __rsub__(self, number: Number) -> Term:
        return self.like(number) - self

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __and__ = _operator("and")
    __lt__, __gt__ = _comparison("lt"), _comparison("gt")
    equals = _comparison("eq")
    differs = _comparison("ne")
