"""What the user is told of codes that a GPU does not multiply as they are."""

from __future__ import annotations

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

_NAMES = {
    F8E4M3FN: "E4M3", F8E5M2: "E5M2", F4E2M1FN: "E2M1", F8E8M0FNU: "E8M0", I8: "INT8",
    BF16: "bf16", F16: "f16", F32: "f32", I32: "i32",
}  # fmt: skip


def describe_widening(contraction: Contraction, dtype: DType, reason: str) -> str | None:
    """None if the factors are multiplied as they are stored."""
    factors = (contraction.left, contraction.right)
    # An instruction for FP8 takes either type.
    kept = (F8E4M3FN, F8E5M2) if dtype == F8E4M3FN else (dtype,)
    widened = dict.fromkeys(_format(x) for x in factors if x.access.dtype not in kept)
    if not contraction.product.is_scaled or not widened:
        return None
    target = "TF32" if contraction.product.is_tf32 else _name(dtype)
    return f"widens {' and '.join(widened)} to {target} in registers: {reason}"


def _name(dtype: DType) -> str:
    return _NAMES.get(dtype, str(dtype))


def _format(factor: Factor) -> str:
    codes = _name(factor.access.dtype)
    scale = factor.scales.access.dtype if factor.scales else F32
    return codes if scale == F32 else f"{codes} with {_name(scale)} scales"
