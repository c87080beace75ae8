"""What a pass is."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from oarlock_compiler.passes.remarks import gathering_remarks
from oarlock_dialects import operations
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

# Every pass that has been imported, by its flag in `oarlock opt`.
PASSES: dict[str, type[Pass]] = {}


@dataclass(frozen=True)
class Pass(ABC):
    """Fields are the pass's options. Its docstring says what IR it takes and leaves."""

    name: ClassVar[str]
    # Whether it is meant to change results, by rounding them. `oarlock verify` then allows that.
    rounds: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PASSES[cls.name] = cls

    def __str__(self) -> str:
        return self.name

    def flag(self) -> str:
        """What has `oarlock opt` run it, with those options that are plain and not the default."""
        options = [
            f"{field.name.replace('_', '-')}={value}"
            for field in fields(self)
            if isinstance(value := getattr(self, field.name), str | int) and value != field.default
        ]
        return f"--{self.name}" + f"={' '.join(options)}" * bool(options)

    @abstractmethod
    def run(self, program: Program) -> None: ...

    def apply(self, program: Program) -> None:
        """Runs the pass and verifies what it leaves."""
        try:
            with CONTEXT, ir.Location.unknown(), gathering_remarks(program):
                self.run(program)
            program.verify()
        except ir.MLIRError as error:
            raise CompileError(f"in {self}: {operations.diagnostic_text(error)}") from None
        except OverflowError as error:
            raise CompileError(f"in {self}: {error}") from None


def run_upstream(pipeline: str, module: ir.Operation) -> None:
    """Runs MLIR's own passes, given as in `--pass-pipeline`, on a module.

    It leaves verifying to `Pass.apply`.
    """
    _pass_manager(f"{module.name}({pipeline})").run(module)


@functools.lru_cache(maxsize=64)
def _pass_manager(pipeline: str) -> PassManager:
    """Kept, since gathering a pass's patterns takes longer than applying them to a small module."""
    manager = PassManager.parse(pipeline, CONTEXT)
    manager.enable_verifier(False)
    return manager
