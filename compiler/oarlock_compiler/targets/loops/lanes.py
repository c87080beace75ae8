"""Scalars and vectors with Python's operators, and structured control flow over them.

A scalar that meets a vector is broadcast, and a Python number takes its partner's type. Integers
are signed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, vector

from oarlock_dialects import dtypes, operations, scalars
from oarlock_dialects.dtypes import BOOL, I32, I64, DType, Number


@dataclass(frozen=True, eq=False)
class Lanes:
    value: ir.Value
    dtype: DType
    # None for a scalar.
    width: int | None = None

    def __add__(self, other: Operand) -> Lanes:
        return self._arithmetic("arith.addf", "arith.addi", self, other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._arithmetic("arith.subf", "arith.subi", self, other)

    def __rsub__(self, other: Operand) -> Lanes:
        return self._arithmetic("arith.subf", "arith.subi", other, self)

    def __mul__(self, other: Operand) -> Lanes:
        return self._arithmetic("arith.mulf", "arith.muli", self, other)

    def __truediv__(self, other: Operand) -> Lanes:
        return apply("arith.divf", self, other)

    def __floordiv__(self, other: Operand) -> Lanes:
        """For integers that are not negative."""
        return apply("arith.divui", self, other)

    def __mod__(self, other: Operand) -> Lanes:
        """For integers that are not negative."""
        return apply("arith.remui", self, other)

    def __neg__(self) -> Lanes:
        return apply("arith.negf", self) if dtypes.is_float(self.dtype) else 0 - self

    def __abs__(self) -> Lanes:
        return self._arithmetic("math.absf", "math.absi", self)

    def __and__(self, other: Operand) -> Lanes:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Lanes:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Lanes:
        return apply("arith.xori", self, other)

    def __invert__(self) -> Lanes:
        return apply("arith.xori", self, -1)

    def __lshift__(self, other: Operand) -> Lanes:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Lanes:
        return apply("arith.shrsi", self, other)

    def __lt__(self, other: Operand) -> Lanes:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Lanes:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self.compare("ge", other)

    def __bool__(self) -> bool:
        raise TypeError("the value is known only at run time: use `select` or `branch`")

    def equals(self, other: Operand) -> Lanes:
        return self.compare("eq", other)

    def is_nan(self) -> Lanes:
        return self.compare("ne", self)

    def compare(self, predicate: str, other: Operand, dtype: DType | None = None) -> Lanes:
        """A dtype supplies the sign of integers."""
        left, right = align(self, other)
        result = scalars.compare(predicate, left.value, right.value, dtype or self.dtype)
        return Lanes(result, BOOL, left.width)

    def cast(self, name: str, dtype: DType) -> Lanes:
        result = ir.Operation.create(name, [lanes_type(dtype, self.width)], [self.value]).result
        return Lanes(result, dtype, self.width)

    def resize(self, dtype: DType) -> Lanes:
        """As an integer of another width, in which it fits."""
        if dtype == self.dtype:
            return self
        return self.cast(
            "arith.extsi" if dtype.itemsize > self.dtype.itemsize else "arith.trunci", dtype
        )

    def reinterpret(self, dtype: DType) -> Lanes:
        return self.cast("arith.bitcast", dtype)

    def spread(self, width: int | None) -> Lanes:
        if self.width is not None or width is None:
            return self
        return Lanes(vector.broadcast(lanes_type(self.dtype, width), self.value), self.dtype, width)

    def lane(self, number: int) -> Lanes:
        if self.width is None:
            return self
        return Lanes(vector.extract(self.value, [], [number]), self.dtype)

    def reduce(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Combines the lanes pairwise into a scalar."""
        if self.width is None:
            return self
        if self.width == 1:
            return self.lane(0)
        half = self.width // 2
        low, high = (self.shuffle(self, range(start, start + half)) for start in (0, half))
        return combine(low, high).reduce(combine)

    def any(self) -> Lanes:
        if self.width is None:
            return self
        return Lanes(vector.reduction(lanes_type(BOOL), vector.CombiningKind.OR, self.value), BOOL)

    def shuffle(self, other: Lanes, picks: Sequence[int]) -> Lanes:
        return Lanes(vector.shuffle(self.value, other.value, list(picks)), self.dtype, len(picks))

    def _arithmetic(self, floating: str, integer: str, *operands: Operand) -> Lanes:
        return apply(floating if dtypes.is_float(self.dtype) else integer, *operands)


Operand = Lanes | Number


def lanes_type(dtype: DType, width: int | None = None) -> ir.Type:
    element = dtypes.to_mlir(dtype)
    return element if width is None else ir.VectorType.get([width], element)


def constant(number: Number, dtype: DType = I64, width: int | None = None) -> Lanes:
    return Lanes(scalars.constant(number, dtype), dtype).spread(width)


def lane_numbers(width: int, dtype: DType = I64) -> Lanes:
    kind = lanes_type(dtype, width)
    numbers = ir.Attribute.parse(f"dense<{list(range(width))}> : {kind}")
    return Lanes(arith.constant(kind, numbers), dtype, width)


def first_lanes(count: Lanes, width: int) -> Lanes:
    """A mask of the lanes below a count that is at most the width."""
    return lane_numbers(width, I32) < count.resize(I32)


def align(*operands: Operand) -> list[Lanes]:
    known = [operand for operand in operands if isinstance(operand, Lanes)]
    width = next((operand.width for operand in known if operand.width), None)
    return [
        (operand if isinstance(operand, Lanes) else constant(operand, known[0].dtype)).spread(width)
        for operand in operands
    ]


def apply(name: str, *operands: Operand) -> Lanes:
    """An upstream op whose operands and result have one type."""
    aligned = align(*operands)
    value = scalars.apply(name, *(operand.value for operand in aligned))
    return Lanes(value, aligned[0].dtype, aligned[0].width)


def select(condition: Lanes, on_true: Operand, on_false: Operand) -> Lanes:
    first, second = (choice.spread(condition.width) for choice in align(on_true, on_false))
    return Lanes(
        scalars.select(condition.value, first.value, second.value), first.dtype, first.width
    )


def minimum(left: Operand, right: Operand) -> Lanes:
    """If either is NaN, the result is `right`. That is one instruction on x86."""
    first, second = align(left, right)
    return select(first < second, first, second)


def maximum(left: Operand, right: Operand) -> Lanes:
    """If either is NaN, the result is `right`."""
    first, second = align(left, right)
    return select(first > second, first, second)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Lanes:
    """Floats round once."""
    first, second, third = align(left, right, addend)
    if not dtypes.is_float(first.dtype):
        return first * second + third
    return apply("math.fma" if first.width is None else "vector.fma", first, second, third)


def _like(values: Sequence[ir.Value], models: Sequence[Lanes]) -> list[Lanes]:
    return [Lanes(v, model.dtype, model.width) for v, model in zip(values, models, strict=True)]


def _fill(
    region: ir.Region, types: Sequence[ir.Type], build: Callable[[Sequence[ir.Value]], None]
) -> None:
    block = region.blocks.append(*types)
    with ir.InsertionPoint(block):
        build(list(block.arguments))


def _yield(results: Sequence[Lanes] | None, models: Sequence[Lanes]) -> None:
    values = [r.spread(m.width).value for r, m in zip(results or [], models, strict=True)]
    ir.Operation.create("scf.yield", operands=values)


def loop(
    start: Operand,
    stop: Operand,
    step: Operand,
    body: Callable[[Lanes, list[Lanes]], Sequence[Lanes] | None],
    carried: Sequence[Lanes] = (),
) -> list[Lanes]:
    """`for i in range(start, stop, step): carried = body(i, carried)`. A bound gives the type."""
    bounds = align(start, stop, step)
    types = [item.value.type for item in carried]
    op = ir.Operation.create("scf.for", types, [x.value for x in (*bounds, *carried)], regions=1)

    def build(arguments: Sequence[ir.Value]) -> None:
        _yield(body(Lanes(arguments[0], bounds[0].dtype), _like(arguments[1:], carried)), carried)

    _fill(op.regions[0], [bounds[0].value.type, *types], build)
    return _like(op.results, carried)


def loop_while(
    condition: Callable[[list[Lanes]], Lanes],
    body: Callable[[list[Lanes]], Sequence[Lanes]],
    carried: Sequence[Lanes],
) -> list[Lanes]:
    types = [item.value.type for item in carried]
    op = ir.Operation.create("scf.while", types, [item.value for item in carried], regions=2)

    def test(arguments: Sequence[ir.Value]) -> None:
        operands = [condition(_like(arguments, carried)).value, *arguments]
        ir.Operation.create("scf.condition", operands=operands)

    _fill(op.regions[0], types, test)
    _fill(op.regions[1], types, lambda arguments: _yield(body(_like(arguments, carried)), carried))
    return _like(op.results, carried)


def branch(
    condition: Lanes,
    then: Callable[[], Sequence[Lanes] | None],
    carried: Sequence[Lanes] = (),
    otherwise: Callable[[], Sequence[Lanes] | None] | None = None,
) -> list[Lanes]:
    """`carried = then() if condition else otherwise()`; with no `otherwise` it stays as it is."""
    types = [item.value.type for item in carried]
    op = ir.Operation.create("scf.if", types, [condition.value], regions=2)
    _fill(op.regions[0], [], lambda _: _yield(then(), carried))
    _fill(op.regions[1], [], lambda _: _yield(otherwise() if otherwise else carried, carried))
    return _like(op.results, carried)


def when(condition: Lanes | None, then: Callable[[], object]) -> None:
    """With no condition, always."""

    def body() -> None:
        then()

    if condition is None:
        body()
    else:
        branch(condition, body)


def copy_op(op: ir.Operation, operands: Sequence[Lanes], dtype: DType) -> Lanes:
    """A scalar op of `arith` or `math`, done in every lane."""
    width = next((operand.width for operand in operands if operand.width), None)
    values = [operand.spread(width).value for operand in operands]
    copy = ir.Operation.create(
        op.name, [lanes_type(dtype, width)], values, operations.attributes_of(op)
    )
    return Lanes(copy.result, dtype, width)
