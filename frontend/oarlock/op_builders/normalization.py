"""Softmax and the norms."""

from __future__ import annotations

from mlir import ir

from oarlock.op_builders import reductions, views
from oarlock.op_builders.arithmetic import add, mul, sub
from oarlock.op_builders.promotion import float_function
from oarlock.op_builders.transcendental import exp, log, rsqrt
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F64
from oarlock_dialects.tensors import dtype, rank, shape


def softmax(value: ir.Value, axis: int) -> ir.Value:
    axis = views.resolve_axis(axis, rank(value))
    return ops.reshape(ops.softmax(views.at_least_1d(value), axis), shape(value))


@float_function
def log_softmax(value: ir.Value, axis: int) -> ir.Value:
    if views.length(value, axis) == 0:
        return value
    # The result does not depend on the shift.
    shifted = sub(value, ops.stop_gradient(reductions.extreme("max", value, axis, keepdims=True)))
    return sub(shifted, log(reductions.total(exp(shifted), axis, keepdims=True)))


def _affine(value: ir.Value, weight: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    value = value if weight is None else mul(value, ops.cast(weight, dtype(value)))
    return value if bias is None else add(value, ops.cast(bias, dtype(value)))


def _per_channel(value: ir.Value, weight: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    vectors = [None if v is None else views.align(v, 1, rank(value)) for v in (weight, bias)]
    return _affine(value, *vectors)


@float_function
def layer_norm(
    value: ir.Value,
    axes: views.Axes,
    weight: ir.Value | None = None,
    bias: ir.Value | None = None,
    epsilon: float = 1e-5,
) -> ir.Value:
    normal = ops.layer_norm(value, views.resolve_axes(axes, rank(value)), epsilon)
    return _affine(normal, weight, bias)


@float_function
def rms_norm(
    value: ir.Value, axes: views.Axes, weight: ir.Value | None = None, epsilon: float | None = None
) -> ir.Value:
    """Without an epsilon, it is the machine epsilon of the type that is computed in."""
    if epsilon is None:
        epsilon = 2.0**-52 if dtype(value) == F64 else 2.0**-23
    return _affine(
        ops.rms_norm(value, views.resolve_axes(axes, rank(value)), epsilon), weight, None
    )


@float_function
def group_norm(
    value: ir.Value,
    groups: int,
    weight: ir.Value | None = None,
    bias: ir.Value | None = None,
    epsilon: float = 1e-5,
) -> ir.Value:
    grouped = views.unflatten(value, 1, [groups, -1])
    normal = ops.layer_norm(grouped, range(2, rank(grouped)), epsilon)
    return _per_channel(views.reshape(normal, shape(value)), weight, bias)


@float_function
def batch_norm(
    value: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    weight: ir.Value | None = None,
    bias: ir.Value | None = None,
    epsilon: float = 1e-5,
) -> ir.Value:
    """Normalizes axis 1 by given statistics, as `x*scale + shift`."""
    mean, variance = (ops.cast(statistic, dtype(value)) for statistic in (mean, variance))
    scale = _affine(rsqrt(add(variance, epsilon)), weight, None)
    shift = sub(0 if bias is None else ops.cast(bias, dtype(value)), mul(mean, scale))
    return _per_channel(value, scale, shift)
