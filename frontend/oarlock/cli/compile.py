"""`oarlock compile`."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

from oarlock.api import Artifact, check_choices, compile_source, public_errors
from oarlock.calibration.calibrate import Calibration
from oarlock.cli.compilation import import_source, kernels_of, recipe_of
from oarlock.cli.destinations import check_output_file, create_folder
from oarlock.cli.formatting import format_bytes, indented
from oarlock.cli.layers import calibration_lines, recipe_lines
from oarlock.cli.meshes import collective_lines, mesh_line, plan_lines, prediction_lines
from oarlock.cli.progress import ProgressBar
from oarlock.inspection.schedule import schedule_lines
from oarlock.inspection.variants import memory_lines
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.driver import pipeline
from oarlock_compiler.fallback.wording import report_fallbacks
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.passes.sharding.request import ShardingRequest, plan_path
from oarlock_runtime import Error


def execute(options: argparse.Namespace) -> None:
    with public_errors():
        recipe = check_choices(options.target, recipe_of(options), builds_code=not options.emit)
        calibration = Calibration.checked(
            options.calibrate, options.max_error, recipe, options.weights
        )
        pipelining = Pipelining.checked(
            options.schedule, options.micro_batches, options.chunks, options.stage_starts
        )
        request = ShardingRequest.checked(
            options.mesh, options.sharding, options.memory_limit, options.plan_sizes, pipelining
        )
        if options.output:
            check_output_file(options.output, options.model)
            check_output_file(options.output, options.kernels or options.model)
            check_output_file(options.output, plan_path(options.sharding) or options.model)
        if options.save_plan:
            _check_plan_file(options.save_plan, options, request)
        if options.dump_dir:
            create_folder(options.dump_dir)
        if options.emit:
            _emit(options, recipe, request)
        else:
            _compile(options, recipe, calibration, request)


def _check_plan_file(
    path: Path, options: argparse.Namespace, request: ShardingRequest | None
) -> None:
    if request is None or not request.may_have_plan:
        raise Error("--save-plan needs a mesh, and --sharding auto")
    if os.path.realpath(path) == os.path.realpath(options.output):
        raise Error(f"cannot write the plan to {path}: the artifact goes there")
    check_output_file(path, options.model)
    check_output_file(path, plan_path(options.sharding) or options.model)


def _save_plan(artifact: Artifact, options: argparse.Namespace, request: ShardingRequest) -> None:
    """Unasked, only a new plan is saved, and never in the place of the one that was given."""
    path = options.save_plan or options.output.parent / f"{options.output.stem}.plan.json"
    given = plan_path(options.sharding)
    if not options.save_plan and request.plan and not request.names_auto:
        return
    if given and path.exists() and path.samefile(given):
        print(f"Left {path} as it is; --save-plan names another file for the new plan")
    else:
        artifact.save_plan(path)
        print(f"Wrote {path}; edit it, and give it as --sharding")


def _emit(
    options: argparse.Namespace, recipe: Recipe | None, request: ShardingRequest | None
) -> None:
    kernels = kernels_of(options)
    with ProgressBar() as bar:
        program = import_source(options, bar).program
        if request is not None:
            request.record(program)
        text = pipeline.emit(
            program,
            options.target,
            options.emit,
            precision=recipe,
            progress=bar.compiler_pass,
            dump_dir=options.dump_dir,
            strict=options.strict,
            kernels=kernels,
        )
    if options.output:
        with replace_atomically(options.output) as file:
            file.write(text.encode())
    else:
        sys.stdout.write(text)


def _compile(
    options: argparse.Namespace,
    recipe: Recipe | None,
    calibration: Calibration | None,
    request: ShardingRequest | None,
) -> None:
    start, kernels = time.monotonic(), kernels_of(options)
    with ProgressBar() as bar:
        source = import_source(options, bar)
        artifact = compile_source(
            source,
            options.target,
            recipe,
            bar.compiler_pass,
            options.dump_dir,
            calibration,
            request,
            options.strict,
            kernels,
            options.inspection,
        )
        bar.compiler_pass("writing", 1, 1)
        artifact.save(options.output)
    size = format_bytes(options.output.stat().st_size)
    summary = artifact.summary()
    count = summary["kernels"]
    print(f"Wrote {options.output}: {size}, {count} kernels, in {time.monotonic() - start:.1f} s")
    if summary["fallbacks"]:
        print(report_fallbacks(options.target, summary["fallbacks"]), file=sys.stderr)
    if summary["layers"] is not None:
        found = ", ".join(recipe_lines(summary["layers"]))
        print(f"Layers: {found or 'none to quantize, as no matmul has a constant matrix'}")
    if summary["mesh"]:
        print(f"Mesh: {mesh_line(summary)}; {'; '.join(collective_lines(summary['collectives']))}")
    if summary["pipeline"]:
        print("Pipeline:", "\n  ".join(schedule_lines(summary["pipeline"])))
    if summary["plan"]:
        print("\n".join(["Plan:", *indented(plan_lines(summary["plan"]))]))
    if summary["memory"]:
        print("Memory:", "\n  ".join(memory_lines(summary["memory"])))
    if summary["prediction"]:
        print("Predicted:", "\n  ".join(prediction_lines(summary["prediction"])))
    if request and (summary["plan"] or options.save_plan):
        _save_plan(artifact, options, request)
    if calibration:
        print("\n".join(calibration_lines(summary["calibration"])))
