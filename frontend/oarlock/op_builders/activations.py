"""Activation functions. All keep NaN."""

from __future__ import annotations

import math

from mlir import ir

from oarlock.op_builders import views
from oarlock.op_builders.arithmetic import (
    add,
    clamp,
    div,
    gt,
    maximum,
    mul,
    neg,
    sub,
    where,
)
from oarlock.op_builders.promotion import Scalar, convert, float_function
from oarlock.op_builders.transcendental import erf, exp, expm1, log1p, tanh
from oarlock_dialects.errors import CompileError
from oarlock_dialects.tensors import dtype, rank


def relu(value: ir.Value) -> ir.Value:
    return maximum(value, 0)


def hardtanh(value: ir.Value, low: Scalar = -1, high: Scalar = 1) -> ir.Value:
    """Unlike `clamp`, it keeps the dtype."""
    return clamp(value, convert(low, dtype(value)), convert(high, dtype(value)))


@float_function
def leaky_relu(value: ir.Value, slope: Scalar = 0.01) -> ir.Value:
    return where(gt(value, 0), value, mul(value, slope))


def prelu(value: ir.Value, slopes: ir.Value) -> ir.Value:
    """`slopes` has one element, or one for each position of axis 1."""
    slopes = views.align(slopes, 1, rank(value)) if rank(value) > 1 else views.reshape(slopes, [])
    return where(gt(value, 0), value, mul(value, slopes))


@float_function
def elu(value: ir.Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> ir.Value:
    below = mul(expm1(mul(value, input_scale)), alpha * scale)
    return where(gt(value, 0), mul(value, scale), below)


@float_function
def sigmoid(value: ir.Value) -> ir.Value:
    return div(1, add(exp(neg(value)), 1))


@float_function
def log_sigmoid(value: ir.Value) -> ir.Value:
    # With min and abs, the slope at 0 would be lost.
    is_positive = gt(value, 0)
    below = where(is_positive, neg(value), value)
    return sub(where(is_positive, 0, value), log1p(exp(below)))


@float_function
def silu(value: ir.Value) -> ir.Value:
    return div(value, add(exp(neg(value)), 1))


@float_function
def gelu(value: ir.Value, approximate: str = "none") -> ir.Value:
    if approximate == "none":
        curve = erf(mul(value, math.sqrt(0.5)))
    elif approximate == "tanh":
        cube = mul(mul(value, value), value)
        curve = tanh(mul(add(value, mul(cube, 0.044715)), math.sqrt(2 / math.pi)))
    else:
        raise CompileError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return mul(mul(value, 0.5), add(curve, 1))


@float_function
def softplus(value: ir.Value, beta: float = 1, threshold: float = 20) -> ir.Value:
    scaled = mul(value, beta)
    return where(gt(scaled, threshold), value, div(log1p(exp(scaled)), beta))


@float_function
def mish(value: ir.Value) -> ir.Value:
    return mul(value, tanh(log1p(exp(value))))


@float_function
def hardsigmoid(value: ir.Value) -> ir.Value:
    return div(clamp(add(value, 3), 0, 6), 6)


@float_function
def hardswish(value: ir.Value) -> ir.Value:
    return div(mul(value, clamp(add(value, 3), 0, 6)), 6)


@float_function
def glu(value: ir.Value, axis: int = -1) -> ir.Value:
    half = views.length(value, axis) // 2
    signal, gate = views.split(value, [half, half], axis)
    return mul(signal, sigmoid(gate))
