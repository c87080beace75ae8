"""ATen's dropouts and random tensors, which only a model that is being trained may use."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock.importing import import_mode
from oarlock.op_builders import randomness
from oarlock.op_builders.arithmetic import add, lt, mul
from oarlock.op_builders.promotion import Operand, float_type, shape_of
from oarlock.op_builders.views import broadcast_shapes
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import F32, I64, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import shape


def dropped_share(probability: float, training: bool | None = True) -> float:
    """The probability that a dropout is imported with."""
    mode = import_mode.current()
    if not probability or training is False or not mode.keeps_dropout:
        return 0
    if not mode.trains:
        raise CompileError("draws random numbers in training mode; call model.eval() first")
    return probability


def _dropout(name: str, drop: Callable[..., ir.Value], by_channel: bool) -> None:
    lower(name, lambda value, share, on: drop(value, dropped_share(share, on), by_channel))


_dropout("dropout", randomness.dropout, by_channel=False)
_dropout("feature_dropout", randomness.dropout, by_channel=True)
_dropout("alpha_dropout", randomness.alpha_dropout, by_channel=False)
_dropout("feature_alpha_dropout", randomness.alpha_dropout, by_channel=True)


@lowers("native_dropout")
def _native_dropout(value: ir.Value, probability: float, training: bool | None) -> list[ir.Value]:
    share = dropped_share(probability, training)
    kept = randomness.keep_mask(shape(value), share)
    return [randomness.rescale_kept(value, kept, share) if share else value, kept]


def _draws(overloads: str, draw: Callable[..., ir.Value]) -> None:
    @lowers(overloads)
    def checked(*args: object, generator: object = None, **kwargs: object) -> ir.Value:
        if not import_mode.current().trains:
            raise CompileError("draws random numbers; pass them to the model as an input")
        if generator is not None:
            raise CompileError("cannot use a generator of its own; leave it out")
        return draw(*args, **kwargs)


def _floats(name: str, draw: Callable[[Sequence[Size], DType], ir.Value]) -> None:
    def like(other: ir.Value, dtype: DType | None) -> ir.Value:
        return draw(shape(other), tensors.dtype(other) if dtype is None else dtype)

    _draws(name, lambda size, dtype: draw(size, F32 if dtype is None else dtype))
    _draws(f"{name}_like", like)


def _integers(low: int, high: int, size: Sequence[Size], dtype: DType | int | None) -> ir.Value:
    # The schema gives its default, int64, as a number.
    return randomness.randint(low, high, size, I64 if isinstance(dtype, int | None) else dtype)


def _uniform(like: ir.Value, low: float, high: float) -> ir.Value:
    return add(mul(randomness.rand(shape(like), tensors.dtype(like)), high - low), low)


def _normal(mean: Operand, deviation: Operand, like: ir.Value | None = None) -> ir.Value:
    operands = (mean, deviation) if like is None else (like,)
    noise = randomness.randn(broadcast_shapes(*map(shape_of, operands)), float_type(*operands))
    return add(mul(noise, deviation), mean)


def _bernoulli(like: ir.Value, probability: Operand) -> ir.Value:
    return ops.cast(lt(randomness.rand(shape(like)), probability), tensors.dtype(like))


_floats("rand", randomness.rand)
_floats("randn", randomness.randn)
_draws("randint", lambda high, size, dtype: _integers(0, high, size, dtype))
_draws("randint.low", _integers)
_draws("uniform", _uniform)
_draws("normal_functional", lambda like, mean, deviation: _normal(mean, deviation, like))
_draws("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", _normal)
_draws("bernoulli", lambda probability: _bernoulli(probability, probability))
_draws("bernoulli.p bernoulli.Tensor", _bernoulli)
