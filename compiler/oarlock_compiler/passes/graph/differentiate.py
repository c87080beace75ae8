from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.cotangents import COTANGENT_PATTERNS
from oarlock_compiler.passes.graph.layers import DIFFERENTIATED, has_derivative
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import clean_up, rewrite
from oarlock_dialects.differentiation import differentiate
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class Differentiate(Pass):
    """Replaces each `oar.gradient` by a backward sweep of ordinary ops.

    Fused ops have been recognized by now, and use their own rules. What it builds is then
    quantized, sharded and fused like the rest.
    """

    name = "differentiate"

    def run(self, program: Program) -> None:
        if has_derivative(program.main()):
            program.set(DIFFERENTIATED, True)
        if differentiate(program.main(), lambda: clean_up(program)):
            clean_up(program)
            rewrite(program, *SIMPLIFICATIONS, *COTANGENT_PATTERNS)
