"""Transcendental functions from multiplies, adds and selects, so that kernels need no libm.

Each works on f32 and f64, on scalars and vectors. Coefficients are derived here, from series or by
interpolation, to the precision of the type.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.polynomial import chebyshev

from oarlock_compiler.targets.loops import lanes, pairs
from oarlock_compiler.targets.loops.lanes import (
    Lanes,
    apply,
    maximum,
    minimum,
    multiply_add,
    select,
)
from oarlock_dialects.dtypes import F32, F64, I32, I64, DType


@dataclass(frozen=True)
class _Format:
    bits: DType
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    # erf is 1 from here on; below, it takes a polynomial of this degree.
    erf_limit: float
    erf_degree: int


_FORMATS = {F32: _Format(I32, 23, 127, 7, 5, 4.0, 9), F64: _Format(I64, 52, 1023, 13, 11, 6.0, 28)}


def _inverse_series(x: int, sign: int) -> Fraction:
    """atanh(1/x) for sign 1 and atan(1/x) for sign -1, to 1,200 bits."""
    scale = 1 << 1216
    count = math.ceil(608 / math.log2(x))
    return Fraction(
        sum(sign**k * scale // ((2 * k + 1) * x ** (2 * k + 1)) for k in range(count)), scale
    )


_LN2 = 2 * _inverse_series(3, 1)
_PI = 16 * _inverse_series(5, -1) - 4 * _inverse_series(239, -1)


def _pieces(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats whose sum is the number to `count` times their precision."""
    pieces = []
    for _ in range(count):
        pieces.append(float(dtype.type(float(number))))
        number -= Fraction(pieces[-1])
    return pieces


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """The constant coefficient comes first."""
    result = lanes.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _in_f64(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """Also tells the function which type its result will be rounded to."""

    def widened(*operands: Lanes) -> Lanes:
        dtype = operands[0].dtype
        if dtype == F64:
            return function(dtype, *lanes.align(*operands))
        wide = (operand.cast("arith.extf", F64) for operand in lanes.align(*operands))
        return function(dtype, *wide).cast("arith.truncf", dtype)

    return widened


def _nearest_integer(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """`x*factor` rounded, as a float and as an integer. The adder does the rounding."""
    form = _FORMATS[x.dtype]
    shifter = lanes.constant(1.5 * 2.0**form.mantissa, x.dtype)
    shifted = multiply_add(x, factor, shifter)
    return shifted - shifter, shifted.reinterpret(form.bits) - shifter.reinterpret(form.bits)


def _subtract_multiple(x: Lanes, count: Lanes, unit: Fraction, pieces: int) -> Lanes:
    for piece in _pieces(unit, x.dtype, pieces):
        x = multiply_add(count, -piece, x)
    return x


def _power_of_two(exponent: Lanes, dtype: DType) -> Lanes:
    return ((exponent + _FORMATS[dtype].bias) << _FORMATS[dtype].mantissa).reinterpret(dtype)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """(m, n) with exp(x) = (1 + m) * 2**n."""
    count, exponent = _nearest_integer(x, float(1 / _LN2))
    rest = _subtract_multiple(x, count, _LN2, 2)
    series = [1 / math.factorial(k + 1) for k in range(_FORMATS[x.dtype].exp_terms)]
    return _polynomial(rest, series) * rest, exponent


def exp(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype]
    # Masked scores are set apart: a product that underflows is slow on some processors.
    vanishes = x < -(form.bias + form.mantissa) * math.log(2)
    fraction, exponent = _split_exp(select(vanishes, 0.0, minimum(form.bias * 0.7, x)))
    # Two factors reach the subnormals and infinity, which one cannot.
    half = exponent >> 1
    first = _power_of_two(half, x.dtype)
    result = multiply_add(fraction, first, first) * _power_of_two(exponent - half, x.dtype)
    return select(vanishes, 0.0, result)


def exp_through_exp2(x: Lanes) -> Lanes:
    """Of an f32, where `math.exp2` is an instruction. That need not give subnormals."""
    form = _FORMATS[F32]
    shifter, limit = 1.5 * 2.0**form.mantissa + form.bias, (form.bias - 1) * math.log(2)
    high, low = _pieces(1 / _LN2, F32, 2)
    shifted = multiply_add(maximum(minimum(x, limit), -limit), high, shifter)
    # Past the limit the rest grows, and the product overflows or underflows as it should.
    rest = multiply_add(x, low, multiply_add(x, high, shifter - shifted))
    return apply("math.exp2", rest) * (shifted.reinterpret(I32) << form.mantissa).reinterpret(F32)


@functools.cache
def _exp2_coefficients() -> list[float]:
    """p with 2**x = 1 + x*p(x) on [-1/2, 1/2], to the precision of f32."""
    nodes = chebyshev.chebpts1(6) / 2
    return [float(c) for c in np.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, 5)[::-1]]


def softmax_weight(x: Lanes) -> Lanes:
    """`exp` of an f32 that is not positive, in half the instructions. A subnormal result is 0."""
    bias = _FORMATS[F32].bias
    shifter = 1.5 * 2.0**23 + bias
    shifted = multiply_add(x, float(1 / _LN2), shifter)
    rest = multiply_add(x, float(1 / _LN2), shifter - shifted)
    scale = (shifted.reinterpret(I32) << 23).reinterpret(F32)
    vanishes = x < (2 - bias) * math.log(2)
    fraction = _polynomial(rest, [1.0, *_exp2_coefficients()])
    return select(vanishes, 0.0, fraction) * select(vanishes, 0.0, scale)


def _small_expm1(x: Lanes) -> Lanes:
    """For x up to 40."""
    fraction, exponent = _split_exp(maximum(-40.0, x))
    scale = _power_of_two(exponent, x.dtype)
    return multiply_add(fraction, scale, scale - 1.0)


def expm1(x: Lanes) -> Lanes:
    return apply("math.copysign", select(x > 40.0, exp(x), _small_expm1(x)), x)


def tanh(x: Lanes) -> Lanes:
    decay = _small_expm1(abs(x) * -2.0)
    return apply("math.copysign", decay / (decay + 2.0), x)


@functools.cache
def _erf_coefficients(dtype: DType) -> list[float]:
    """p with erfc(x) = exp(x * p(t)), where t maps [0, limit] to [-1, 1]."""
    form = _FORMATS[dtype]

    def exponent(t: float) -> float:
        x = (t + 1) * form.erf_limit / 2
        return (math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))) / x

    nodes = chebyshev.chebpts1(512)
    # An error matters less and less as erfc vanishes.
    weights = [max(math.erfc((t + 1) * form.erf_limit / 2), 1e-3) for t in nodes]
    values, fitted = np.array([exponent(t) for t in nodes]), np.zeros(form.erf_degree + 1)
    # The second fit recovers the digits that the solver lost in the first.
    for _ in range(2):
        residual = values - chebyshev.chebval(nodes, fitted)
        fitted += chebyshev.chebfit(nodes, residual, form.erf_degree, w=weights)
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(fitted)]


def erf(x: Lanes) -> Lanes:
    limit = _FORMATS[x.dtype].erf_limit
    magnitude = minimum(limit, abs(x))
    slope = _polynomial(multiply_add(magnitude, 2 / limit, -1.0), _erf_coefficients(x.dtype))
    return apply("math.copysign", _small_expm1(magnitude * slope), x)


def _split_float(x: Lanes) -> tuple[Lanes, Lanes]:
    """(m, n) with x = m * 2**n and m in [sqrt(1/2), sqrt(2)), for positive, finite x."""
    form = _FORMATS[x.dtype]
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = select(is_tiny, x * 2.0**form.mantissa, x).reinterpret(form.bits)
    exponent = (
        bits - lanes.constant(math.sqrt(0.5), x.dtype).reinterpret(form.bits)
    ) >> form.mantissa
    mantissa = (bits - (exponent << form.mantissa)).reinterpret(x.dtype)
    return mantissa, select(is_tiny, exponent - form.mantissa, exponent)


def log(x: Lanes) -> Lanes:
    mantissa, exponent = _split_float(x)
    # log(m) = 2 * atanh((m - 1) / (m + 1))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = [2 / (2 * k + 1) for k in range(_FORMATS[x.dtype].log_terms)]
    count = exponent if exponent.dtype == I32 else exponent.cast("arith.trunci", I32)
    fraction = _polynomial(ratio * ratio, series) * ratio
    result = _subtract_multiple(fraction, count.cast("arith.sitofp", x.dtype), -_LN2, 2)
    result = select(x < math.inf, result, x)
    return select(x < 0.0, math.nan, select(x.equals(0.0), -math.inf, result))


def log1p(x: Lanes) -> Lanes:
    # The ratio makes up for what the sum rounded away.
    rounded = x + 1.0
    is_plain = rounded.equals(1.0) | x.equals(math.inf)
    return select(is_plain, x, log(rounded) * (x / (rounded - 1.0)))


def _is_negative(x: Lanes) -> Lanes:
    """True for -0.0 too."""
    return x.reinterpret(_FORMATS[x.dtype].bits) < 0


def _is_integer(x: Lanes) -> Lanes:
    return apply("math.floor", x).equals(x)


def _exact_power(base: Lanes, exponent: Lanes) -> Lanes:
    """In twice the precision of f64, so that a result that f64 holds, such as 10**2, is exact."""
    mantissa, scale = _split_float(base)
    ratio = pairs.divide(mantissa - 1.0, pairs.exact_sum(mantissa, lanes.constant(1.0, F64)))
    square = pairs.multiply(ratio, ratio)
    rest = _polynomial(square.high, [2 / (2 * k + 1) for k in range(2, 14)]) * square.high
    series = pairs.add(pairs.constant(_pieces(Fraction(2, 3), F64, 2)), pairs.of(rest))
    series = pairs.add(pairs.constant([2.0, 0.0]), pairs.multiply(series, square))
    ln2 = pairs.constant(_pieces(_LN2, F64, 2))
    whole = pairs.multiply(pairs.of(scale.cast("arith.trunci", I32).cast("arith.sitofp", F64)), ln2)
    product = pairs.multiply(pairs.add(whole, pairs.multiply(series, ratio)), pairs.of(exponent))

    count, power = _nearest_integer(product.high, float(1 / _LN2))
    high, low = multiply_add(-count, ln2.high, product.high), product.low - count * ln2.low
    tail = _polynomial(high, [1 / math.factorial(k) for k in range(2, 15)]) * high * high
    head = pairs.exact_sum(high, lanes.constant(1.0, F64))
    fraction = head.high + (multiply_add(low, head.high + tail, head.low) + tail)
    half = power >> 1
    result = fraction * _power_of_two(half, F64) * _power_of_two(power - half, F64)
    is_ordinary = (base > 0.0) & (base < math.inf) & (abs(product.high) < 750.0)
    # Otherwise it is 0, infinite or NaN, and the signs say which.
    trend = (base - 1.0) * exponent
    return select(is_ordinary, result, select(trend < 0.0, 0.0, trend * math.inf))


def _power(dtype: DType, base: Lanes, exponent: Lanes) -> Lanes:
    size = _exact_power(abs(base), exponent) if dtype == F64 else exp(log(abs(base)) * exponent)
    result = select(abs(base).equals(1.0) & ~exponent.is_nan(), 1.0, size)
    is_odd = _is_integer(exponent) & ~_is_integer(exponent * 0.5)
    result = select(_is_negative(base) & is_odd, -result, result)
    result = select((base < 0.0) & (base > -math.inf) & ~_is_integer(exponent), math.nan, result)
    return select(exponent.equals(0.0) | base.equals(1.0), 1.0, result)


def _within_one_turn(x: Lanes, dtype: DType) -> Lanes:
    """Takes whole turns off a huge angle. Each partial product is exact, and so is its fraction."""
    turns = lanes.constant(0.0, F64)
    for piece in _pieces(1 / (2 * _PI), F64, 4 if dtype == F32 else 20):
        high = x * piece
        for part in (high, multiply_add(x, piece, -high)):
            turns = turns + (part - apply("math.roundeven", part))
            turns = turns - apply("math.roundeven", turns)
    return turns * math.tau


def _sine(quarter_turns: int, dtype: DType, x: Lanes) -> Lanes:
    is_huge = abs(x) > 1e9
    (x,) = lanes.branch(
        is_huge.any(), lambda: [select(is_huge, _within_one_turn(x, dtype), x)], [x]
    )
    count, quadrant = _nearest_integer(x, float(2 / _PI))
    rest = _subtract_multiple(x, count, _PI / 2, 3)
    orders = range(6 if dtype == F32 else 9)
    square = rest * rest
    sine = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in orders]) * rest
    cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in orders])
    quadrant = quadrant + quarter_turns
    result = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), result, -result)


def _atan2(_: DType, y: Lanes, x: Lanes) -> Lanes:
    is_steep = abs(y) > abs(x)
    ratio = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    ratio = select(abs(y).equals(abs(x)), select(y.equals(0.0), y, 1.0), ratio)
    # Halving the angle twice makes the series short.
    for _halving in range(2):
        ratio = ratio / (apply("math.sqrt", multiply_add(ratio, ratio, 1.0)) + 1.0)
    angle = _polynomial(ratio * ratio, [4 * (-1) ** k / (2 * k + 1) for k in range(12)]) * ratio
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return apply("math.copysign", select(_is_negative(x), math.pi - angle, angle), y)


def _remainder(_: DType, dividend: Lanes, divisor: Lanes) -> Lanes:
    """Exact, by long division 40 bits at a time."""
    is_valid = (abs(dividend) < math.inf) & (abs(divisor) > 0.0)
    unit = select(is_valid, abs(divisor), 1.0)

    def subtract(carried: list[Lanes]) -> list[Lanes]:
        (rest,) = carried
        third = maximum(_split_float(rest)[1] - _split_float(unit)[1] - 40, 0) // 3
        scale = _power_of_two(third, F64)
        step = unit * scale * scale * scale
        smaller = multiply_add(-apply("math.floor", rest / step), step, rest)
        return [select(rest >= unit, select(smaller < 0.0, smaller + step, smaller), rest)]

    start = select(is_valid, abs(dividend), 0.0)
    (rest,) = lanes.loop_while(lambda carried: (carried[0] >= unit).any(), subtract, [start])
    return select(is_valid, apply("math.copysign", rest, dividend), math.nan)


def _integer_power(base: Lanes, exponent: Lanes) -> Lanes:
    base, exponent = lanes.align(base, exponent)

    def square(carried: list[Lanes]) -> list[Lanes]:
        result, factor, bits = carried
        return [select((bits & 1).equals(0), result, result * factor), factor * factor, bits >> 1]

    # Only 1 and -1 have negative powers that are not 0, and there the parity alone matters.
    is_inverse = exponent < 0
    start = [
        lanes.constant(1, base.dtype, base.width),
        base,
        select(is_inverse, exponent & 1, exponent),
    ]
    result = lanes.loop_while(lambda carried: (carried[2] > 0).any(), square, start)[0]
    return select(is_inverse & ~abs(base).equals(1), 0, result)


def _keeping_nan(choose: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes, Lanes], Lanes]:
    # The second operand is the one that is constant in relu and clamp, where the test folds away.
    return lambda left, right: select(right.is_nan(), right, choose(right, left))


# The ops that LLVM would turn into calls, or into more instructions than they need.
EXPANSIONS: Mapping[str, Callable[..., Lanes]] = {
    "math.exp": exp,
    "math.expm1": expm1,
    "math.log": log,
    "math.log1p": log1p,
    "math.tanh": tanh,
    "math.erf": erf,
    "math.sin": _in_f64(functools.partial(_sine, 0)),
    "math.cos": _in_f64(functools.partial(_sine, 1)),
    "math.powf": _in_f64(_power),
    "math.atan2": _in_f64(_atan2),
    "math.ipowi": _integer_power,
    "arith.remf": _in_f64(_remainder),
    "arith.maximumf": _keeping_nan(maximum),
    "arith.minimumf": _keeping_nan(minimum),
}
