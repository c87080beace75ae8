"""Two targets with one source: `cuda` builds it for a GPU, and `simt` for this machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.backend import (
    Binary,
    Chip,
    Pass,
    code_module,
)
from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_compiler.targets.cuda import host_compiler, nvrtc
from oarlock_compiler.targets.cuda.architectures import (
    ARCHITECTURES,
    Architecture,
    find_architecture,
)
from oarlock_compiler.targets.cuda.lower_to_cuda import LowerToCuda
from oarlock_compiler.targets.cuda.source import cuda_source
from oarlock_compiler.targets.gpu.backend import GpuBackend, functions_of
from oarlock_compiler.targets.gpu.frame import describe
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_WIDE_WARPS = "warp64"
# What `simt` is with no variant.
_EMULATED = "sm_90"
_COOPERATIVE_OPS = ("gpu.barrier", "gpu.shuffle", "oar.extern")


@dataclass(frozen=True)
class CudaTarget(GpuBackend):
    """NVIDIA's GPUs, through NVRTC."""

    api_version = 1
    listing_suffix = ".cu"
    custom_languages = ("cuda",)
    example_variant = "sm_90"

    def __post_init__(self) -> None:
        self._architecture()

    def _architecture(self) -> Architecture:
        return find_architecture(self.variant)

    def chip(self) -> Chip:
        return Chip(warp_size=32, memories={"shared": self._architecture().shared_bytes})

    def multiprocessors(self) -> int:
        return self._architecture().multiprocessors

    def lowering(self) -> LowerToGpu:
        options = dataclasses.asdict(super().lowering())
        return LowerToCuda(**options, architecture=self.variant or _EMULATED)

    def fused_passes(self) -> Sequence[Pass]:
        has_fp8 = self._architecture().has_wgmma and isinstance(self.lowering(), LowerToCuda)
        return [dataclasses.replace(self.tile_attention(), fp8=int(has_fp8))]

    def listing(self, program: Program) -> str:
        return cuda_source(code_module(program), self._architecture())

    def require_tools(self) -> None:
        nvrtc.require_nvrtc()

    def binary(self, program: Program) -> Binary:
        code, source = self._architecture().code, self.listing(program)
        cubin = nvrtc.compile_cubin(source, code)
        image = self.image(program, cubin.code)
        files = {"kernels.cubin": cubin.code, "ptxas.log": cubin.log.encode()}
        return Binary(image, "cuda", code, (), files, source)


@dataclass(frozen=True)
class SimtTarget(CudaTarget):
    """The CUDA source, run on this machine's processor."""

    def _architecture(self) -> Architecture:
        if self.variant not in ("", _WIDE_WARPS, *ARCHITECTURES):
            choices = ", ".join([*ARCHITECTURES, _WIDE_WARPS])
            raise CompileError(f"simt has no variant {self.variant!r}; choose from {choices}")
        return ARCHITECTURES.get(self.variant, ARCHITECTURES[_EMULATED])

    def chip(self) -> Chip:
        chip = super().chip()
        return dataclasses.replace(chip, warp_size=64) if self.variant == _WIDE_WARPS else chip

    def lowering(self) -> LowerToGpu:
        return GpuBackend.lowering(self) if self.variant == _WIDE_WARPS else super().lowering()

    def require_tools(self) -> None:
        host_compiler.require_host_compiler()

    def binary(self, program: Program) -> Binary:
        functions = functions_of(program)
        symbols = [describe(function).symbol for function in functions]
        plain = [
            symbol
            for symbol, function in zip(symbols, functions, strict=True)
            if not any(op.name in _COOPERATIVE_OPS for op in operations.nested_ops(function))
        ]
        warp_size, processor = self.lowering().warp_size, find_processor("")
        source = self.listing(program)
        module = host_compiler.compile_for_host(source, symbols, warp_size, plain)
        image, files = self.image(program, module), {"kernels.so": module}
        return Binary(image, "simt", processor.architecture, processor.features, files, source)
