"""The base of every backend that reuses the GPU lowering. docs/gpu-backends.md describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from oarlock_compiler.backend import (
    Backend,
    CompileError,
    LayOutImages,
    Pass,
    Program,
    SplitSums,
    TileAttention,
    code_module,
)
from oarlock_compiler.targets.gpu.frame import describe
from oarlock_compiler.targets.gpu.image import encode_image
from oarlock_compiler.targets.gpu.lay_out_factors import LayOutFactors
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_dialects import operations


@dataclass(frozen=True)
class GpuBackend(Backend):
    """A subclass gives `chip`, `listing` and `binary`.

    Its chip has a memory called "shared". With a warp size of 1, kernels use no shuffles.
    """

    stores_several_results = True
    overwrites_operands = True
    # A subclass of this brings matrix instructions, or tiers of its own.
    lowering_pass: ClassVar[type[LowerToGpu]] = LowerToGpu

    def multiprocessors(self) -> int:
        """Tiles and teams are sized to keep this many busy. Any number runs them rightly."""
        return LowerToGpu.multiprocessors

    def lowering(self) -> LowerToGpu:
        chip, name = self.chip(), type(self).__name__
        if "shared" not in chip.memories:
            raise CompileError(f'the chip of {name} is a GPU, so it needs a memory called "shared"')
        if chip.alignment < WIDEST_ACCESS:
            raise CompileError(
                f"the chip of {name} has an alignment of {chip.alignment}, but GPU kernels need "
                f"{WIDEST_ACCESS} or more"
            )
        return self.lowering_pass(
            warp_size=chip.warp_size,
            multiprocessors=self.multiprocessors(),
            shared_bytes=chip.memories["shared"],
        )

    def tile_attention(self) -> TileAttention:
        # A multiprocessor holds several of the blocks that decode.
        return TileAttention(workers=2 * self.multiprocessors(), splits_gradients=0)

    def fused_passes(self) -> Sequence[Pass]:
        return [self.tile_attention()]

    def layout_passes(self) -> Sequence[Pass]:
        # A matmul's tiers split its sum themselves.
        split = SplitSums(most_parts=4 * self.multiprocessors(), most_sums=4096, most_products=0)
        return [split, LayOutImages(), LayOutFactors()]

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        return {"gpu": [self.lowering()]}

    def image(self, program: Program, module: bytes) -> bytes:
        """The module, after the table of its kernels that oarlock_gpu.h reads."""
        return encode_image(list(map(describe, functions_of(program))), module)


def functions_of(program: Program) -> list[ir.Operation]:
    return operations.ops_in(operations.body(code_module(program)))
