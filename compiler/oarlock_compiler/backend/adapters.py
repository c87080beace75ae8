"""Passes made of rewrite patterns, and of passes written in C++."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import ClassVar

from mlir import ir

from oarlock_compiler.backend.code import code_module
from oarlock_compiler.passes.base import Pass, run_upstream
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.rewriting import Pattern, rewrite
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class PatternPass(Pass):
    """A subclass gives a `name` and `patterns`. They never see an op that the backend refused."""

    patterns: ClassVar[tuple[Pattern, ...]]

    def run(self, program: Program) -> None:
        def first_match(op: ir.Operation) -> ir.Value | None:
            results = () if is_fallback(op) else (pattern(op) for pattern in self.patterns)
            return next((result for result in results if result is not None), None)

        rewrite(program, first_match)


@dataclass(frozen=True)
class NativePass(Pass):
    """A subclass's `name` is that of a pass in MLIR's registry, and its fields are the options."""

    # Whether it runs on `@code`, and not on the whole module.
    on_code: ClassVar[bool] = True

    def run(self, program: Program) -> None:
        module = code_module(program) if self.on_code else program.module.operation
        # In braces, a value may hold spaces and commas.
        options = " ".join(f"{key.replace('_', '-')}={{{v}}}" for key, v in asdict(self).items())
        try:
            run_upstream(f"{self.name}{{{options}}}", module)
        except ValueError as error:
            raise CompileError(f"MLIR cannot make the pass {self.name}: {error}") from None
