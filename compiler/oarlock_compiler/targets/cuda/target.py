"""Two targets with one source: `cuda` builds it for a GPU, and `simt` for this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import (
    Backend,
    Binary,
    Chip,
    LayOutImages,
    Pass,
    TileAttention,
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
from oarlock_compiler.targets.gpu.frame import describe
from oarlock_compiler.targets.gpu.image import encode_image
from oarlock_compiler.targets.gpu.lay_out_factors import LayOutFactors
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_WIDE_WARPS = "warp64"
_COOPERATIVE_OPS = ("gpu.barrier", "gpu.shuffle", "oar.extern")


@dataclass(frozen=True)
class CudaTarget(Backend):
    """NVIDIA's GPUs, through NVRTC."""

    api_version = 1
    listing_suffix = ".cu"

    def __post_init__(self) -> None:
        self._architecture()

    def chip(self) -> Chip:
        return Chip(warp_size=self._lowering().warp_size)

    def _architecture(self) -> Architecture:
        return find_architecture(self.variant)

    def _lowering(self) -> LowerToGpu:
        multiprocessors = self._architecture().multiprocessors
        return LowerToCuda(multiprocessors=multiprocessors, architecture=self.variant)

    def fused_passes(self) -> Sequence[Pass]:
        # A multiprocessor holds several of the blocks that decode.
        chip = self._architecture()
        has_fp8 = chip.has_wgmma and isinstance(self._lowering(), LowerToCuda)
        return [TileAttention(workers=2 * chip.multiprocessors, fp8=int(has_fp8))]

    def layout_passes(self) -> Sequence[Pass]:
        return [LayOutImages(), LayOutFactors()]

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        return {"gpu": [self._lowering()]}

    def listing(self, program: Program) -> str:
        return cuda_source(code_module(program), self._architecture())

    def require_tools(self) -> None:
        nvrtc.require_nvrtc()

    def binary(self, program: Program) -> Binary:
        code = self._architecture().code
        cubin = nvrtc.compile_cubin(self.listing(program), code)
        image = encode_image(list(map(describe, _functions(program))), cubin.code)
        files = {"kernels.cubin": cubin.code, "ptxas.log": cubin.log.encode()}
        return Binary(image, "cuda", code, (), files)


@dataclass(frozen=True)
class SimtTarget(CudaTarget):
    """The CUDA source, run on this machine's processor."""

    def _architecture(self) -> Architecture:
        if self.variant not in ("", _WIDE_WARPS, *ARCHITECTURES):
            choices = ", ".join([*ARCHITECTURES, _WIDE_WARPS])
            raise CompileError(f"simt has no variant {self.variant!r}; choose from {choices}")
        return ARCHITECTURES.get(self.variant, ARCHITECTURES["sm_90"])

    def _lowering(self) -> LowerToGpu:
        multiprocessors = self._architecture().multiprocessors
        if self.variant == _WIDE_WARPS:
            return LowerToGpu(warp_size=64, multiprocessors=multiprocessors)
        return LowerToCuda(multiprocessors=multiprocessors, architecture=self.variant or "sm_90")

    def require_tools(self) -> None:
        host_compiler.require_host_compiler()

    def binary(self, program: Program) -> Binary:
        functions = _functions(program)
        kernels = list(map(describe, functions))
        symbols = [kernel.symbol for kernel in kernels]
        plain = [
            symbol
            for symbol, function in zip(symbols, functions, strict=True)
            if not any(op.name in _COOPERATIVE_OPS for op in operations.nested_ops(function))
        ]
        warp_size, processor = self._lowering().warp_size, find_processor("")
        module = host_compiler.compile_for_host(self.listing(program), symbols, warp_size, plain)
        image = encode_image(kernels, module)
        return Binary(
            image, "simt", processor.architecture, processor.features, {"kernels.so": module}
        )


def _functions(program: Program) -> list[ir.Operation]:
    return operations.ops_in(operations.body(code_module(program)))
