"""The way from an imported program to an artifact, as named stages."""

from __future__ import annotations

import json
from collections.abc import Callable

from oarlock_compiler import inspection
from oarlock_compiler.artifact import binding
from oarlock_compiler.artifact.fallback import fallback_sections
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.backend import Backend, Binary
from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.contents import pipeline_positions, summary, variants
from oarlock_compiler.contents.binding_builder import build_binding
from oarlock_compiler.contents.plan_builder import build_plan, kernel_symbols
from oarlock_compiler.contents.stored_weights import prepare_weights
from oarlock_compiler.custom.kernel import Kernel
from oarlock_compiler.driver.dump_folder import DumpFolder, Folder
from oarlock_compiler.driver.pass_order import passes_by_stage, stages_of
from oarlock_compiler.fallback.host_code import lower_for_host
from oarlock_compiler.fallback.wording import report_fallbacks
from oarlock_compiler.features import corruption, generation, training
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.recipes import DEFAULT_PRECISION, Recipe, check_precision
from oarlock_compiler.inspection.recorder import Recorder
from oarlock_compiler.passes.base import Pass
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

# What the listing of the kernels that run on the CPU is called.
_FALLBACK = "fallback"

# Called before each step with its name, the number of steps done, and the number in all.
Progress = Callable[[str, int, int], None]
Apply = Callable[[Pass, Program], None]


def _apply(step: Pass, program: Program) -> None:
    step.apply(program)


def check_target(name: str) -> Backend:
    return find_backend(name)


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
    """The section `inspection` that compiling gives. It needs no weights, and builds no code."""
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
    if pipelining := Pipelining.of(program):
        plan = pipeline_positions.with_common_names(plan)
        sections[pipeline_positions.SECTION] = pipeline_positions.encode_positions(
            program, pipelining
        )
    if choices := variants.encode_variants(program, plan):
        sections[variants.SECTION] = choices
    sections["summary"] = json.dumps(summary.summarize(program)).encode()
    if run.recorder:
        sections[inspection.SECTION] = run.recorder.finish(program)
    if recipe.parameters:
        sections[binding.SECTION] = binding.encode_binding(recipe)
    if settings := generation.Generation.of(program):
        sections[generation.SECTION] = settings.encode()
    if step := training.Training.of(program):
        sections[training.SECTION] = step.encode(program)
    if period := corruption.period_of(program):
        sections[corruption.SECTION] = corruption.encode_section(period)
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
        self._folder = DumpFolder(dump_dir)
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

        self._folder.keep_weights(program)
        self._folder.keep_text(f"{order(first)}-{first}.mlir", program.text)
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
            self._folder.keep_text(f"{order(stage)}-{stage}.mlir", program.text)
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
        self._folder.keep_text(
            f"{self._stages.index(stage)}-{stage}{self.target.listing_suffix}", lambda: text
        )
        return text

    def binary(self) -> Binary:
        self.announce("generate-code")
        binary = self.target.binary(self._program)
        self._record_listing(self.target.listing_stage, self.target, self._program, binary)
        self._folder.keep_files(binary.files)
        return binary

    def fallback_sections(self) -> dict[str, bytes]:
        host = find_backend(self.target.fallback_target)
        if (lowered := lower_for_host(self._program, host)) is None:
            return {}
        self._folder.keep_text(f"{_FALLBACK}{host.listing_suffix}", lambda: host.listing(lowered))
        binary, first = host.binary(lowered), len(kernel_symbols(self._program, on_host=False))
        self._record_listing(_FALLBACK, host, lowered, binary)
        return fallback_sections(first, binary.architecture, binary.features, binary.code)

    def _record_listing(self, name: str, side: Backend, program: Program, binary: Binary) -> None:
        if self.recorder:
            text = side.listing(program) if binary.listing is None else binary.listing
            self.recorder.add_listing(name, side.listing_suffix, text)
