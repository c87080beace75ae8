from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from oarlock_compiler.targets.cuda.architectures import find_architecture
from oarlock_compiler.targets.cuda.flash_fp8_tier import fp8_flash
from oarlock_compiler.targets.cuda.flash_gradient_tier import mma_flash_gradient
from oarlock_compiler.targets.cuda.flash_tiers import tensor_core_flash
from oarlock_compiler.targets.cuda.flash_tiles import gradient_shared_bytes
from oarlock_compiler.targets.cuda.instructions import is_native, multiplied_as
from oarlock_compiler.targets.cuda.mma_tier import mma_tier
from oarlock_compiler.targets.cuda.scaled_mma_tier import scaled_mma_tier
from oarlock_compiler.targets.cuda.templates import NARROW_FACTORS
from oarlock_compiler.targets.cuda.wgmma_tier import wgmma_tier
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier
from oarlock_compiler.targets.gpu.description import Gpu
from oarlock_compiler.targets.gpu.flash import Flash, FlashTier
from oarlock_compiler.targets.gpu.flash_gradient import GradientTier
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_compiler.targets.gpu.widening import describe_widening
from oarlock_compiler.targets.loops.attention_gradient import AttentionGradient
from oarlock_dialects.dtypes import BF16, F4E2M1FN, F8E4M3FN


@dataclass(frozen=True)
class LowerToCuda(LowerToGpu):
    """As `lower-to-gpu`, but with tensor cores for factors in bf16, f16, TF32 and codes."""

    name = "lower-to-cuda"
    architecture: str = "sm_90"

    def gpu(self) -> Gpu:
        converts_e4m3 = find_architecture(self.architecture).converts_e4m3
        return dataclasses.replace(super().gpu(), converts_e4m3=converts_e4m3, has_exp2=True)

    def tier(self, contraction: Contraction) -> Tier:
        architecture = find_architecture(self.architecture)
        dtype = multiplied_as(contraction, architecture)
        if dtype is None:
            return super().tier(contraction)
        as_stored = all(is_native(x, dtype) for x in (contraction.left, contraction.right))
        if as_stored and architecture.has_wgmma and (best := wgmma_tier(contraction, architecture)):
            return best
        if as_stored and dtype not in (F8E4M3FN, F4E2M1FN):
            return mma_tier(contraction, architecture)
        if dtype == F8E4M3FN and not architecture.has_narrow_mma:
            dtype, reason = BF16, "wgmma needs strided lines that start on 16 bytes"
        elif contraction.left.access.dtype == dtype:
            reason = "the other factor is not quantized"
        else:
            reason = f"the instructions for {self.architecture} lack that format"
        tier = scaled_mma_tier(contraction, architecture, dtype)
        return dataclasses.replace(tier, remark=describe_widening(contraction, dtype, reason))

    def flash_tier(self, flash: Flash) -> FlashTier:
        if flash.attention.scales:
            return functools.partial(fp8_flash, find_architecture(self.architecture))
        if flash.query.access.dtype not in NARROW_FACTORS:
            return super().flash_tier(flash)
        return functools.partial(tensor_core_flash, find_architecture(self.architecture))

    def gradient_tier(self, gradient: AttentionGradient) -> GradientTier:
        needed = gradient_shared_bytes(gradient.depth, gradient.width)
        fits = needed <= find_architecture(self.architecture).shared_bytes
        is_narrow = gradient.query.dtype in NARROW_FACTORS
        return mma_flash_gradient if is_narrow and fits else super().gradient_tier(gradient)
