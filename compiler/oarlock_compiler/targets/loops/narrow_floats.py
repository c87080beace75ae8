"""Conversions between f32 and the narrow floats, which registers hold as integers."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum, select
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import BF16, F8E4M3FN, F8E5M2, F8E8M0FNU, F16, F32, I32, DType

_F32_MANTISSA = 23
_F32_BIAS = 127
_F16_MANTISSA = 10
_F16_BIAS = 15


def widen(bits: Lanes, dtype: DType) -> Lanes:
    """Values of any other type pass through."""
    if not dtypes.is_narrow_float(dtype):
        return bits
    if dtype == BF16:
        return (bits.cast("arith.extui", I32) << 16).reinterpret(F32)
    if dtype == F16:
        return bits.reinterpret(F16).cast("arith.extf", F32)
    if dtype == F8E8M0FNU:
        biased = bits.cast("arith.extui", I32)
        # The least is a subnormal f32, and the greatest is NaN: both have this bit.
        is_extreme = biased.equals(0) | biased.equals(255)
        return select(is_extreme, (biased << 23) | (1 << 22), biased << 23).reinterpret(F32)
    value = widen_shrunk(bits, dtype) * shrinkage(dtype)
    return select((bits & 0x7F).equals(0x7F), float("nan"), value) if dtype == F8E4M3FN else value


def shrinkage(dtype: DType) -> float:
    """What the results of `widen_shrunk` must be multiplied by."""
    return float(2 ** (_F16_BIAS - 1 + _info(dtype).minexp)) if dtypes.is_float(dtype) else 1.0


def widen_shrunk(bits: Lanes, dtype: DType, lowest_bit: int = 0) -> Lanes:
    """Finite codes as f32, in the fewest instructions: their fields are taken as an f16's."""
    if not dtypes.is_float(dtype):
        return bits.cast("arith.extsi", I32).cast("arith.sitofp", F32)
    info = _info(dtype)
    shift, magnitude = _F16_MANTISSA - info.nmant, (1 << (info.bits - 1)) - 1
    half = bits.cast("arith.extsi", held_as(F16))
    if lowest_bit + info.bits < 8:
        half = (half << (16 - info.bits)) >> (16 - info.bits - shift)
    else:
        half = half << (shift - lowest_bit)
    return widen(half & (magnitude << shift | -0x8000), F16)


def _info(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def narrow(value: Lanes, dtype: DType) -> Lanes:
    """Rounds to nearest even what fits, or has an infinity to overflow to. Other types pass."""
    if not dtypes.is_narrow_float(dtype):
        return value
    if dtype == F16:
        return value.cast("arith.truncf", F16).reinterpret(held_as(F16))
    info = _info(dtype)
    dropped, width = _F32_MANTISSA - info.nmant, int(info.bits)
    magnitude = abs(value).reinterpret(I32)
    to_even = ((magnitude >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    code = ((magnitude + to_even) >> dropped) - ((_F32_BIAS - 1 + info.minexp) << info.nmant)
    if dtype != BF16:
        # Adding this leaves a subnormal's code in the low bits, rounded by the hardware.
        shifter = constant(2.0 ** (info.minexp + dropped), F32)
        subnormal = (abs(value) + shifter).reinterpret(I32) - shifter.reinterpret(I32)
        code = select(abs(value) < float(info.smallest_normal), subnormal, code)
    if dtype == F8E5M2:
        code = minimum(code, 0x7C)
    code = select(value.is_nan(), (1 << (width - 1)) - 1, code)
    sign = (value.reinterpret(I32) >> (32 - width)) & (1 << (width - 1))
    return (code | sign).cast("arith.trunci", held_as(dtype))
