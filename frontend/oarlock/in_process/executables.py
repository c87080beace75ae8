"""Compiles a program for this process alone. No file remains."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence

from oarlock.in_process.scratch import fix_weights, load_contents
from oarlock_compiler.driver import pipeline
from oarlock_compiler.fallback.wording import report_fallbacks
from oarlock_compiler.features.recipes import Recipe
from oarlock_dialects.dtypes import Array
from oarlock_dialects.program import Program, returned

# It takes a program's inputs, and gives its outputs.
Executable = Callable[..., Sequence[Array]]


def load_program(program: Program, target: str = "cpu", recipe: Recipe | None = None) -> Executable:
    """The program has no signature, and is rewritten in place."""
    has_one_output = len(returned(program.main())) == 1
    fix_weights(program)
    contents = pipeline.compile_program(program, target, precision=recipe)
    if fallbacks := json.loads(contents.sections["summary"])["fallbacks"]:
        warnings.warn(report_fallbacks(target, fallbacks), stacklevel=2)
    model = load_contents(contents)
    return (lambda *inputs: [model(*inputs)]) if has_one_output else model
