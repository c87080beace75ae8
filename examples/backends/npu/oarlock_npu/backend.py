"""What the chip takes, and the passes that lead to its code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import Backend, Binary, Chip, CompileError, Pass, Pipeline, Program
from oarlock_dialects.operations import attribute
from oarlock_npu import encode
from oarlock_npu.chip import CHIP
from oarlock_npu.dialect import Allocate
from oarlock_npu.expand import Expand
from oarlock_npu.hoist import Hoist
from oarlock_npu.tile import Tile, tile_alone

_MATRIX_UNIT = {"matmul", "conv"}
_VECTOR_UNIT = {"add", "sub", "mul", "div", "max", "min", "full"}
_DMA = {"reshape", "transpose", "broadcast", "slice", "materialize"}


@dataclass(frozen=True)
class NpuBackend(Backend):
    """A simulated accelerator with a scratchpad, DMA and a 32x32 matrix unit."""

    api_version = 1
    listing_stage = "assembly"
    listing_suffix = ".s"

    def __post_init__(self) -> None:
        if self.variant:
            raise CompileError(f"npu has no variant {self.variant!r}")

    def chip(self) -> Chip:
        return CHIP

    def refuse_op(self, op: ir.Operation) -> str | None:
        if op.name.removeprefix("oar.") not in _MATRIX_UNIT | _VECTOR_UNIT | _DMA:
            return f"the chip has no unit for {op.name}"
        if op.name == "oar.conv" and any(attribute(op, "low") + attribute(op, "high")):
            return "the DMA engine cannot pad an image"
        return None

    def refuse_kernel(self, kernel: ir.Operation, program: Program) -> str | None:
        # By trying it, so that what is taken cannot drift from what the passes can do.
        try:
            trial = tile_alone(kernel, program.ranges())
            Hoist().run(trial)
            Allocate().run(trial)
        except CompileError as error:
            return str(error)
        except ir.MLIRError as error:
            return str(error.error_diagnostics[0].message)
        return None

    def edit_pipeline(self, pipeline: Pipeline) -> None:
        # Left whole, attention would fall back whole, since its mask is no float.
        pipeline.insert_before("refuse-products", Expand())

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        return {"tiles": [Tile(), Hoist()], "scratchpad": [Allocate()]}

    def listing(self, program: Program) -> str:
        return encode.listing(program)

    def binary(self, program: Program) -> Binary:
        return Binary(encode.image(program), device="npu", architecture="npu1")
