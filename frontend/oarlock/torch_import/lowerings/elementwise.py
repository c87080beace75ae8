"""ATen's elementwise ops, casts and activations."""

from __future__ import annotations

import functools
import math

from mlir import ir

from oarlock.importing import import_mode
from oarlock.op_builders import activations, arithmetic, complexes, special, transcendental
from oarlock.op_builders.promotion import Operand, Scalar, convert, float_type, unify
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import DType
from oarlock_dialects.tensors import dtype, shape

_SAME_NAMES = {
    arithmetic: "neg reciprocal square sign signbit floor ceil trunc isnan isinf isfinite "
    "logical_not logical_and logical_or logical_xor maximum minimum",
    transcendental: "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh acosh atanh erf erfc",
    special: "lgamma digamma erfinv",
    activations: "relu leaky_relu prelu elu sigmoid log_sigmoid silu gelu softplus mish hardtanh "
    "hardsigmoid hardswish glu",
}
for module, names in _SAME_NAMES.items():
    for name in names.split():
        lower(name, getattr(module, name))

for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "div", "fmod", "remainder", "copysign"):
    lower(f"{name}.Tensor {name}.Scalar", getattr(arithmetic, name))

for name in ("and", "or", "xor"):
    overloads = f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor"
    lower(
        f"{overloads} __{name}__.Tensor __{name}__.Scalar", getattr(arithmetic, f"bitwise_{name}")
    )

for side in ("left", "right"):
    overloads = " ".join(
        f"bitwise_{side}_shift.{x}" for x in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    )
    dunder = f"__{side[0]}shift__"
    lower(f"{overloads} {dunder}.Tensor {dunder}.Scalar", getattr(arithmetic, f"shift_{side}"))

lower("abs", arithmetic.absolute)
lower("angle", complexes.angle)
lower("sgn", arithmetic.sign)
lower("bitwise_not", arithmetic.invert)
lower("round", arithmetic.round_even)
lower("round.decimals", arithmetic.round_decimals)
lower("max.other", arithmetic.maximum)
lower("min.other", arithmetic.minimum)
lower("remainder.Scalar_Tensor", arithmetic.remainder)
lower("floor_divide floor_divide.Scalar", arithmetic.floor_divide)
lower("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", arithmetic.power)
lower("where.self where.ScalarSelf where.ScalarOther where.Scalar", arithmetic.where)
lower("masked_fill.Scalar masked_fill.Tensor", arithmetic.masked_fill)
lower("clamp clamp.Tensor clip clip.Tensor", arithmetic.clamp)
lower("clamp_min clamp_min.Tensor", lambda value, low: arithmetic.clamp(value, low))
lower("clamp_max clamp_max.Tensor", lambda value, high: arithmetic.clamp(value, None, high))
lower("relu6", lambda value: activations.hardtanh(value, 0, 6))
lower("log_sigmoid_forward", lambda value: (activations.log_sigmoid(value), None))


@lowers("add.Tensor add.Scalar")
def _add(left: Operand, right: Operand, alpha: Scalar) -> ir.Value:
    return arithmetic.add_scaled(left, right, alpha)


@lowers("sub.Tensor sub.Scalar")
def _sub(left: Operand, right: Operand, alpha: Scalar) -> ir.Value:
    if alpha == 1:
        return arithmetic.sub(left, right)
    negated = -alpha if isinstance(alpha, int | float | complex) else arithmetic.sub(0, alpha)
    return arithmetic.add_scaled(left, right, negated)


lower("rsub.Tensor rsub.Scalar", lambda left, right, alpha: _sub(right, left, alpha))


@lowers("div.Tensor_mode div.Scalar_mode")
def _divide(left: Operand, right: Operand, rounding_mode: str | None) -> ir.Value:
    modes = {"trunc": arithmetic.trunc_divide, "floor": arithmetic.floor_divide}
    return (modes[rounding_mode] if rounding_mode else arithmetic.div)(left, right)


def _ignoring_nan(choose: arithmetic.Binary, left: ir.Value, right: ir.Value) -> ir.Value:
    left, right = unify(left, right)
    chosen = arithmetic.where(arithmetic.isnan(right), left, choose(left, right))
    return arithmetic.where(arithmetic.isnan(left), right, chosen)


lower("fmax", functools.partial(_ignoring_nan, arithmetic.maximum))
lower("fmin", functools.partial(_ignoring_nan, arithmetic.minimum))


@lowers("hypot")
def _hypot(left: ir.Value, right: ir.Value) -> ir.Value:
    legs = [arithmetic.absolute(leg) for leg in unify(left, right, kind=dtypes.F64)]
    long, short = arithmetic.maximum(*legs), arithmetic.minimum(*legs)
    ratio = arithmetic.div(short, arithmetic.where(arithmetic.eq(long, 0), 1, long))
    result = arithmetic.mul(long, transcendental.sqrt(arithmetic.add(arithmetic.square(ratio), 1)))
    endless = arithmetic.logical_or(*map(arithmetic.isinf, legs))
    return ops.cast(arithmetic.where(endless, math.inf, result), float_type(left, right))


@lowers("to.dtype to.device to.dtype_layout _to_copy prims::convert_element_type")
def _cast(value: ir.Value, dtype: DType | None) -> ir.Value:
    return value if dtype is None else ops.cast(value, dtype)


lower("to.other type_as", lambda value, other: ops.cast(value, dtype(other)))
lower("copy", lambda target, source: convert(source, dtype(target), shape(target)))
lower(
    "clone contiguous alias alias_copy lift_fresh lift_fresh_copy positive "
    "resolve_conj resolve_neg prims::view_of",
    lambda value: value,
)


@lowers("detach detach_copy")
def detach(value: ir.Value) -> ir.Value:
    is_marked = import_mode.current().trains and dtypes.is_inexact(dtype(value))
    return ops.stop_gradient(value) if is_marked else value
