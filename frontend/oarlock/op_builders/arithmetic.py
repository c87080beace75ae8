"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from mlir import ir

from oarlock.op_builders.promotion import (
    Operand,
    convert,
    float_function,
    float_type,
    result_type,
    shape_of,
    unify,
    widen,
)
from oarlock.op_builders.views import broadcast_shapes
from oarlock_dialects import dtypes, ops
from oarlock_dialects.complexes import is_complex, parts
from oarlock_dialects.dtypes import BOOL, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops import complex_forms
from oarlock_dialects.tensors import dtype

Binary = Callable[[Operand, Operand], ir.Value]


def _binary(name: str, on_bools: str | None = None) -> Binary:
    def build(left: Operand, right: Operand) -> ir.Value:
        values = unify(left, right)
        return ops.elementwise(on_bools if on_bools and dtype(values[0]) == BOOL else name, *values)

    return build


def _comparison(predicate: str) -> Binary:
    return lambda left, right: ops.compare(predicate, *unify(left, right))


def _logical(name: str) -> Binary:
    return lambda left, right: ops.elementwise(name, *unify(left, right, kind=BOOL))


add = _binary("add", on_bools="or")
sub = _binary("sub")
fmod = _binary("rem")
maximum = _binary("max")
minimum = _binary("min")
bitwise_and = _binary("and")
bitwise_or = _binary("or")
bitwise_xor = _binary("xor")
shift_left = _binary("shl")
shift_right = _binary("shr")
logical_and, logical_or, logical_xor = map(_logical, ("and", "or", "xor"))
eq, ne, lt, le, gt, ge = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))

neg = functools.partial(ops.elementwise, "neg")
invert = functools.partial(ops.elementwise, "not")


def _scale(name: str, left: Operand, right: Operand, kind: DType) -> ir.Value:
    """Eager does not round a scalar factor or divisor to the narrow type of the result."""
    if dtypes.is_narrow_float(kind) and not shape_of(right):
        wide = unify(convert(left, kind), right, kind=dtypes.widened(kind))
        return ops.cast(ops.elementwise(name, *wide), kind)
    return ops.elementwise(name, *unify(left, right, kind=kind))


def mul(left: Operand, right: Operand) -> ir.Value:
    kind = result_type(left, right)
    return _scale("and" if kind == BOOL else "mul", left, right, kind)


def div(left: Operand, right: Operand) -> ir.Value:
    return _scale("div", left, right, float_type(left, right))


def add_scaled(left: Operand, right: Operand, factor: Operand) -> ir.Value:
    """`left + factor*right`, rounded once."""
    if factor == 1:
        return add(left, right)
    kind = result_type(left, right)
    left, right, factor = map(widen, unify(left, right, factor, kind=kind))
    return ops.cast(add(left, mul(right, factor)), kind)


def where(condition: ir.Value, on_true: Operand, on_false: Operand) -> ir.Value:
    kind = result_type(on_true, on_false)
    common = broadcast_shapes(*map(shape_of, (condition, on_true, on_false)))
    choices = (convert(operand, kind, common) for operand in (on_true, on_false))
    return ops.select(convert(condition, BOOL, common), *choices)


def masked_fill(value: ir.Value, mask: ir.Value, fill: Operand) -> ir.Value:
    common = broadcast_shapes(shape_of(value), shape_of(mask))
    return where(mask, convert(fill, dtype(value), common), value)


def _rounds_wrong_way(rest: ir.Value, divisor: ir.Value) -> ir.Value:
    """Where a truncated quotient lies above the floored one."""
    return logical_and(ne(rest, 0), ne(lt(rest, 0), lt(divisor, 0)))


def remainder(left: Operand, right: Operand) -> ir.Value:
    """It has the sign of the divisor."""
    dividend, divisor = unify(left, right)
    rest = fmod(dividend, divisor)
    return where(_rounds_wrong_way(rest, divisor), add(rest, divisor), rest)


def trunc_divide(left: Operand, right: Operand) -> ir.Value:
    return trunc(_scale("div", left, right, result_type(left, right)))


def floor_divide(left: Operand, right: Operand) -> ir.Value:
    kind = result_type(left, right)
    right = right if dtypes.is_narrow_float(kind) and not shape_of(right) else convert(right, kind)
    dividend, divisor = unify(convert(left, kind), right, kind=dtypes.widened(kind))
    plain, rest = ops.elementwise("div", dividend, divisor), fmod(dividend, divisor)
    excess = ops.cast(_rounds_wrong_way(rest, divisor), dtype(plain))
    if not dtypes.is_float(kind):
        return sub(plain, excess)
    # As in Python: flooring the rounded quotient would make 1.0 // 0.1 ten, not nine.
    exact = round_even(sub(div(sub(dividend, rest), divisor), excess))
    signed = where(eq(exact, 0), copysign(0.0, plain), exact)
    return ops.cast(where(eq(divisor, 0), plain, signed), kind)


def power(base: Operand, exponent: Operand) -> ir.Value:
    kind = result_type(base, exponent)
    if not dtypes.is_inexact(kind) and isinstance(exponent, int) and exponent < 0:
        raise CompileError(f"integers cannot be raised to the negative power {exponent}")
    if kind == BOOL:
        return logical_or(base, logical_not(convert(exponent, BOOL)))
    return ops.elementwise("pow", *unify(base, exponent))


def copysign(magnitude: Operand, signed: Operand) -> ir.Value:
    return ops.elementwise(
        "copysign", *unify(magnitude, signed, kind=float_type(magnitude, signed))
    )


def sign_and_size(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Two factors of a float. An odd function of them keeps the slope at 0 that `abs` loses."""
    direction = copysign(1.0, value)
    return direction, mul(direction, value)


def clamp(value: ir.Value, low: Operand | None = None, high: Operand | None = None) -> ir.Value:
    """It keeps NaN. If the bounds cross, the upper one wins."""
    kind = result_type(value, *(bound for bound in (low, high) if bound is not None))
    value = ops.cast(value, kind)
    for name, bound in (("max", low), ("min", high)):
        if bound is not None:
            value = ops.elementwise(name, *unify(value, bound, kind=kind))
    return value


def logical_not(value: ir.Value) -> ir.Value:
    return invert(ops.cast(value, BOOL))


def absolute(value: ir.Value) -> ir.Value:
    if is_complex(value):
        return complex_forms.magnitude(value)
    return value if dtype(value) == BOOL else ops.elementwise("abs", value)


def square(value: ir.Value) -> ir.Value:
    return power(value, 2)


def reciprocal(value: ir.Value) -> ir.Value:
    return div(1, value)


def sign(value: ir.Value) -> ir.Value:
    """The sign of NaN is 0. That of a complex number is its direction."""
    if is_complex(value):
        is_zero = eq(value, 0)
        return where(is_zero, 0, div(value, where(is_zero, 1, absolute(value))))
    if dtype(value) == BOOL:
        return value
    return sub(ops.cast(gt(value, 0), dtype(value)), ops.cast(lt(value, 0), dtype(value)))


def signbit(value: ir.Value) -> ir.Value:
    return lt(copysign(1.0, value), 0)


def _rounding(function: Callable[[ir.Value], ir.Value]) -> Callable[[ir.Value], ir.Value]:
    return lambda value: function(value) if dtypes.is_inexact(dtype(value)) else value


floor = _rounding(functools.partial(ops.elementwise, "floor"))
round_even = _rounding(functools.partial(ops.elementwise, "round"))
ceil = _rounding(lambda value: neg(floor(neg(value))))
trunc = _rounding(lambda value: copysign(floor(absolute(value)), value))


@float_function
def round_decimals(value: ir.Value, decimals: int) -> ir.Value:
    factor = 10.0 ** abs(decimals)
    if decimals < 0:
        return mul(round_even(div(value, factor)), factor)
    return div(round_even(mul(value, factor)), factor)


def isnan(value: ir.Value) -> ir.Value:
    return ne(value, value)


def isinf(value: ir.Value) -> ir.Value:
    if is_complex(value):
        return logical_or(*map(isinf, parts(value)))
    return eq(absolute(widen(value)), math.inf)


def isfinite(value: ir.Value) -> ir.Value:
    if is_complex(value):
        return logical_and(*map(isfinite, parts(value)))
    return lt(absolute(widen(value)), math.inf)
