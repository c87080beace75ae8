"""The passes of each stage, as a backend may edit them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from oarlock_compiler.passes.base import Pass
from oarlock_dialects.errors import CompileError


class Pipeline:
    """A pass is named as in `oarlock opt`. A name that occurs twice means the first."""

    def __init__(self, stages: Mapping[str, Sequence[Pass]]) -> None:
        self.stages = {name: list(passes) for name, passes in stages.items()}

    def append(self, stage: str, *passes: Pass) -> None:
        if stage not in self.stages or stage == "import":
            choices = ", ".join(name for name in self.stages if name != "import")
            raise CompileError(f"passes cannot be added to {stage!r}; the stages are {choices}")
        self.stages[stage] += passes

    def insert_before(self, name: str, *passes: Pass) -> None:
        stage, position = self._find(name)
        stage[position:position] = passes

    def insert_after(self, name: str, *passes: Pass) -> None:
        stage, position = self._find(name)
        stage[position + 1 : position + 1] = passes

    def replace(self, name: str, *passes: Pass) -> None:
        """With no passes, it removes one."""
        stage, position = self._find(name)
        stage[position : position + 1] = passes

    def _find(self, name: str) -> tuple[list[Pass], int]:
        for stage in self.stages.values():
            for position, step in enumerate(stage):
                if step.name == name:
                    return stage, position
        names = ", ".join(step.name for stage in self.stages.values() for step in stage)
        raise CompileError(f"the pipeline has no pass {name!r}; it has {names}")
