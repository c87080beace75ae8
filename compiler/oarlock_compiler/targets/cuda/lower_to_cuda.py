from __future__ import annotations

import functools
from dataclasses import dataclass

from oarlock_compiler.targets.cuda.architectures import find_architecture
from oarlock_compiler.targets.cuda.flash_tiers import tensor_core_flash
from oarlock_compiler.targets.cuda.mma_tier import mma_tier
from oarlock_compiler.targets.cuda.templates import NARROW_FACTORS, factor_type
from oarlock_compiler.targets.cuda.wgmma_tier import wgmma_tier
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier
from oarlock_compiler.targets.gpu.flash import Flash, FlashTier
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu


@dataclass(frozen=True)
class LowerToCuda(LowerToGpu):
    """As `lower-to-gpu`, but with tensor cores for factors in bf16, f16 and TF32."""

    name = "lower-to-cuda"
    architecture: str = "sm_90"

    def tier(self, contraction: Contraction) -> Tier:
        architecture = find_architecture(self.architecture)
        if contraction.product.is_scaled or factor_type(contraction) is None:
            return super().tier(contraction)
        best = wgmma_tier(contraction, architecture) if architecture.has_wgmma else None
        return best or mma_tier(contraction, architecture)

    def flash_tier(self, flash: Flash) -> FlashTier:
        if flash.query.access.dtype not in NARROW_FACTORS:
            return super().flash_tier(flash)
        return functools.partial(tensor_core_flash, find_architecture(self.architecture))
