"""The gamma functions and the inverse of erf. All are computed in f64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders.arithmetic import (
    absolute,
    add,
    div,
    eq,
    isinf,
    logical_or,
    lt,
    maximum,
    mul,
    neg,
    round_even,
    sign_and_size,
    square,
    sub,
    where,
)
from oarlock.op_builders.promotion import Operand, float_function
from oarlock.op_builders.transcendental import erf, erfc, exp, log, log1p, sin, sqrt, tan
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F64
from oarlock_dialects.tensors import dtype

# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# From here on, the asymptotic series are as exact as f64. Smaller arguments are moved up by it.
_SHIFT = 10


def _series(value: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """The sum of `coefficients[k - 1] / value**(2*k)`."""
    squared = mul(value, value)
    result: Operand = 0.0
    for coefficient in reversed(coefficients):
        result = div(add(result, coefficient), squared)
    return result


def _reflected(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`x`, or `1 - x` if that is negative; and `pi * x` within half a turn of 0."""
    is_negative = lt(value, 0)
    # Where the angle is not needed it is 1, since a pole there would make the slope NaN.
    angle = where(is_negative, mul(sub(value, round_even(value)), math.pi), 1)
    return where(is_negative, sub(1, value), value), angle


@float_function
def lgamma(value: ir.Value) -> ir.Value:
    wide = ops.cast(value, F64)
    positive, angle = _reflected(wide)
    is_small = lt(positive, _SHIFT)
    large = where(is_small, add(positive, _SHIFT), positive)
    rising = functools.reduce(mul, (add(positive, step) for step in range(_SHIFT)))
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    leading = add(mul(sub(large, 0.5), sub(log(large), 1)), (math.log(2 * math.pi) - 1) / 2)
    result = add(leading, mul(_series(large, terms), large))
    result = where(is_small, sub(result, log(absolute(rising))), result)
    # Exactly 0 at the roots, with the slope that it has there.
    is_root = logical_or(eq(positive, 1), eq(positive, 2))
    result = sub(result, where(is_root, ops.stop_gradient(result), 0))
    mirrored = sub(sub(math.log(math.pi), log(absolute(sin(angle)))), result)
    result = where(isinf(wide), math.inf, where(lt(wide, 0), mirrored, result))
    return ops.cast(result, dtype(value))


@float_function
def digamma(value: ir.Value) -> ir.Value:
    """At 0 it is infinite, with the opposite sign. At the other poles it is NaN."""
    wide = ops.cast(value, F64)
    positive, angle = _reflected(wide)
    is_small = lt(positive, _SHIFT)
    large = where(is_small, add(positive, _SHIFT), positive)
    steps = functools.reduce(add, (div(1, add(positive, n)) for n in range(1, _SHIFT)))
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    result = sub(sub(log(large), div(0.5, large)), _series(large, terms))
    result = where(is_small, sub(sub(result, steps), div(1, positive)), result)
    mirrored = where(eq(angle, 0), math.nan, sub(result, div(math.pi, tan(angle))))
    return ops.cast(where(lt(wide, 0), mirrored, result), dtype(value))


@float_function
def erfinv(value: ir.Value) -> ir.Value:
    """Halley's method, from Winitzki's estimate, which is right to two digits."""
    wide = ops.cast(value, F64)
    (sign, size), bend = sign_and_size(wide), 0.147
    depth = neg(log1p(neg(square(maximum(size, 0.01)))))
    middle = sub(2 / (math.pi * bend), mul(depth, 0.5))
    root = sqrt(sub(sqrt(add(mul(middle, middle), div(depth, bend))), middle))
    root = where(lt(size, 0.01), mul(size, math.sqrt(math.pi) / 2), root)
    for _ in range(3 if dtype(value) == F64 else 2):
        excess = sub(erf(root), size)
        if dtype(value) == F64:
            # Near 1, f64 has no digits to spare for the difference.
            excess = where(lt(size, 0.5), excess, sub(sub(1, size), erfc(root)))
        step = mul(mul(excess, math.sqrt(math.pi) / 2), exp(mul(root, root)))
        root = sub(root, div(step, add(mul(root, step), 1)))
    return ops.cast(mul(where(eq(size, 1), math.inf, root), sign), dtype(value))
