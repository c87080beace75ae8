"""Random tensors, dropout, and the first values of weights, by PyTorch's formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from oarlock.functions.creation import Shape, as_data, as_shape
from oarlock.op_builders import arithmetic, randomness, special
from oarlock.op_builders.promotion import Computed
from oarlock.tensors import random_keys, recording
from oarlock.tensors.routines import Builder
from oarlock.tensors.tensor import Data, Tensor, apply, listed
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import F32, F64, I64, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.randomness import keyed
from oarlock_dialects.sizes import Size

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def _drawn(build: Builder, arguments: Sequence[Any], key: Computed | None) -> ir.Value:
    trace = recording.active()
    # A derivative's sweep draws again under the key that it kept, even in a trace.
    value = key.value if key else trace and trace.random_key()
    if not value:
        return build(*arguments)
    with keyed(value):
        return build(*arguments)


def _draw(name: str, build: Builder, *arguments: Any) -> Tensor:
    key = None if recording.is_active() else random_keys.next_key()
    return apply(name, _drawn, build, arguments, key, tensor_count=0, numbers_as_data=True)


def _float_type(dtype: DTypeLike | None) -> DType:
    return F32 if dtype is None else np.dtype(dtype)


def rand(*shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """Uniform in [0, 1). It takes the sizes one by one, or as a sequence."""
    return _draw("rand", randomness.rand, listed(shape), _float_type(dtype))


def randn(*shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """Standard normal. It takes the sizes one by one, or as a sequence."""
    return _draw("randn", randomness.randn, listed(shape), _float_type(dtype))


def rand_like(x: Data, /, dtype: DTypeLike | None = None) -> Tensor:
    x = as_data(x)
    return rand(x.shape, dtype=x.dtype if dtype is None else dtype)


def randn_like(x: Data, /, dtype: DTypeLike | None = None) -> Tensor:
    x = as_data(x)
    return randn(x.shape, dtype=x.dtype if dtype is None else dtype)


def randint(low: int, high: int, size: Shape = (), dtype: DTypeLike | None = None) -> Tensor:
    """Uniform in [low, high), by default as int64."""
    kind = I64 if dtype is None else np.dtype(dtype)
    least, most = dtypes.value_range(kind) if kind.kind in "iub" else dtypes.value_range(I64)
    if not (
        all(isinstance(x, int | np.integer) for x in (low, high))
        and least <= low
        and high - 1 <= most
    ):
        recording.refuse("randint", f"expected integers that suit {kind}, but got {low} and {high}")
    return _draw("randint", randomness.randint, low, high, as_shape(size), kind)


def dropout(x: Data, /, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with the probability `p`, and divides the others by `1 - p`."""
    if not 0 <= p <= 1:
        recording.refuse("dropout", f"a probability must be from 0 to 1, not {p}")
    if not training:
        return apply("dropout", randomness.dropout, as_data(x), 0)
    return _draw("dropout", randomness.dropout, as_data(x), p)


def _wide(kind: DType) -> DType:
    if not dtypes.is_float(kind):
        raise CompileError(f"weights are floats, not {kind}")
    return dtypes.widened(kind)


def _uniform(shape: Sequence[Size], deviation: float, kind: DType) -> ir.Value:
    centred = arithmetic.sub(randomness.rand(shape, _wide(kind)), 0.5)
    return ops.cast(arithmetic.mul(centred, 2 * math.sqrt(3) * deviation), kind)


def _normal(shape: Sequence[Size], deviation: float, kind: DType) -> ir.Value:
    return ops.cast(arithmetic.mul(randomness.randn(shape, _wide(kind)), deviation), kind)


def _fans(name: str, shape: Shape) -> dict[str, int]:
    sizes = [int(size) for size in as_shape(shape)]
    if len(sizes) < 2:
        recording.refuse(name, f"expected the shape [outputs, inputs, window...], but got {sizes}")
    window = math.prod(sizes[2:])
    return {"fan_in": sizes[1] * window, "fan_out": sizes[0] * window}


def _xavier(name: str, build: Builder, shape: Shape, gain: float, dtype: Any) -> Tensor:
    deviation = gain * math.sqrt(2 / max(sum(_fans(name, shape).values()), 1))
    return _draw(name, build, shape, deviation, _float_type(dtype))


def xavier_uniform(shape: Shape, gain: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Its deviation is `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _xavier("xavier_uniform", _uniform, shape, gain, dtype)


def xavier_normal(shape: Shape, gain: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Its deviation is `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _xavier("xavier_normal", _normal, shape, gain, dtype)


def _kaiming(
    name: str, build: Builder, shape: Shape, slope: float, mode: str, nonlinearity: str, dtype: Any
) -> Tensor:
    fans, gains = _fans(name, shape), {**_GAINS, "leaky_relu": math.sqrt(2 / (1 + slope**2))}
    for what, choice, known in (("mode", mode, fans), ("nonlinearity", nonlinearity, gains)):
        if choice not in known:
            recording.refuse(name, f"{what} must be one of {', '.join(known)}, not {choice!r:.80}")
    deviation = gains[nonlinearity] / math.sqrt(max(fans[mode], 1))
    return _draw(name, build, shape, deviation, _float_type(dtype))


def kaiming_uniform(
    shape: Shape,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """For a weight of `[outputs, inputs, window...]`. `a` is the leaky ReLU's slope."""
    return _kaiming("kaiming_uniform", _uniform, shape, a, mode, nonlinearity, dtype)


def kaiming_normal(
    shape: Shape,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """For a weight of `[outputs, inputs, window...]`. `a` is the leaky ReLU's slope."""
    return _kaiming("kaiming_normal", _normal, shape, a, mode, nonlinearity, dtype)


def _truncated_normal(
    shape: Sequence[Size], mean: float, deviation: float, low: float, high: float, kind: DType
) -> ir.Value:
    if not (deviation > 0 and low < high):
        raise CompileError(f"expected std > 0 and a < b, but got {deviation}, {low} and {high}")
    scale = deviation * math.sqrt(2)
    first, last = (math.erf((bound - mean) / scale) for bound in (low, high))
    if last - first < 2**-40:
        raise CompileError(f"the distribution has almost no mass from {low} to {high}")
    share = arithmetic.add(arithmetic.mul(randomness.rand(shape, F64), last - first), first)
    drawn = arithmetic.add(arithmetic.mul(special.erfinv(share), scale), mean)
    return ops.cast(ops.cast(arithmetic.clamp(drawn, low, high), _wide(kind)), kind)


def trunc_normal(
    shape: Shape,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Normal, but only from `a` to `b`. As in PyTorch, those are values and not deviations."""
    settings = (as_shape(shape), mean, std, a, b, _float_type(dtype))
    return _draw("trunc_normal", _truncated_normal, *settings)
