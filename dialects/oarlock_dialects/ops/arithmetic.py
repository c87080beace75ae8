"""Elementwise arithmetic. Each op is one declaration: its reference, scalar body and slopes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects import arith

from oarlock_dialects import dtypes, scalars
from oarlock_dialects.dtypes import Array, DType, Number
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import producer
from oarlock_dialects.ops.pointwise import (
    elementwise,
    permuted_elementwise,
    same_position,
    widen_operands,
)
from oarlock_dialects.ops.sources import full_like, splat_value
from oarlock_dialects.rules import InvalidValueError, Kind, Rules, define
from oarlock_dialects.scalars import apply, by_type, constant
from oarlock_dialects.tensors import dtype

# From the operands' dtype and the operands, with narrow floats already widened.
ScalarBody = Callable[..., ir.Value]
Simplify = Callable[[ir.Operation], ir.Value | None]
# One operand's cotangent from the result's, the result and the operands, all widened.
Slope = Callable[..., Term | None]

_TF32_HALF_UNIT = 0x1000


@dataclass(frozen=True)
class Arithmetic:
    """What a declaration says of its op, beside the rules. Tests make their cases from it."""

    reference: Callable[..., Array]
    operand_count: int
    takes_floats: bool
    # Targets approximate it, in tens of instructions, and need not agree in the last bits.
    is_approximated: bool
    # For positive operands between these, neither its value nor its slopes are large.
    magnitudes: tuple[float, float]


# By the name that `elementwise` takes.
ARITHMETIC: dict[str, Arithmetic] = {}


def _arithmetic(
    name: str,
    reference: Callable[..., Array],
    body: ScalarBody | str,
    simplify: Simplify | None = None,
    divides: bool = False,
    slopes: Sequence[Slope] = (),
    operands: int = 0,
    is_approximated: bool = False,
    magnitudes: tuple[float, float] = (0.5, 2.0),
) -> None:
    """`body` may be the name of the upstream op that serves every dtype.

    An op that takes floats has a slope for each operand. Any other gives its number of `operands`.
    """
    assert bool(slopes) != bool(operands), f"oar.{name} needs either `slopes` or `operands`"
    count = operands or len(slopes)
    ARITHMETIC[name] = Arithmetic(reference, count, bool(slopes), is_approximated, magnitudes)

    def gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value | None:
        found = slopes[position](*(Term(v).wide() for v in (cotangent, op.result, *op.operands)))
        return None if found is None else found.cast(dtype(op.result)).value

    def evaluate(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
        wide = dtypes.widened(operands[0].dtype)
        if check(op) and not operands[1].all():
            raise InvalidValueError("integer division by zero")
        result = np.asarray(reference(*(operand.astype(wide, copy=False) for operand in operands)))
        return dtypes.convert(result.astype(wide, copy=False), operands[0].dtype)

    def scalar(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
        wide, values = widen_operands(op, values)
        result = apply(body, *values) if isinstance(body, str) else body(wide, *values)
        return scalars.convert(result, wide, dtype(op.result))

    def check(op: ir.Operation) -> str | None:
        unsafe = divides and not dtypes.is_float(dtype(op.result))
        return "divisor" if unsafe and not splat_value(op.operands[1]) else None

    define(
        name,
        Rules(
            Kind.ELEMENTWISE,
            evaluate,
            same_position,
            scalar,
            simplify=simplify,
            permuted=permuted_elementwise,
            gradient=gradient if slopes else None,
            is_additive=name in ("add", "sub", "neg"),
            is_linear=lambda op: name == "mul",
            check=check,
        ),
    )


_function = functools.partial(_arithmetic, is_approximated=True)


def _typed(floating: str, signed: str, unsigned: str | None = None) -> ScalarBody:
    return lambda kind, *values: apply(by_type(kind, floating, signed, unsigned), *values)


def _identity(neutral: Number, commutes: bool = True) -> Simplify:
    """Drops an operand that changes nothing. Adding 0.0 does: it turns -0.0 into 0.0."""

    def simplify(op: ir.Operation) -> ir.Value | None:
        left, right = op.operands
        wanted = repr(dtypes.convert_number(neutral, dtype(op.result)))
        if repr(splat_value(right)) == wanted:
            return left
        return right if commutes and repr(splat_value(left)) == wanted else None

    return simplify


def _negate(kind: DType, value: ir.Value) -> ir.Value:
    if dtypes.is_float(kind):
        return apply("arith.negf", value)
    return apply("arith.subi", constant(0, kind), value)


def _absolute(kind: DType, value: ir.Value) -> ir.Value:
    return value if kind.kind == "u" else apply(by_type(kind, "math.absf", "math.absi"), value)


def _invert(kind: DType, value: ir.Value) -> ir.Value:
    return apply("arith.xori", value, constant(-1, kind))


def _erf(values: Array) -> Array:
    return np.fromiter(map(math.erf, values.flat), np.float64, values.size).reshape(values.shape)


def _round_tf32(values: Array) -> Array:
    rounded = (values.view(np.int32) + np.int32(_TF32_HALF_UNIT)) & np.int32(-2 * _TF32_HALF_UNIT)
    return np.where(np.isfinite(values), rounded.view(np.float32), values)


def _round_tf32_body(kind: DType, value: ir.Value) -> ir.Value:
    bits = arith.bitcast(scalars.scalar_type(dtypes.I32), value)
    bits = apply("arith.addi", bits, constant(_TF32_HALF_UNIT, dtypes.I32))
    bits = apply("arith.andi", bits, constant(-2 * _TF32_HALF_UNIT, dtypes.I32))
    is_finite = scalars.compare("lt", apply("math.absf", value), constant(math.inf, kind), kind)
    return scalars.select(is_finite, arith.bitcast(value.type, bits), value)


def _unchanged(dy: Term, *_: Term) -> Term:
    return dy


def _negated(dy: Term, *_: Term) -> Term:
    return -dy


def _flat(*_: Term) -> None:
    return None


def _times_sign(dy: Term, x: Term) -> Term:
    return dy.where(x > 0, (-dy).where(x < 0))


def _finite(power: Term) -> Term:
    """In a sigmoid far from 0, an overflow meets a cotangent of 0, and the product must be 0."""
    return power.where(power.differs(math.inf), dtypes.largest_finite(dtype(power.value)))


def _erf_slope(dy: Term, _: Term, x: Term) -> Term:
    return dy * (2 / math.sqrt(math.pi)) * (-(x * x)).apply("exp")


_arithmetic("round_tf32", _round_tf32, _round_tf32_body, slopes=[_unchanged])
_arithmetic("neg", np.negative, _negate, slopes=[_negated])
_arithmetic("abs", np.abs, _absolute, slopes=[lambda dy, y, x: _times_sign(dy, x)])
_arithmetic("not", np.invert, _invert, operands=1)
_arithmetic("floor", np.floor, "math.floor", slopes=[_flat])
_arithmetic("round", np.rint, "math.roundeven", slopes=[_flat])
_arithmetic("sqrt", np.sqrt, "math.sqrt", slopes=[lambda dy, y, x: dy / (y + y)])
_function("exp", np.exp, "math.exp", slopes=[lambda dy, y, x: dy * _finite(y)])
_function("expm1", np.expm1, "math.expm1", slopes=[lambda dy, y, x: dy * (_finite(y) + 1)])
_function("log", np.log, "math.log", slopes=[lambda dy, y, x: dy / x])
_function("log1p", np.log1p, "math.log1p", slopes=[lambda dy, y, x: dy / (x + 1)])
_function("sin", np.sin, "math.sin", slopes=[lambda dy, y, x: dy * x.apply("cos")])
_function("cos", np.cos, "math.cos", slopes=[lambda dy, y, x: -dy * x.apply("sin")])
_function("tanh", np.tanh, "math.tanh", slopes=[lambda dy, y, x: dy * (1 - y * y)])
_function("erf", _erf, "math.erf", slopes=[_erf_slope])


def _extreme_slopes(beats: Callable[[Term, Term], Term]) -> list[Slope]:
    """A tie is shared, but a constant takes it all, which gives ReLU the slope 0 at 0."""

    def slope(dy: Term, own: Term, other: Term) -> Term:
        source = producer(other.value, "oar.cast")
        if splat_value(source.operands[0] if source else other.value) is not None:
            return dy.where(beats(own, other))
        return dy.where(beats(own, other), (dy * 0.5).where(own.equals(other)))

    return [lambda dy, y, a, b: slope(dy, a, b), lambda dy, y, a, b: slope(dy, b, a)]


_arithmetic(
    "add",
    np.add,
    _typed("arith.addf", "arith.addi"),
    _identity(-0.0),
    slopes=[_unchanged, _unchanged],
)
_arithmetic(
    "sub",
    np.subtract,
    _typed("arith.subf", "arith.subi"),
    _identity(0.0, commutes=False),
    slopes=[_unchanged, _negated],
)
_arithmetic(
    "mul",
    np.multiply,
    _typed("arith.mulf", "arith.muli"),
    _identity(1),
    slopes=[lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a],
)
_function(
    "atan2",
    np.arctan2,
    "math.atan2",
    slopes=[
        lambda dy, y, a, b: dy * b / (a * a + b * b),
        lambda dy, y, a, b: -dy * a / (a * a + b * b),
    ],
)
_arithmetic(
    "copysign",
    np.copysign,
    "math.copysign",
    slopes=[lambda dy, y, a, b: _times_sign(_times_sign(dy, a), y), _flat],
)
_arithmetic(
    "max",
    np.maximum,
    _typed("arith.maximumf", "arith.maxsi", "arith.maxui"),
    slopes=[*_extreme_slopes(Term.__gt__)],
)
_arithmetic(
    "min",
    np.minimum,
    _typed("arith.minimumf", "arith.minsi", "arith.minui"),
    slopes=[*_extreme_slopes(Term.__lt__)],
)
_arithmetic("and", np.bitwise_and, "arith.andi", _identity(-1), operands=2)
_arithmetic("or", np.bitwise_or, "arith.ori", _identity(0), operands=2)
_arithmetic("xor", np.bitwise_xor, "arith.xori", _identity(0), operands=2)


def _divide(left: Array, right: Array) -> Array:
    if dtypes.is_float(left.dtype):
        return np.asarray(left / right)
    return np.asarray((left - np.fmod(left, right)) // right)


def _division(floating: str, signed: str, unsigned: str) -> ScalarBody:
    def body(kind: DType, left: ir.Value, right: ir.Value) -> ir.Value:
        if dtypes.is_signed_integer(kind):
            # The lowest value over -1 traps on x86, so both signs are flipped first.
            flips = scalars.compare("eq", right, constant(-1, kind), kind)
            left = scalars.select(flips, _negate(kind, left), left)
            right = scalars.select(flips, constant(1, kind), right)
        return apply(by_type(kind, floating, signed, unsigned), left, right)

    return body


_arithmetic(
    "div",
    _divide,
    _division("arith.divf", "arith.divsi", "arith.divui"),
    _identity(1, commutes=False),
    divides=True,
    slopes=[lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * y / b],
)
_arithmetic(
    "rem",
    np.fmod,
    _division("arith.remf", "arith.remsi", "arith.remui"),
    divides=True,
    slopes=[_unchanged, lambda dy, y, a, b: dy * ((y - a) / b).apply("round")],
)


def _power(base: Array, exponent: Array) -> Array:
    if not dtypes.is_signed_integer(base.dtype):
        return np.asarray(np.power(base, exponent))
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _power_body(kind: DType, base: ir.Value, exponent: ir.Value) -> ir.Value:
    if kind.kind == "u":
        # math.ipowi reads the exponent as signed; b**e is (b*b)**(e/2) * b**(e%2).
        one = constant(1, kind)
        half = apply(
            "math.ipowi", apply("arith.muli", base, base), apply("arith.shrui", exponent, one)
        )
        odd = scalars.convert(apply("arith.andi", exponent, one), kind, dtypes.BOOL)
        return apply("arith.muli", half, scalars.select(odd, base, one))
    return apply(by_type(kind, "math.powf", "math.ipowi"), base, exponent)


def _simplify_power(op: ir.Operation) -> ir.Value | None:
    """The exponents that PyTorch also computes by multiplication and roots."""
    base, exponent = op.operands[0], splat_value(op.operands[1])
    if exponent in (0, 1):
        return base if exponent else full_like(base, 1)
    if dtypes.is_narrow_float(dtype(base)):
        return None
    if exponent in (2, 3):
        square = elementwise("mul", base, base)
        return square if exponent == 2 else elementwise("mul", square, base)
    if not dtypes.is_float(dtype(base)):
        return None
    if exponent == 0.5:
        return elementwise("sqrt", base)
    if exponent is not None and exponent in (-0.5, -1, -2):
        positive = elementwise("pow", base, full_like(base, -exponent))
        return elementwise("div", full_like(base, 1), positive)
    return None


def _base_slope(dy: Term, _: Term, base: Term, exponent: Term) -> Term:
    return dy * exponent * base.apply("pow", (exponent - 1).where(exponent.differs(0)))


def _exponent_slope(dy: Term, power: Term, base: Term, _: Term) -> Term:
    return dy * power * base.where(base.differs(0), 1).apply("log")


_function("pow", _power, _power_body, _simplify_power, slopes=[_base_slope, _exponent_slope])


def _shift(signed: str, unsigned: str) -> ScalarBody:
    def body(kind: DType, value: ir.Value, count: ir.Value) -> ir.Value:
        # arith leaves a count out of range undefined. The last bit goes in a second step.
        name = by_type(kind, "", signed, unsigned)
        within = apply("arith.minui", count, constant(8 * kind.itemsize - 1, kind))
        beyond = scalars.convert(scalars.compare("ne", within, count, kind), dtypes.BOOL, kind)
        return apply(name, apply(name, value, within), beyond)

    return body


_arithmetic("shl", np.left_shift, _shift("arith.shli", "arith.shli"), operands=2)
_arithmetic("shr", np.right_shift, _shift("arith.shrsi", "arith.shrui"), operands=2)
