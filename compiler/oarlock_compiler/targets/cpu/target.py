from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir.dialects import llvm

from oarlock_compiler.backend import (
    Backend,
    Binary,
    Chip,
    LayOutBiases,
    LayOutImages,
    PackWeights,
    Pass,
    SplitSums,
    TileAttention,
    WidenActivations,
    code_module,
)
from oarlock_compiler.targets.cpu import tiling, toolchain
from oarlock_compiler.targets.cpu.custom_kernel import has_imports
from oarlock_compiler.targets.cpu.llvm_faults import with_library_calls
from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_compiler.targets.cpu.to_llvm import ToLlvm
from oarlock_compiler.targets.cpu.vectorize import Vectorize
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class CpuTarget(Backend):
    """x86-64 and AArch64 processors. With no variant, this machine's."""

    api_version = 1
    listing_stage = "assembly"
    listing_suffix = ".s"
    custom_languages = ("c",)
    stores_several_results = True
    overwrites_operands = True

    def __post_init__(self) -> None:
        find_processor(self.variant)

    def chip(self) -> Chip:
        return Chip()

    def fused_passes(self) -> Sequence[Pass]:
        return [WidenActivations(find_processor(self.variant).dot_factor), TileAttention()]

    def layout_passes(self) -> Sequence[Pass]:
        panel_bytes = tiling.panel_bytes(find_processor(self.variant))
        return [SplitSums(), LayOutBiases(), LayOutImages(keeps_planes=1), PackWeights(panel_bytes)]

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        return {"vector": [Vectorize(self.variant)], "llvm": [ToLlvm()]}

    def listing(self, program: Program) -> str:
        return toolchain.assembly(_llvm_ir(program), find_processor(self.variant))

    def require_tools(self) -> None:
        toolchain.find_linker(find_processor(self.variant))

    def binary(self, program: Program) -> Binary:
        processor = find_processor(self.variant)
        assembly = toolchain.assembly(_llvm_ir(program), processor)
        code = toolchain.shared_object(assembly, processor)
        needs = ["imports"] if has_imports(code_module(program)) else []
        features = (*processor.features, *needs)
        return Binary(code, "cpu", processor.architecture, features, listing=assembly)


def _llvm_ir(program: Program) -> str:
    return with_library_calls(str(llvm.translate_module_to_llvmir(code_module(program))))
