"""The way from an imported program to an artifact, as named stages."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from oarlock_compiler import summary
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.check_program import CheckProgram
from oarlock_compiler.passes.graph.fold_batch_norm import FoldBatchNorm
from oarlock_compiler.passes.graph.recognize_norms import RecognizeNorms
from oarlock_compiler.passes.graph.recognize_rotary import RecognizeRotary
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_compiler.passes.graph.sink_transposes import SinkTransposes
from oarlock_compiler.passes.kernels.decompose import Decompose
from oarlock_compiler.passes.kernels.form_kernels import FormKernels
from oarlock_compiler.passes.kernels.hoist_weights import HoistWeights
from oarlock_compiler.passes.kernels.lower_to_linalg import LowerToLinalg
from oarlock_compiler.passes.plan.plan_memory import PlanMemory
from oarlock_compiler.plan_builder import build_plan
from oarlock_compiler.stored_weights import prepare_weights
from oarlock_compiler.targets.base import Target
from oarlock_compiler.targets.cpu.target import CpuTarget
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

STAGES = ("import", "graph", "kernels", "plan", "vector", "llvm", "assembly")
_TARGETS: Mapping[str, Callable[[str], Target]] = {"cpu": CpuTarget}
_WEIGHTS_FILE = "weights.safetensors"

# Called before each step with its name, the number of steps done, and the number in all.
Progress = Callable[[str, int, int], None]
Folder = str | os.PathLike[str]


def check_target(name: str) -> Target:
    device, colon, variant = name.partition(":")
    if device not in _TARGETS or (colon and not variant):
        raise CompileError(
            f"unknown target {name!r}; choose cpu, cpu:x86-64-v3, cpu:x86-64-v4 or cpu:aarch64"
        )
    return _TARGETS[device](variant)


def passes_by_stage(target: Target) -> dict[str, Sequence[Pass]]:
    return {
        "import": [],
        "graph": [
            CheckProgram(),
            Simplify(),
            RecognizeNorms(),
            RecognizeRotary(),
            SinkTransposes(),
            FoldBatchNorm(),
        ],
        "kernels": [
            Decompose(),
            SinkTransposes(),
            *target.layout_passes(),
            HoistWeights(),
            FormKernels(),
            LowerToLinalg(),
        ],
        "plan": [PlanMemory()],
        **target.stages(),
    }


def emit(
    program: Program,
    target: str,
    stage: str,
    *,
    progress: Progress | None = None,
    dump_dir: Folder | None = None,
) -> str:
    """The text of a stage. The program is rewritten in place."""
    if stage not in STAGES:
        raise CompileError(f"unknown stage {stage!r}; choose from {', '.join(STAGES)}")
    run = _Run(program, target, stage, progress, dump_dir, more_steps=int(stage == "assembly"))
    return run.assembly() if stage == "assembly" else program.text()


def compile_program(
    program: Program,
    target: str,
    *,
    progress: Progress | None = None,
    dump_dir: Folder | None = None,
) -> Contents:
    """The program is rewritten in place."""
    run = _Run(program, target, "assembly", progress, dump_dir, more_steps=2 + bool(dump_dir))
    if dump_dir:
        run.assembly()
    run.announce("generate-code")
    binary = run.target.binary(program)
    run.announce("prepare-weights")
    weights = prepare_weights(program)
    plan = build_plan(program, target, binary, [weight.name for weight in weights])
    sections = {"summary": json.dumps(summary.summarize(program)).encode()}
    if signature := program.get("oar.signature"):
        sections["signature"] = signature.encode()
    return Contents(plan, binary.code, weights, sections)


class _Run:
    """Takes a program from the stage that it names to another."""

    def __init__(
        self,
        program: Program,
        target: str,
        last: str,
        progress: Progress | None,
        dump_dir: Folder | None,
        more_steps: int,
    ) -> None:
        self.target = check_target(target)
        self._program, self._progress = program, progress
        self._folder = Path(dump_dir) if dump_dir else None
        first = _stage_of(program, target, last)
        stages = passes_by_stage(self.target)
        todo = [s for s in STAGES[STAGES.index(first) + 1 : STAGES.index(last) + 1] if s in stages]
        self._done, self._total = 0, more_steps + sum(len(stages[stage]) for stage in todo)

        self._dump_weights()
        self._dump(f"{STAGES.index(first)}-{first}.mlir", program.text)
        for stage in todo:
            for step in stages[stage]:
                self.announce(step.name)
                step.apply(program)
            program.set("oar.stage", stage)
            if stage == "graph":
                program.set("oar.ops", summary.count_ops(program))
            else:
                program.set("oar.target", target)
            self._dump(f"{STAGES.index(stage)}-{stage}.mlir", program.text)

    def announce(self, label: str) -> None:
        if self._progress is not None:
            self._progress(label, self._done, self._total)
        self._done += 1

    def assembly(self) -> str:
        self.announce("assembly")
        text = self.target.assembly(self._program)
        self._dump(f"{STAGES.index('assembly')}-assembly.s", lambda: text)
        return text

    def _dump(self, name: str, text: Callable[[], str]) -> None:
        if self._folder is not None:
            self._write(name, lambda path: path.write_text(text(), encoding="utf-8"))

    def _dump_weights(self) -> None:
        if self._folder is not None and self._program.weights:
            arrays = {name: np.asarray(a, order="C") for name, a in self._program.weights.items()}
            self._write(_WEIGHTS_FILE, lambda path: safetensors.numpy.save_file(arrays, path))
            self._program.set("oar.weights", _WEIGHTS_FILE)

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        """By way of another name, since the old file may be the one being compiled."""
        assert self._folder is not None
        partial = self._folder / f".{name}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                write(partial)
                partial.replace(self._folder / name)
            finally:
                partial.unlink(missing_ok=True)
        except (OSError, safetensors.SafetensorError) as error:
            raise CompileError(f"cannot write {self._folder / name}: {error}") from None


def _stage_of(program: Program, target: str, last: str) -> str:
    stage: str = program.get("oar.stage", "import")
    if stage not in STAGES[:-1]:
        raise CompileError(f"the module names an unknown stage, {stage!r}")
    if STAGES.index(stage) > STAGES.index(last):
        raise CompileError(f"the module is at the stage {stage}, which comes after {last}")
    if program.get("oar.target", target) != target:
        raise CompileError(
            f"the module was lowered for the target {program.get('oar.target')}, not {target}; "
            "name that target, or start from the stage graph"
        )
    return stage
