from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.backend import Pass, code_module, run_upstream
from oarlock_dialects.program import Program

_PIPELINE = "convert-scf-to-cf, convert-vector-to-llvm, convert-to-llvm, reconcile-unrealized-casts"


@dataclass(frozen=True)
class ToLlvm(Pass):
    """Lowers the nested module `@code` to the LLVM dialect, with MLIR's own passes."""

    name = "cpu-to-llvm"

    def run(self, program: Program) -> None:
        run_upstream(_PIPELINE, code_module(program))
