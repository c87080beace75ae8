"""The matrix instructions, which are all that this backend adds to the lowering."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_compiler.targets.gpu.matrix_instruction import MatrixInstruction
from oarlock_dialects.dtypes import BF16, F16, F32, DType


def _mfma(function: str, dtype: DType, terms: int) -> MatrixInstruction:
    """Lanes stand in four groups of 16. Each group has `terms` of the sum, and 4 rows of sums."""
    return MatrixInstruction(
        function,
        dtype,
        rows=16,
        columns=16,
        depth=4 * terms,
        left=lambda lane, element: (lane % 16, lane // 16 * terms + element),
        right=lambda lane, element: (lane // 16 * terms + element, lane % 16),
        sums=lambda lane, element: (lane // 16 * 4 + element, lane % 16),
    )


@dataclass(frozen=True)
class LowerToHip(LowerToGpu):
    """As `lower-to-gpu`, but with MFMA for factors in bf16, f16 and f32."""

    name = "lower-to-hip"
    matrix_instructions = (
        _mfma("mfma_bf16", BF16, 4),
        _mfma("mfma_f16", F16, 4),
        _mfma("mfma_f32", F32, 1),
    )

    warp_size: int = 64
