"""Random tensors, and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from oarlock.op_builders import views
from oarlock_dialects import dtypes, ops, tensors
from oarlock_dialects.dtypes import F32, I64, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops.randomness import random_bits, uniform
from oarlock_dialects.sizes import Size

# What makes SELU's outputs have a mean of 0 and a variance of 1 is also its limit far below 0.
_SELU_FLOOR = -1.7580993408473766


def _floats(kind: DType) -> DType:
    if not dtypes.is_float(kind) or kind.itemsize == 1:
        raise CompileError(f"random numbers are floats of 16 bits or more, not {kind}")
    return kind


def rand(shape: Sequence[Size], kind: DType = F32) -> ir.Value:
    """Uniform in [0, 1)."""
    return uniform(shape, _floats(kind))


def randn(shape: Sequence[Size], kind: DType = F32) -> ir.Value:
    """Standard normal, by the transform of Box and Muller."""
    wide = dtypes.widened(_floats(kind))
    radius = ((1 - Term(uniform(shape, wide))).apply("log") * -2).apply("sqrt")
    return (radius * (Term(uniform(shape, wide)) * (2 * math.pi)).apply("cos")).cast(kind).value


def randint(low: int, high: int, shape: Sequence[Size], kind: DType = I64) -> ir.Value:
    """Uniform in [low, high)."""
    if low >= high:
        raise CompileError(f"the range from {low} to {high} holds no integer")
    bits = Term(random_bits(shape, np.dtype(np.uint64)))
    return (bits.apply("rem", high - low).cast(I64) + low).cast(kind).value


def keep_mask(shape: Sequence[Size], probability: float) -> ir.Value:
    """False with this probability."""
    if not 0 <= probability <= 1:
        raise CompileError(f"a probability must be from 0 to 1, not {probability}")
    if probability in (0, 1):
        return ops.full(shape, not probability, dtypes.BOOL)
    bits = random_bits(shape)
    return ops.compare("ge", bits, ops.full_like(bits, int(probability * 2**32)))


def _kept(value: ir.Value, probability: float, by_channel: bool) -> Term:
    _floats(tensors.dtype(value))
    shape = tensors.shape(value)
    drawn = [*shape[:2], *[1] * len(shape[2:])] if by_channel else shape
    return Term(views.broadcast_to(keep_mask(drawn, probability), shape))


def dropout(value: ir.Value, probability: float, by_channel: bool = False) -> ir.Value:
    """Zeroes some elements, or whole channels of each sample, and scales the rest up."""
    if probability == 0:
        return value
    return rescale_kept(value, _kept(value, probability, by_channel).value, probability)


def rescale_kept(value: ir.Value, kept: ir.Value, probability: float) -> ir.Value:
    gain = 1 / (1 - probability) if probability < 1 else 0
    return (Term(value).wide() * gain).where(Term(kept)).cast(tensors.dtype(value)).value


def alpha_dropout(value: ir.Value, probability: float, by_channel: bool = False) -> ir.Value:
    """The dropout that keeps the mean and the variance of SELU's outputs."""
    if probability in (0, 1):
        return dropout(value, probability)
    gain = ((1 - probability) * (1 + probability * _SELU_FLOOR**2)) ** -0.5
    dropped = Term(value).wide().where(_kept(value, probability, by_channel), _SELU_FLOOR)
    return ((dropped - probability * _SELU_FLOOR) * gain).cast(tensors.dtype(value)).value
