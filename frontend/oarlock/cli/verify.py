"""`oarlock verify`."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import textwrap
from pathlib import Path

from tqdm import tqdm

from oarlock.api import check_choices, compile_source, public_errors
from oarlock.calibration.calibrate import Calibration
from oarlock.cli.call import read_inputs
from oarlock.cli.compilation import import_source, kernels_of, recipe_of
from oarlock.cli.destinations import create_folder
from oarlock.cli.formatting import format_shape, format_table, indented
from oarlock.cli.progress import ProgressBar
from oarlock.files.assets import Assets, to_sections
from oarlock.files.npz import Arrays
from oarlock.importing.sources import Source
from oarlock.importing.witness_request import witnessing
from oarlock.verification import reproducers
from oarlock.verification.calls import plain_call, users_inputs
from oarlock.verification.findings import DivergenceError
from oarlock.verification.verifier import Verifier
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.parameters import WEIGHTLESS, set_or_clear
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects import operations, tensors
from oarlock_dialects.program import COMPLEX
from oarlock_runtime import Error

_NAME_WIDTH = 20
_DETAIL_WIDTH = 82


def execute(options: argparse.Namespace) -> int:
    if options.reproducer:
        reproducers.check_folder(options.reproducer)
    if options.dump_dir:
        create_folder(options.dump_dir)
    with public_errors():
        try:
            with ProgressBar() as bar:
                _verify(options, bar)
        except DivergenceError as found:
            _explain(found, options)
            return 1
    print("Nothing diverges.")
    return 0


def _verify(options: argparse.Namespace, bar: ProgressBar) -> None:
    recipe, kernels = check_choices(options.target, recipe_of(options)), kernels_of(options)
    calibration = Calibration.checked(options.calibrate, options.max_error, recipe, options.weights)
    pipelining = Pipelining.checked(
        options.schedule, options.micro_batches, options.chunks, options.stage_starts
    )
    request = ShardingRequest.checked(
        options.mesh, options.sharding, options.memory_limit, options.plan_sizes, pipelining
    )
    with witnessing() as witnesses:
        source = import_source(options, bar)
    program, is_ir = source.program, Path(options.model).suffix == ".mlir"
    if (request and request.pipelining) or Pipelining.of(program):
        raise Error("verify cannot interpret a pipeline's stages; leave its axis out of the mesh")
    if program.get(WEIGHTLESS):
        raise Error("a model cannot be verified without its weights")
    if program.get("oar.stage", "import") not in ("import", "graph"):
        raise Error("the module's kernels are formed; verify the stage import or graph")

    witness = witnesses[-1] if witnesses and not is_ir else None
    stored, expected = reproducers.stored_call(program, Path(options.model)) if is_ir else ({}, {})
    given = _given_inputs(options, source)
    if given or options.sizes:
        expected = {}
    else:
        given = witness.examples() if witness and options.model.endswith(".pt2") else stored
    call = plain_call(program, given, options.sizes or {})
    shown = [f"{name} {format_shape(call.inputs[name].shape)}" for name in users_inputs(program)]
    _report("inputs", (", ".join(shown) or "none") + (", made up" if shown and not given else ""))

    # What is checked is the pairs of reals that hold complex numbers.
    set_or_clear(program, COMPLEX, None)
    verifier = Verifier(call, _report, options.tolerance)
    verifier.start(program, witness, expected)
    if recipe and calibration and calibration.max_error:
        recipe = _calibrated(source, options.target, recipe, calibration)
    if request is not None:
        request.record(program)
    contents = pipeline.compile_program(
        program,
        options.target,
        precision=recipe,
        progress=bar.compiler_pass,
        dump_dir=options.dump_dir,
        strict=options.strict,
        kernels=kernels,
        apply=verifier.apply,
    )
    verifier.finish(program, contents)


def _given_inputs(options: argparse.Namespace, source: Source) -> Arrays:
    dtypes = {n: tensors.dtype(value).name for n, value in users_inputs(source.program).items()}
    return read_inputs(options, dtypes, Assets(to_sections(source.assets)))[0]


def _calibrated(source: Source, target: str, recipe: Recipe, calibration: Calibration) -> Recipe:
    report = compile_source(source, target, recipe, calibration=calibration).summary()[
        "calibration"
    ]
    overrides = {**dict(recipe.overrides), **report["overrides"]}
    return dataclasses.replace(recipe, overrides=overrides)


def _report(step: str, outcome: str) -> None:
    tqdm.write(f"{step:<{_NAME_WIDTH}} {outcome}")


def _explain(found: DivergenceError, options: argparse.Namespace) -> None:
    rows = [
        ("" if number else topic, line)
        for topic, text in found.details.items()
        for number, line in enumerate(textwrap.wrap(text, _DETAIL_WIDTH, break_on_hyphens=False))
    ]
    print("\n".join(["", found.headline, *indented(format_table(rows))]), flush=True)

    folder = options.reproducer or reproducers.unused_folder()
    reproducers.write_reproducer(found.excerpt, folder)
    file, count = (
        str(folder / reproducers.FILE),
        len(operations.body(found.excerpt.program.main()).operations) - 1,
    )
    flags = ["--target", options.target] if options.target != "cpu" else []
    flags += ["--kernels", str(options.kernels)] if options.kernels else []
    commands = [["oarlock", "verify", file, *flags]]
    commands += [["oarlock", "opt", file, found.flag]] if found.flag else []
    print(f"Wrote a reproducer of {count} op{'s' * (count != 1)}:")
    print("\n".join(indented(map(shlex.join, commands))))
