from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.targets.cuda.architectures import find_architecture
from oarlock_compiler.targets.cuda.mma_tier import mma_tier
from oarlock_compiler.targets.cuda.templates import factor_type
from oarlock_compiler.targets.cuda.wgmma_tier import wgmma_tier
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu


@dataclass(frozen=True)
class LowerToCuda(LowerToGpu):
    """As `lower-to-gpu`, but with tensor cores for factors in bf16, f16 and TF32."""

    name = "lower-to-cuda"
    architecture: str = "sm_90"

    def tier(self, contraction: Contraction) -> Tier:
        architecture = find_architecture(self.architecture)
        if factor_type(contraction) is None:
            return super().tier(contraction)
        best = wgmma_tier(contraction, architecture) if architecture.has_wgmma else None
        return best or mma_tier(contraction, architecture)
