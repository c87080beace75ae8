"""Runs a program's plain call on this machine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from oarlock.files.npz import Arrays
from oarlock.in_process.scratch import fix_weights, load_contents
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.driver import pipeline
from oarlock_compiler.driver.pass_order import passes_by_stage
from oarlock_compiler.features.generation import drop_generation
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.derive_step import DeriveStep
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Error, Model

HOST = "cpu"


def graph_passes(recipe: Recipe | None) -> Sequence[Pass]:
    return passes_by_stage(HOST, recipe)["graph"]


def compile_plain_call(imported: Program, passes: Iterable[Pass]) -> Contents:
    """With these graph passes, and without what only generating and binding need."""
    program = imported.copy()
    for step in passes:
        step.apply(program)
        if isinstance(step, DeriveStep):
            drop_generation(program)
    program.set("oar.stage", "graph")
    fix_weights(program)
    return pipeline.compile_program(program, HOST)


class Runner:
    def __init__(self, contents: Contents) -> None:
        self._native = load_contents(contents)._native

    def __call__(self, calls: Iterable[Arrays]) -> Iterator[Arrays]:
        """Each run starts from the first state, and may not write to the data."""
        model = Model(self._native)
        for call in calls:
            try:
                yield model._run({name: array.copy() for name, array in call.items()})
            except Error as error:
                raise CompileError(f"the model fails on the calibration data: {error}") from None
