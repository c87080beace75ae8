"""Compiles the cases' programs, and works out which kernels a call launches."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from gpu_bundle.cases import SMALL_MULTIPROCESSORS
from gpu_bundle.comparison import to_numpy
from gpu_bundle.declarations import Program, Sizes, Transformer
from oarlock import Dim, Recipe, optim
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock.importing.weights import Weights
from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.training import Training
from oarlock_compiler.targets.cuda.architectures import ARCHITECTURES
from oarlock_dialects import program as ir_program


def compile_program(program: Program, device: str, is_small: bool, folder: Path) -> plan.Plan:
    """Writes NAME.oar, NAME.cu and, for a GPU, what ptxas said as NAME.ptxas.log."""
    chip = ARCHITECTURES[program.generation]
    h100 = ARCHITECTURES["sm_90"]
    multiprocessors = SMALL_MULTIPROCESSORS if is_small else h100.multiprocessors
    chip = dataclasses.replace(chip, code=h100.code, multiprocessors=multiprocessors)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(ARCHITECTURES, sm_90=chip):
        stages = Path(scratch, "stages")
        contents = pipeline.compile_program(
            _import(program, scratch),
            f"{device}:sm_90",
            precision=_precision(program),
            dump_dir=stages,
        )
        (source,) = stages.glob("*.cu")
        shutil.copyfile(source, folder / f"{program.name}.cu")
        for log in stages.glob("ptxas.log"):
            shutil.copyfile(log, folder / f"{program.name}.ptxas.log")
    write_artifact(contents, folder / f"{program.name}.oar")
    return contents.plan


def _precision(program: Program) -> str | Recipe | None:
    if not (program.recipe or program.has_fp8_attention):
        return program.precision
    wide, attention = program.precision or "f32", "fp8" if program.has_fp8_attention else None
    return Recipe(program.recipe or wide, wide=wide, attention=attention)


def _import(program: Program, scratch: str) -> ir_program.Program:
    if isinstance(program.source, Transformer):
        program.source.config().save_pretrained(scratch)
        return import_model(scratch, Examples(), Trust(), weights=False).program
    # Sizes of 1 would be frozen, and equal ones might be taken for one another.
    sizes = {name: 3 + 2 * number for number, name in enumerate(program.limits)}
    dimension: Any = Dim if program.is_traced else torch.export.Dim
    dims = {name: dimension(name, min=1, max=most) for name, most in program.limits.items()}
    specs = program.inputs.values()
    tensors = [torch.empty(spec.shape_at(sizes), dtype=spec.dtype) for spec in specs]
    examples = Examples(
        tuple(map(to_numpy, tensors) if program.is_traced else tensors),
        dynamic_shapes=[
            {axis: dims[size] for axis, size in enumerate(spec.shape) if isinstance(size, str)}
            for spec in specs
        ],
    )
    if program.is_traced:
        return import_model(program.source, examples, Trust()).program
    module = program.module()
    weights: Weights = False if module.state_dict() else None
    training = Training(optim.AdamW()) if program.is_trained else None
    return import_model(module, examples, Trust(), weights, training=training).program


def launched_kernels(compiled: plan.Plan, program: Program, sizes: Sizes) -> list[str]:
    entry = compiled.entry_points[0]
    values = []
    for dim in entry.dimensions:
        extent = program.inputs[entry.inputs[dim.input].name].shape_at(sizes)[dim.axis]
        values.append((extent - dim.offset) // dim.scale)

    @functools.cache
    def evaluate(expression: Any) -> int:
        if isinstance(expression, plan.Arithmetic):
            apply = plan.OPERATORS[expression.operator]
            return apply(evaluate(expression.left), evaluate(expression.right))
        return values[expression.index] if isinstance(expression, plan.DimValue) else expression

    launches = (step for step in entry.steps if isinstance(step, plan.Launch))
    return [compiled.kernels[step.kernel] for step in launches if evaluate(step.work) > 0]
