"""Conversions between f32 and the narrow floats, which registers hold as integers."""

from __future__ import annotations

import ml_dtypes

from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum, select
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, I32, DType

_F32_MANTISSA = 23
_F32_BIAS = 127


def widen(bits: Lanes, dtype: DType) -> Lanes:
    """Values of any other type pass through."""
    if not dtypes.is_narrow_float(dtype):
        return bits
    if dtype == BF16:
        return (bits.cast("arith.extui", I32) << 16).reinterpret(F32)
    if dtype == F16:
        return bits.reinterpret(F16).cast("arith.extf", F32)
    half = bits.cast("arith.extui", held_as(F16))
    if dtype == F8E5M2:
        return widen(half << 8, F16)
    # With one more exponent bit, an E4M3 is an f16 that is 2**8 too small.
    value = widen(((half & 0x80) << 8) | ((half & 0x7F) << 7), F16) * 256.0
    return select((half & 0x7F).equals(0x7F), float("nan"), value)


def narrow(value: Lanes, dtype: DType) -> Lanes:
    """Rounds to nearest, ties to even. Values of any other type pass through."""
    if not dtypes.is_narrow_float(dtype):
        return value
    if dtype == F16:
        return value.cast("arith.truncf", F16).reinterpret(held_as(F16))
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    dropped, width = _F32_MANTISSA - info.nmant, 8 * dtype.itemsize
    magnitude = abs(value).reinterpret(I32)
    to_even = ((magnitude >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    code = ((magnitude + to_even) >> dropped) - ((_F32_BIAS - 1 + info.minexp) << info.nmant)
    if dtype != BF16:
        # Adding this leaves a subnormal's code in the low bits, rounded by the hardware.
        shifter = constant(2.0 ** (info.minexp + dropped), F32)
        subnormal = (abs(value) + shifter).reinterpret(I32) - shifter.reinterpret(I32)
        code = select(abs(value) < float(info.smallest_normal), subnormal, code)
        code = minimum(code, 0x7F if dtype == F8E4M3FN else 0x7C)
    code = select(value.is_nan(), (1 << (width - 1)) - 1, code)
    sign = (value.reinterpret(I32) >> (32 - width)) & (1 << (width - 1))
    return (code | sign).cast("arith.trunci", held_as(dtype))
