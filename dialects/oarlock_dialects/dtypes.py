"""Element types. Python code names them by their NumPy dtype."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np
from mlir import ir
from numpy.typing import NDArray

from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError

DType = np.dtype[Any]
Array = NDArray[Any]
Number = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
F8E4M3FN: DType = np.dtype(ml_dtypes.float8_e4m3fn)
F8E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
# Takes a byte in memory, unless it is seen through `oar.unpack`.
F4E2M1FN: DType = np.dtype(ml_dtypes.float4_e2m1fn)
F8E8M0FNU: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
# No op of a finished program has these: see `complexes`.
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)

# The types of codes that have no infinity.
SATURATING = (F8E4M3FN, F4E2M1FN)
_FLOATS = {
    F4E2M1FN: "f4E2M1FN",
    F8E8M0FNU: "f8E8M0FNU",
    F8E4M3FN: "f8E4M3FN",
    F8E5M2: "f8E5M2",
    F16: "f16",
    BF16: "bf16",
    F32: "f32",
    F64: "f64",
}
_SPELLINGS: dict[DType, str] = {
    BOOL: "i1",
    **{np.dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **_FLOATS,
}
ALL = tuple(_SPELLINGS)
_PARTS = {C64: F32, C128: F64}
COMPLEX = tuple(_PARTS)


@functools.cache
def to_mlir(dtype: DType) -> ir.Type:
    if dtype in _PARTS:
        return ir.ComplexType.get(to_mlir(_PARTS[dtype]))
    if dtype not in _SPELLINGS:
        raise CompileError(f"the dtype {dtype} is not supported")
    return ir.Type.parse(_SPELLINGS[dtype], CONTEXT)


@functools.cache
def from_mlir(element: ir.Type) -> DType:
    for dtype in (*ALL, *COMPLEX):
        if to_mlir(dtype) == element:
            return dtype
    raise CompileError(f"the element type {element} is not supported")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or is_complex(dtype)


def part_type(dtype: DType) -> DType:
    """That of a number's real part."""
    return _PARTS.get(dtype, dtype)


def complex_type(dtype: DType) -> DType:
    """The complex type that has this one's precision, or else single precision."""
    return C128 if part_type(dtype) == F64 else C64


def is_signed_integer(dtype: DType) -> bool:
    return dtype.kind == "i"


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on this one is done."""
    return F32 if is_narrow_float(dtype) else dtype


def signless(dtype: DType) -> DType:
    """The type that holds these values inside a kernel."""
    return np.dtype(f"int{8 * dtype.itemsize}") if dtype.kind == "u" else dtype


def value_range(dtype: DType) -> tuple[Number, Number]:
    """The lowest and the highest value, which for floats are the infinities."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def largest_finite(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def convert(values: Array, dtype: DType) -> Array:
    """What `oar.cast` does."""
    values = values.astype(widened(values.dtype), copy=False)
    with np.errstate(all="ignore"):
        if is_narrow_float(dtype):
            values = values.astype(F32, copy=False)
            if dtype == F8E8M0FNU:
                return _exponents_above(values)
            if dtype == F4E2M1FN:
                values = np.fmin(values, largest_finite(dtype))
            if dtype in SATURATING:
                values = np.clip(values, -largest_finite(dtype), largest_finite(dtype))
        elif is_float(values.dtype) and dtype.kind in "iu":
            via = float_to_integer_step(dtype)
            lowest = value_range(via)[0]
            fits = np.abs(values) < -float(lowest)
            wrapped = np.where(fits, values, 0).astype(via)
            if dtype == np.uint64:
                upper = (values >= 2.0**63) & (values < 2.0**64)
                lowered = np.where(upper, values - 2.0**64, 0).astype(via)
                wrapped, fits = wrapped + lowered, fits | upper
            values = np.where(fits, wrapped, via.type(lowest))
        return np.asarray(values.astype(dtype, copy=False))


def _exponents_above(values: Array) -> Array:
    fraction, exponent = np.frexp(np.clip(np.abs(values), 2.0**-127, 2.0**127))
    biased = np.where(np.isnan(values), 255, exponent + 127 - (fraction == 0.5))
    return biased.astype(U8).view(F8E8M0FNU)


def float_to_integer_step(dtype: DType) -> DType:
    """A float becomes this integer first, or its lowest value if it does not fit, as on x86."""
    return I32 if is_signed_integer(dtype) and dtype.itemsize <= 4 else I64


def convert_number(value: Number, dtype: DType) -> Number:
    """A Python number rounded or wrapped to a type."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        value = float(value)
    converted = convert(np.asarray(value), dtype)
    number: Number = converted.astype(widened(dtype)).item()
    return number
