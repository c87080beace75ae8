"""The way from an imported program to an artifact, as named stages."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from oarlock_compiler import generation, inspection, summary
from oarlock_compiler.artifact import binding
from oarlock_compiler.artifact.fallback import fallback_sections
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.backend import Backend, Binary, DevicePass, Pipeline
from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.binding_builder import build_binding
from oarlock_compiler.custom.kernel import Kernel, checked_kernels
from oarlock_compiler.fallback.host_code import lower_for_host
from oarlock_compiler.fallback.refusals import RefuseKernels, RefuseOps, RefuseProducts
from oarlock_compiler.fallback.save_copies import SaveCopies
from oarlock_compiler.fallback.wording import report_fallbacks
from oarlock_compiler.inspection.recorder import Recorder
from oarlock_compiler.parameters import CHECKPOINT, set_or_clear
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.bind_kernels import BindKernels
from oarlock_compiler.passes.graph.check_program import CheckProgram
from oarlock_compiler.passes.graph.derive_step import DeriveStep
from oarlock_compiler.passes.graph.fold_batch_norm import FoldBatchNorm
from oarlock_compiler.passes.graph.fuse_attention import FuseAttention
from oarlock_compiler.passes.graph.quantize import Quantize
from oarlock_compiler.passes.graph.quantize_attention import QuantizeAttention
from oarlock_compiler.passes.graph.recognize_experts import RecognizeExperts
from oarlock_compiler.passes.graph.recognize_norms import RecognizeNorms
from oarlock_compiler.passes.graph.recognize_rotary import RecognizeRotary
from oarlock_compiler.passes.graph.resolve_calls import ResolveCalls
from oarlock_compiler.passes.graph.set_precision import SetPrecision
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_compiler.passes.graph.sink_transposes import SinkTransposes
from oarlock_compiler.passes.kernels.decompose import Decompose
from oarlock_compiler.passes.kernels.derive_bind import DeriveBind
from oarlock_compiler.passes.kernels.factor_scales import FactorScales
from oarlock_compiler.passes.kernels.form_kernels import FormKernels
from oarlock_compiler.passes.kernels.hoist_weights import HoistWeights
from oarlock_compiler.passes.kernels.lower_to_linalg import LowerToLinalg
from oarlock_compiler.passes.kernels.outline_custom import OutlineCustom
from oarlock_compiler.passes.plan.insert_transfers import InsertTransfers
from oarlock_compiler.passes.plan.overlap_collectives import OverlapCollectives
from oarlock_compiler.passes.plan.plan_memory import PlanMemory
from oarlock_compiler.passes.sharding.auto.apply_plan import ApplyPlan
from oarlock_compiler.passes.sharding.auto.prediction import PredictCost
from oarlock_compiler.passes.sharding.auto.search import SearchShardings
from oarlock_compiler.passes.sharding.merge_collectives import MergeCollectives
from oarlock_compiler.passes.sharding.partition import Partition
from oarlock_compiler.passes.sharding.propagate import PropagateShardings
from oarlock_compiler.passes.sharding.strategies import ApplyStrategies
from oarlock_compiler.plan_builder import build_plan, kernel_symbols
from oarlock_compiler.recipes import DEFAULT_PRECISION, SCHEMES, Recipe, check_precision
from oarlock_compiler.stored_weights import prepare_weights
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_WEIGHTS_FILE = "weights.safetensors"
# What the listing of the kernels that run on the CPU is called.
_FALLBACK = "fallback"

# Called before each step with its name, the number of steps done, and the number in all.
Progress = Callable[[str, int, int], None]
Folder = str | os.PathLike[str]
Apply = Callable[[Pass, Program], None]


def _apply(step: Pass, program: Program) -> None:
    step.apply(program)


def check_target(name: str) -> Backend:
    return find_backend(name)


def stages_of(target: str) -> list[str]:
    return [*passes_by_stage(target), find_backend(target).listing_stage]


def passes_by_stage(
    target_name: str, precision: str | Recipe | None = None, kernels: tuple[Kernel, ...] = ()
) -> dict[str, list[Pass]]:
    backend = find_backend(target_name)
    host = find_backend(backend.fallback_target)

    offered = checked_kernels(backend.kernels())

    def for_both(passes: Callable[[Backend], Sequence[Pass]]) -> list[Pass]:
        hosts = [p for p in passes(host) if backend != host and isinstance(p, DevicePass)]
        return [*passes(backend), *(dataclasses.replace(p, fallback=1) for p in hosts)]

    shared: dict[str, Sequence[Pass]] = {
        "import": [],
        "graph": [
            CheckProgram(),
            Simplify(),
            RecognizeNorms(),
            RecognizeRotary(),
            RecognizeExperts(),
            FuseAttention(),
            SinkTransposes(),
            FoldBatchNorm(),
            *_precision_passes(check_precision(precision)),
            DeriveStep(),
            *_attention_passes(check_precision(precision)),
            ApplyStrategies(),
            BindKernels(given=kernels, offered=offered),
            ApplyPlan(),
            SearchShardings(target_name),
            PropagateShardings(),
            Partition(),
            MergeCollectives(),
            ResolveCalls(given=kernels, offered=offered),
            PredictCost(target_name),
        ],
        "kernels": [
            FactorScales(),
            RefuseProducts(target_name),
            *for_both(lambda side: side.fused_passes()),
            Decompose(),
            SinkTransposes(),
            RefuseProducts(target_name),
            *for_both(lambda side: side.layout_passes()),
            HoistWeights(),
            DeriveBind(),
            RefuseOps(target_name),
            SaveCopies(),
            OutlineCustom(),
            FormKernels(),
            LowerToLinalg(),
            RefuseKernels(target_name),
        ],
        "plan": [InsertTransfers(), OverlapCollectives(), PlanMemory(backend.chip().alignment)],
    }
    own = backend.stages()
    if taken := [name for name in (*own, backend.listing_stage) if name in shared]:
        raise CompileError(f"the backend {target_name} may not call a stage of its own {taken[0]}")
    pipeline = Pipeline({**shared, **own})
    backend.edit_pipeline(pipeline)
    return pipeline.stages


def _precision_passes(recipe: Recipe | None) -> list[Pass]:
    if recipe is None:
        return []
    if recipe.name not in SCHEMES and not recipe.overrides:
        return [SetPrecision(recipe.wide)]
    # Weights are quantized from their own values, and not from those of the wide precision.
    narrowing = [SetPrecision(recipe.wide)] if recipe.wide != "f32" else []
    return [SetPrecision("f32"), Quantize(recipe.name, recipe.overrides), *narrowing]


def _attention_passes(recipe: Recipe | None) -> list[Pass]:
    return [QuantizeAttention()] if recipe and recipe.attention else []


def emit(
    program: Program,
    target: str,
    stage: str,
    *,
    precision: str | Recipe | None = None,
    progress: Progress | None = None,
    dump_dir: Folder | None = None,
    strict: bool = False,
    kernels: tuple[Kernel, ...] = (),
) -> str:
    """The text of a stage. The program is rewritten in place."""
    run = _Run(program, target, precision, progress, dump_dir, strict, kernels)
    is_listing = stage == run.target.listing_stage
    run.advance(stage, more_steps=int(is_listing))
    return run.listing() if is_listing else program.text()


def record_lowering(program: Program, target: str) -> bytes:
    """The section `inspection` that compiling would give. It needs no weights, and builds no code."""
    run = _Run(program, target, None, None, None, strict=False, kernels=())
    recorder = run.recorder = Recorder()
    run.advance(run.target.listing_stage, more_steps=0)
    recorder.add_listing(run.target.listing_stage, run.target.listing_suffix, run.listing())
    host = find_backend(run.target.fallback_target)
    if lowered := lower_for_host(program, host):
        recorder.add_listing(_FALLBACK, host.listing_suffix, host.listing(lowered))
    return recorder.finish(program)


def compile_program(
    program: Program,
    target: str,
    *,
    precision: str | Recipe | None = None,
    progress: Progress | None = None,
    dump_dir: Folder | None = None,
    strict: bool = False,
    kernels: tuple[Kernel, ...] = (),
    apply: Apply = _apply,
    inspected: bool = False,
) -> Contents:
    """The program is rewritten in place. `apply` runs each pass."""
    run = _Run(program, target, precision, progress, dump_dir, strict, kernels)
    run.recorder = Recorder() if inspected else None
    run.advance(run.target.listing_stage, more_steps=2 + bool(dump_dir), apply=apply)
    if dump_dir:
        run.listing()
    binary, sections = run.binary(), run.fallback_sections()
    run.announce("prepare-weights")
    weights = prepare_weights(program)
    names = [weight.name for weight in weights]
    plan, recipe = build_binding(program, build_plan(program, target, binary, names), names)
    sections["summary"] = json.dumps(summary.summarize(program)).encode()
    if run.recorder:
        sections[inspection.SECTION] = run.recorder.finish(program)
    if recipe.parameters:
        sections[binding.SECTION] = binding.encode_binding(recipe)
    if settings := generation.Generation.of(program):
        sections[generation.SECTION] = settings.encode()
    if signature := program.get("oar.signature"):
        sections["signature"] = signature.encode()
    return Contents(plan, binary.code, weights, sections)


class _Run:
    """Takes a program from the stage that it names to another."""

    def __init__(
        self,
        program: Program,
        target: str,
        precision: str | Recipe | None,
        progress: Progress | None,
        dump_dir: Folder | None,
        strict: bool,
        kernels: tuple[Kernel, ...],
    ) -> None:
        self.target = check_target(target)
        self._target_name, self._recipe = target, check_precision(precision)
        if self._recipe is None and program.get("oar.stage", "import") == "import":
            self._recipe = check_precision(program.get(DEFAULT_PRECISION))
        self._program, self._progress = program, progress
        self._folder = Path(dump_dir) if dump_dir else None
        self._strict, self._stages = strict, stages_of(target)
        self._kernels = kernels
        self._done = self._total = 0
        self.recorder: Recorder | None = None

    def advance(self, last: str, more_steps: int, apply: Apply = _apply) -> None:
        program, order = self._program, self._stages.index
        first = self._first_stage(last)
        passes = passes_by_stage(self._target_name, self._recipe, self._kernels)
        todo = [stage for stage in passes if order(first) < order(stage) <= order(last)]
        self._total = more_steps + sum(len(passes[stage]) for stage in todo)

        self._dump_weights()
        self._dump(f"{order(first)}-{first}.mlir", program.text)
        if self.recorder:
            self.recorder.begin(program, first)
        for stage in todo:
            for step in passes[stage]:
                if self.recorder:
                    self.recorder.before_pass(program, step.name)
                self.announce(step.name)
                apply(step, program)
            program.set("oar.stage", stage)
            if stage == "graph":
                summary.record_graph(program)
                if self._recipe is not None:
                    program.set("oar.precision", self._recipe.name)
            else:
                program.set("oar.target", self._target_name)
            self._dump(f"{order(stage)}-{stage}.mlir", program.text)
            if self.recorder:
                self.recorder.after_stage(program, stage)
            self._refuse_fallbacks()
        self._refuse_fallbacks()

    def _refuse_fallbacks(self) -> None:
        if self._strict and (fallbacks := summary.fallbacks_of(self._program)):
            report = report_fallbacks(self._target_name, fallbacks)
            raise CompileError(f"strict allows no fall-back, but {report}")

    def _first_stage(self, last: str) -> str:
        program, target = self._program, self._target_name
        if last not in self._stages:
            raise CompileError(
                f"{target} has no stage {last!r}; choose from {', '.join(self._stages)}"
            )
        if program.get("oar.target", target) != target:
            raise CompileError(
                f"the module was lowered for the target {program.get('oar.target')}, not {target}; "
                "name that target, or start from the stage graph"
            )
        stage: str = program.get("oar.stage", "import")
        if stage not in self._stages[:-1]:
            raise CompileError(f"the module names an unknown stage, {stage!r}")
        if self._stages.index(stage) > self._stages.index(last):
            raise CompileError(f"the module is at the stage {stage}, which comes after {last}")
        if stage != "import" and self._kernels:
            raise CompileError(
                f"the kernels of a module at the stage {stage} are settled; "
                "start from the stage import to bind others"
            )
        if stage != "import" and self._recipe not in (
            None,
            check_precision(program.get("oar.precision")),
        ):
            raise CompileError(
                f"the precision of a module at the stage {stage} is settled; "
                "start from the stage import to choose another"
            )
        return stage

    def announce(self, label: str) -> None:
        if self._progress is not None:
            self._progress(label, self._done, self._total)
        self._done += 1

    def listing(self) -> str:
        stage = self.target.listing_stage
        self.announce(stage)
        text = self.target.listing(self._program)
        self._dump(f"{self._stages.index(stage)}-{stage}{self.target.listing_suffix}", lambda: text)
        return text

    def binary(self) -> Binary:
        self.announce("generate-code")
        binary = self.target.binary(self._program)
        self._record_listing(self.target.listing_stage, self.target, self._program, binary)
        if self._folder is not None:
            for name, data in binary.files.items():
                self._write(name, functools.partial(Path.write_bytes, data=data))
        return binary

    def fallback_sections(self) -> dict[str, bytes]:
        host = find_backend(self.target.fallback_target)
        if (lowered := lower_for_host(self._program, host)) is None:
            return {}
        self._dump(f"{_FALLBACK}{host.listing_suffix}", lambda: host.listing(lowered))
        binary, first = host.binary(lowered), len(kernel_symbols(self._program, on_host=False))
        self._record_listing(_FALLBACK, host, lowered, binary)
        return fallback_sections(first, binary.architecture, binary.features, binary.code)

    def _record_listing(self, name: str, side: Backend, program: Program, binary: Binary) -> None:
        if self.recorder:
            text = side.listing(program) if binary.listing is None else binary.listing
            self.recorder.add_listing(name, side.listing_suffix, text)

    def _dump(self, name: str, text: Callable[[], str]) -> None:
        if self._folder is not None:
            self._write(name, lambda path: path.write_text(text(), encoding="utf-8"))

    def _dump_weights(self) -> None:
        if self._folder is not None and self._program.weights:
            arrays = {name: np.asarray(a, order="C") for name, a in self._program.weights.items()}
            self._write(_WEIGHTS_FILE, lambda path: safetensors.numpy.save_file(arrays, path))
            self._program.set("oar.weights", _WEIGHTS_FILE)
            set_or_clear(self._program, CHECKPOINT, None)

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
