"""`oarlock.compile` and the artifact that it returns."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from oarlock.calibration.calibrate import Calibration, compile_calibrated
from oarlock.files.assets import to_sections
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import Source, blaming_ir, import_model
from oarlock.importing.weight_origins import frozen_sections
from oarlock.importing.weights import checked_weights
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.custom.kernel import Kernel, checked_kernels
from oarlock_compiler.driver import pipeline
from oarlock_compiler.fallback.wording import report_fallbacks
from oarlock_compiler.features import corruption
from oarlock_compiler.features.generation import limit_length
from oarlock_compiler.features.optimizers import Optimizer
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.recipes import Recipe, check_precision
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.sharding.auto.plans import format_plan
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Error


class Artifact:
    """A compiled model, as `compile` returns it. Save it, then run it with `oarlock.load`."""

    def __init__(self, contents: Contents, /) -> None:
        if not isinstance(contents, Contents):
            raise Error("oarlock.compile makes an Artifact, and oarlock.load opens a saved one")
        self._contents = contents

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole file, or leaves `path` as it was."""
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise Error(f"an artifact is saved to a path, not to {path!r:.80}")
        try:
            write_artifact(self._contents, path)
        except OSError as error:
            raise Error(f"cannot write {os.fspath(path)}: {error.strerror}") from None

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan that `sharding="auto"` chose, to be edited and given as `sharding`."""
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise Error(f"a plan is saved to a path, not to {path!r:.80}")
        if (plan := self.summary()["plan"]) is None:
            raise Error('the artifact has no plan: compile it with a mesh and sharding="auto"')
        try:
            with replace_atomically(path) as file:
                file.write(f"{format_plan(plan)}\n".encode())
        except OSError as error:
            raise Error(f"cannot write {os.fspath(path)}: {error.strerror}") from None

    def summary(self) -> dict[str, Any]:
        """What `oarlock inspect --json` prints."""
        summary: dict[str, Any] = json.loads(self._contents.sections["summary"])
        return summary


def compile(
    model: object,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: str | os.PathLike[str] | Literal[False] | None = None,
    target: str = "cpu",
    precision: str | Recipe | None = None,
    mesh: Mapping[str, int] | None = None,
    sharding: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    optimizer: Optimizer | None = None,
    *,
    dropout: bool = True,
    memory_limit: int | str | None = None,
    plan_sizes: Mapping[str, int] | None = None,
    schedule: str | None = None,
    micro_batches: int | None = None,
    chunks: int | None = None,
    stage_starts: Sequence[str] | None = None,
    calibrate: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    max_error: float | None = None,
    max_length: int | None = None,
    detect_corruption: bool | int = False,
    strict: bool = False,
    kernels: Sequence[Kernel] = (),
    inspection: bool = True,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Artifact:
    """Compiles a model ahead of time.

    Args:
        model: A `torch.nn.Module`, an `ExportedProgram`, a function of Oarlock tensors, or the name
            of a Hub model, a model folder, a `.pt2` file or a `.mlir` file.
        args: Example inputs, as for `torch.export`. A Hub model or folder needs none.
        kwargs: Example inputs by keyword.
        dynamic_shapes: The sizes that may change from call to call, as for `torch.export`.
        weights: A safetensors file or folder to use instead of the model's own weights. `False`
            leaves them out of the artifact, for `oarlock.load` to bind.
        target: `cpu` for this machine, `cpu:x86-64-v3`, `cpu:x86-64-v4` or `cpu:aarch64`;
            `cuda:sm_80`, `cuda:sm_90`, `cuda:sm_100` or `cuda:sm_120`; or `simt`, `simt:sm_80`,
            `simt:sm_120` or `simt:warp64`, which run the CUDA source on the host; or the name of an
            installed backend.
        precision: `f32`, `tf32`, `bf16` or `f16`; a recipe, which is `fp8`, `fp8-tensor`,
            `fp8-delayed`, `mxfp8`, `nvfp4`, `int8`, `fp8-weights`, `int8-weights` or
            `nvfp4-weights`; or an
            `oarlock.Recipe`. `None` keeps a module's own dtypes, and computes a Hub model or
            folder in f32, or in `fp8` if its checkpoint is in that.
        mesh: Named axes of devices and their sizes, such as `{"dp": 2, "tp": 2}`.
        sharding: For `fnmatch` patterns over the names of inputs and weights, an entry for each
            dimension: `None`, a mesh axis or a tuple of axes. Or strategies, such as
            `"data,tensor"`; or `"auto"`; or the path of a `plan.json`. A mesh with no
            annotation at all means `"auto"`.
        optimizer: `oarlock.optim.AdamW(...)` or `SGD(...)`. The model must then return a loss, and
            each call of the artifact is one training step. A Hub model takes `labels`.
        dropout: `False` trains a PyTorch model without its dropout.
        memory_limit: The most bytes that each device holds. A string may have a unit, as in
            `"16GiB"`. A training step recomputes activations and offloads to the host to fit.
        plan_sizes: The dynamic sizes at which time and memory are predicted, such as
            `{"batch": 8}`. By default they are the examples.
        schedule: For the pipeline on the mesh axis `pp`: `gpipe`, `1f1b`, which is the default,
            `interleaved` or `zero-bubble`.
        micro_batches: How many parts the pipeline cuts the batch into. By default at most twice
            the size of its axis.
        chunks: The stages on each rank under `interleaved`, by default 2.
        stage_starts: The module that starts each stage but the first, such as
            `["model.layers.8"]`. By default the stages take about equal time.
        calibrate: A text file, a `.npz` file or a dict of arrays by input name. Each layer's error
            on it, and the model's, are then under `calibration` in the artifact's summary.
        max_error: Keep the most sensitive layers wide until the model's relative RMS error on
            `calibrate` is at most this.
        max_length: For a causal language model, the most tokens in a prompt and its continuation.
            It bounds the cache of `generate`, and is by default the model's own maximum.
        detect_corruption: Test one matmul in 16 in each call, or one in this many; and on a mesh
            the collectives and the replicas' weights. A mismatch raises `CorruptResultError` or
            `CorruptStateError`.
        strict: Refuse if the target does not take every op. Otherwise such ops run on the CPU,
            with a warning that lists them.
        kernels: Custom kernels, each an `oarlock.Kernel`. Every one must match in the model.
        inspection: Keep each pass's IR in the artifact, for `oarlock inspect`. It holds the paths
            of the model's Python files, and lines of them.
        trust_remote_code: Run the Python code that comes with a Hub model or folder.
        allow_pickle: Read pickled weights, which can run code.

    Raises:
        oarlock.Error: The model cannot be compiled. The message says why.
    """
    with public_errors(), blaming_ir(model):
        recipe = check_choices(target, precision)
        calibration = Calibration.checked(calibrate, max_error, recipe, weights)
        pipelining = Pipelining.checked(schedule, micro_batches, chunks, stage_starts)
        request = ShardingRequest.checked(mesh, sharding, memory_limit, plan_sizes, pipelining)
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise CompileError(f"max_length must be a positive integer, not {max_length!r:.80}")
        period = corruption.checked_period(detect_corruption)
        custom = checked_kernels(kernels)
        training = Training.checked(optimizer, dropout)
        examples = Examples.checked(args, kwargs, dynamic_shapes)
        trust = Trust(trust_remote_code, allow_pickle)
        source = import_model(model, examples, trust, checked_weights(weights), training=training)
        if max_length is not None:
            limit_length(source.program, max_length)
        corruption.record_period(source.program, period)
        artifact = compile_source(
            source,
            target,
            recipe,
            calibration=calibration,
            request=request,
            strict=strict,
            kernels=custom,
            inspection=inspection,
        )
    if fallbacks := artifact.summary()["fallbacks"]:
        warnings.warn(report_fallbacks(target, fallbacks), stacklevel=2)
    return artifact


def check_choices(target: object, precision: object, builds_code: bool = True) -> Recipe | None:
    """Before the model is loaded, which may take minutes."""
    if not isinstance(target, str):
        raise CompileError(f"target must be a string such as 'cpu', not {target!r:.80}")
    chosen = pipeline.check_target(target)
    if builds_code:
        chosen.require_tools()
    return check_precision(precision)


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    """The compiler does not import the runtime, so it has a refusal class of its own."""
    try:
        yield
    except CompileError as error:
        raise Error(str(error)) from error.__cause__


def compile_source(
    source: Source,
    target: str,
    precision: str | Recipe | None,
    progress: Callable[[str, int, int], None] | None = None,
    dump_dir: Path | None = None,
    calibration: Calibration | None = None,
    request: ShardingRequest | None = None,
    strict: bool = False,
    kernels: tuple[Kernel, ...] = (),
    inspection: bool = False,
) -> Artifact:
    """The step after importing, for the command line. It raises `CompileError`."""

    def build(program: Program, recipe: Recipe | None) -> Contents:
        if request is not None:
            request.record(program)
        return pipeline.compile_program(
            program,
            target,
            precision=recipe,
            progress=progress,
            dump_dir=dump_dir,
            strict=strict,
            kernels=kernels,
            inspected=inspection,
        )

    def announce(step: str) -> None:
        if progress:
            progress(step, 0, 1)

    recipe, added = check_precision(precision), to_sections(source.assets)
    if calibration is None:
        contents = build(source.program, recipe)
        added |= frozen_sections(source.program, contents)
    elif Training.of(source.program):
        raise CompileError("calibrate measures a model's outputs, so it takes no optimizer")
    elif kernels:
        raise CompileError("calibrate measures Oarlock's own kernels, so it takes no custom ones")
    else:
        contents, report = compile_calibrated(source, target, recipe, calibration, build, announce)
        summary = json.loads(contents.sections["summary"]) | {"calibration": report}
        added["summary"] = json.dumps(summary).encode()
    sections = {**contents.sections, **added}
    return Artifact(dataclasses.replace(contents, sections=sections))
