"""Complex numbers from their parts, and the reverse. A real tensor counts as one too."""

from __future__ import annotations

import math

from mlir import ir

from oarlock.op_builders.arithmetic import isnan, lt, masked_fill, mul, neg, where
from oarlock.op_builders.promotion import Operand, float_type, unify
from oarlock.op_builders.transcendental import cos, sin
from oarlock_dialects import ops
from oarlock_dialects.complexes import is_complex, join, parts
from oarlock_dialects.ops import complex_forms


def from_parts(real_part: Operand, imaginary_part: Operand) -> ir.Value:
    return join(*unify(real_part, imaginary_part, kind=float_type(real_part, imaginary_part)))


def polar(magnitude: ir.Value, phase: ir.Value) -> ir.Value:
    return from_parts(mul(magnitude, cos(phase)), mul(magnitude, sin(phase)))


def real(value: ir.Value) -> ir.Value:
    return parts(value)[0] if is_complex(value) else value


def imag(value: ir.Value) -> ir.Value:
    return parts(value)[1] if is_complex(value) else ops.full_like(value, 0)


def conj(value: ir.Value) -> ir.Value:
    return join(real(value), neg(imag(value))) if is_complex(value) else value


def angle(value: ir.Value) -> ir.Value:
    if is_complex(value):
        return complex_forms.angle(value)
    value = ops.cast(value, float_type(value))
    return where(isnan(value), value, masked_fill(ops.full_like(value, 0), lt(value, 0), math.pi))


def squared_magnitude(value: ir.Value) -> ir.Value:
    """Unlike the square of `absolute`, it is smooth at 0."""
    first, *others = (mul(x, x) for x in (parts(value) if is_complex(value) else [value]))
    return ops.elementwise("add", first, *others) if others else first
