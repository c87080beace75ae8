"""Functions of each element alone."""

from __future__ import annotations

from collections.abc import Callable

from oarlock.functions.creation import as_data
from oarlock.op_builders import activations, arithmetic, complexes, transcendental
from oarlock.tensors.routines import Builder
from oarlock.tensors.tensor import Data, Tensor, TensorLike, apply


def _unary(name: str, build: Builder) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike, /) -> Tensor:
        return apply(name, build, as_data(x))

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, build: Builder) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(x: TensorLike, y: TensorLike, /) -> Tensor:
        return apply(name, build, x, y, tensor_count=0)

    function.__name__ = function.__qualname__ = name
    return function


abs = _unary("abs", arithmetic.absolute)
sign = _unary("sign", arithmetic.sign)
floor = _unary("floor", arithmetic.floor)
ceil = _unary("ceil", arithmetic.ceil)
round = _unary("round", arithmetic.round_even)
square = _unary("square", arithmetic.square)
isnan = _unary("isnan", arithmetic.isnan)
isinf = _unary("isinf", arithmetic.isinf)
isfinite = _unary("isfinite", arithmetic.isfinite)
logical_not = _unary("logical_not", arithmetic.logical_not)
sqrt = _unary("sqrt", transcendental.sqrt)
rsqrt = _unary("rsqrt", transcendental.rsqrt)
exp = _unary("exp", transcendental.exp)
expm1 = _unary("expm1", transcendental.expm1)
log = _unary("log", transcendental.log)
log1p = _unary("log1p", transcendental.log1p)
log2 = _unary("log2", transcendental.log2)
log10 = _unary("log10", transcendental.log10)
sin = _unary("sin", transcendental.sin)
cos = _unary("cos", transcendental.cos)
tan = _unary("tan", transcendental.tan)
arcsin = _unary("arcsin", transcendental.asin)
arccos = _unary("arccos", transcendental.acos)
arctan = _unary("arctan", transcendental.atan)
sinh = _unary("sinh", transcendental.sinh)
cosh = _unary("cosh", transcendental.cosh)
tanh = _unary("tanh", transcendental.tanh)
erf = _unary("erf", transcendental.erf)
real = _unary("real", complexes.real)
imag = _unary("imag", complexes.imag)
conj = _unary("conj", complexes.conj)
angle = _unary("angle", complexes.angle)
relu = _unary("relu", activations.relu)
sigmoid = _unary("sigmoid", activations.sigmoid)
silu = _unary("silu", activations.silu)
softplus = _unary("softplus", activations.softplus)

power = _binary("power", arithmetic.power)
arctan2 = _binary("arctan2", transcendental.atan2)
maximum = _binary("maximum", arithmetic.maximum)
minimum = _binary("minimum", arithmetic.minimum)
logical_and = _binary("logical_and", arithmetic.logical_and)
logical_or = _binary("logical_or", arithmetic.logical_or)


def gelu(x: Data, /, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    return apply("gelu", activations.gelu, x, approximate)


def leaky_relu(x: Data, /, negative_slope: float = 0.01) -> Tensor:
    return apply("leaky_relu", activations.leaky_relu, x, negative_slope)


def elu(x: Data, /, alpha: float = 1.0) -> Tensor:
    return apply("elu", activations.elu, x, alpha)


def clip(x: Data, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    return apply("clip", arithmetic.clamp, x, min, max)


def where(condition: Data, x: TensorLike, y: TensorLike, /) -> Tensor:
    return apply("where", arithmetic.where, condition, x, y, numbers_as_data=True)
