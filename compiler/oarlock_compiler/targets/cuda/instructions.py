"""Chooses the type in which tensor cores multiply a contraction's factors."""

from __future__ import annotations

from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.gpu.contraction import Contraction
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_dialects.dtypes import (
    BF16,
    F4E2M1FN,
    F8E4M3FN,
    F8E5M2,
    F8E8M0FNU,
    F16,
    F32,
    I8,
    I32,
    DType,
)

# MXFP8 and NVFP4: their codes, their scales, and the terms that share one. A 16-bit float holds
# each product of a code and a scale.
_BLOCK_FORMATS = {(F8E4M3FN, F8E8M0FNU, 32), (F4E2M1FN, F8E4M3FN, 16)}
FP8 = (F8E4M3FN, F8E5M2)
_CODES = (*FP8, F4E2M1FN, I8)
# A scale in f32 multiplies the sums of a step, so it must cover so many terms.
_PROMOTED_BLOCK = 128


def multiplied_as(contraction: Contraction, architecture: Architecture) -> DType | None:
    """F32 stands for TF32, and E4M3 for any mix of FP8. None if tensor cores cannot serve."""
    left, right, product = contraction.left, contraction.right, contraction.product
    dtype = left.access.dtype
    is_wide = dtype in (BF16, F16) or product.is_tf32
    if not product.is_scaled:
        return dtype if is_wide else None
    if product.dtype == I32:
        return I8 if dtype == right.access.dtype == I8 else None
    if not (is_wide or dtype in _CODES) or not _can_be_read(contraction):
        return None
    if is_wide:
        lacks_range = dtype != BF16 and _scale_type(right) == F8E8M0FNU
        return None if lacks_range else dtype
    if _format(left) == _format(right) in _BLOCK_FORMATS and architecture.has_narrow_mma:
        return dtype
    is_fp8 = all(x.access.dtype in FP8 and _scale_type(x) == F32 for x in (left, right))
    return F8E4M3FN if is_fp8 and (architecture.has_wgmma or architecture.has_narrow_mma) else BF16


def is_native(factor: Factor, dtype: DType) -> bool:
    """Whether an instruction for that result of `multiplied_as` takes it as it is stored."""
    return factor.access.dtype in (FP8 if dtype == F8E4M3FN else (dtype,))


def has_column_scales(contraction: Contraction) -> bool:
    """Whether a step's sums need an f32 scale for each column, as in a weight's gradient."""
    scales = contraction.right.scales
    return bool(scales and scales.access.dtype == F32 and scales.lines % _PROMOTED_BLOCK)


def _scale_type(factor: Factor) -> DType:
    return factor.scales.access.dtype if factor.scales else F32


def _format(factor: Factor) -> tuple[DType, DType, int]:
    return factor.access.dtype, _scale_type(factor), factor.scales.terms if factor.scales else 0


def _can_be_read(contraction: Contraction) -> bool:
    left, right = contraction.left, contraction.right
    if right.access.dtype not in _CODES:
        return False
    # Half of a last byte may hold any code, which only the other factor's zeros can cancel.
    if left.access.is_packed and right.access.is_packed and contraction.shape.depth % 2 != 0:
        return False
    for factor in (left, right):
        codes, scale, terms = _format(factor)
        if (terms % _PROMOTED_BLOCK if scale == F32 else _format(factor) not in _BLOCK_FORMATS) or (
            codes == F4E2M1FN and not factor.has_whole_bytes
        ):
            return False
    return True
