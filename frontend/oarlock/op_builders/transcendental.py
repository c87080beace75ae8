"""Roots, exponentials, logarithms and trigonometry, from the dialect's few primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from mlir import ir

from oarlock.op_builders.arithmetic import (
    add,
    div,
    gt,
    lt,
    masked_fill,
    maximum,
    mul,
    neg,
    power,
    sign_and_size,
    sub,
    where,
)
from oarlock.op_builders.promotion import Operand, float_function, float_type, unify
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F64
from oarlock_dialects.tensors import dtype

# Beyond these, `exp(-x)` is lost beside `exp(x)`, and 1 beside `x*x`, even in f64.
_LARGE_EXPONENT = 20.0
_LARGE_ROOT = 2.0**28


def _primitive(name: str) -> Callable[[ir.Value], ir.Value]:
    return lambda value: ops.elementwise(name, ops.cast(value, float_type(value)))


sqrt, exp, expm1, log, log1p = map(_primitive, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tanh, erf = map(_primitive, ("sin", "cos", "tanh", "erf"))


def atan2(rise: Operand, run: Operand) -> ir.Value:
    return ops.elementwise("atan2", *unify(rise, run, kind=float_type(rise, run)))


@float_function
def rsqrt(value: ir.Value) -> ir.Value:
    return div(1, sqrt(value))


@float_function
def exp2(value: ir.Value) -> ir.Value:
    return power(2.0, value)


@float_function
def _logarithm(value: ir.Value, base: int) -> ir.Value:
    # In f64 the powers of the base round to whole numbers, which callers often floor.
    return ops.cast(div(log(ops.cast(value, F64)), math.log(base)), dtype(value))


log2 = functools.partial(_logarithm, base=2)
log10 = functools.partial(_logarithm, base=10)


@float_function
def erfc(value: ir.Value) -> ir.Value:
    # `1 - erf(x)` cancels. Where even f64 has too few digits, a continued fraction takes over.
    # It is kept from 0, where its slope would be NaN although it is not chosen.
    wide = ops.cast(value, F64)
    far = fraction = maximum(wide, 3)
    for depth in range(24, 0, -1):
        fraction = add(far, div(depth / 2, fraction))
    tail = div(exp(neg(mul(far, far))), mul(fraction, math.sqrt(math.pi)))
    return ops.cast(where(gt(wide, 3), tail, sub(1, erf(wide))), dtype(value))


@float_function
def tan(value: ir.Value) -> ir.Value:
    return div(sin(value), cos(value))


def _other_leg(value: ir.Value) -> ir.Value:
    """`sqrt(1 - x*x)`, accurate near 1."""
    return sqrt(mul(sub(1, value), add(1, value)))


@float_function
def asin(value: ir.Value) -> ir.Value:
    return atan2(value, _other_leg(value))


@float_function
def acos(value: ir.Value) -> ir.Value:
    return atan2(_other_leg(value), value)


def atan(value: ir.Value) -> ir.Value:
    return atan2(value, 1)


def _half_exp(value: ir.Value) -> ir.Value:
    """`exp(x) / 2`, which is finite a little longer than `exp(x)` is."""
    root = exp(mul(value, 0.5))
    return mul(mul(root, 0.5), root)


@float_function
def sinh(value: ir.Value) -> ir.Value:
    sign, size = sign_and_size(value)
    is_small = lt(size, _LARGE_EXPONENT)
    grown = expm1(where(is_small, size, 0))
    small = mul(add(grown, div(grown, add(grown, 1))), 0.5)
    return mul(where(is_small, small, _half_exp(size)), sign)


@float_function
def cosh(value: ir.Value) -> ir.Value:
    half = _half_exp(sign_and_size(value)[1])
    return add(half, div(0.25, half))


@float_function
def asinh(value: ir.Value) -> ir.Value:
    sign, size = sign_and_size(value)
    is_large = gt(size, _LARGE_ROOT)
    # Each formula gets a harmless argument where it is not chosen, or its slope would be NaN.
    near, far = masked_fill(size, is_large, 0), where(is_large, size, 1)
    squared = mul(near, near)
    small = log1p(add(near, div(squared, add(sqrt(add(squared, 1)), 1))))
    return mul(where(is_large, add(log(far), math.log(2)), small), sign)


@float_function
def acosh(value: ir.Value) -> ir.Value:
    above = sub(value, 1)
    small = log1p(add(above, mul(sqrt(above), sqrt(add(value, 1)))))
    return where(gt(value, _LARGE_ROOT), add(log(value), math.log(2)), small)


@float_function
def atanh(value: ir.Value) -> ir.Value:
    return mul(sub(log1p(value), log1p(neg(value))), 0.5)
