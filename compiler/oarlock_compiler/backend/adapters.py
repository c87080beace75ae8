"""Passes made of rewrite patterns, and of passes written in C++."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from oarlock_compiler.backend.code import code_module
from oarlock_compiler.passes.base import Pass, run_upstream
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.rewriting import Pattern, rewrite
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
    """A subclass's `name` is that of a pass in MLIR's registry, which it runs on `@code`."""

    def run(self, program: Program) -> None:
        run_upstream(self.name, code_module(program))
