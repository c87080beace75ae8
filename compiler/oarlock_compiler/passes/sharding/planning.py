"""What the passes that choose annotations have in common."""

from __future__ import annotations

from dataclasses import dataclass, field

from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class PlanningPass(Pass):
    """It stands twice in the pipeline. A training step is planned before it is differentiated,
    when it is still the model that inference has, and any other program once it is quantized."""

    training: int = field(default=0, kw_only=True)

    def apply(self, program: Program) -> None:
        if program.mesh() and bool(self.training) == (Training.of(program) is not None):
            super().apply(program)
