from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.backend import Pass, Program, code_module
from oarlock_dialects import operations
from oarlock_dialects.operations import attribute
from oarlock_npu.dialect import names_used


@dataclass(frozen=True)
class Hoist(Pass):
    """Moves each load out of the loops that do not change it, such as a bias out of the rows'."""

    name = "npu-hoist"

    def run(self, program: Program) -> None:
        loads = [op for op in operations.nested_ops(code_module(program)) if op.name == "npu.load"]
        for load in loads:
            loop = load.parent
            while loop.name == "npu.loop" and attribute(loop, "variable") not in names_used(load):
                load.move_before(loop)
                loop = loop.parent
