"""`oarlock compile`."""

from __future__ import annotations

import argparse
import sys
import time

from oarlock.api import check_choices, compile_source, public_errors
from oarlock.cli.destinations import check_output_file, create_folder
from oarlock.cli.formatting import format_bytes
from oarlock.cli.progress import ProgressBar
from oarlock.request import Examples, Trust
from oarlock.sources import Source, import_model
from oarlock.weights import checked_weights
from oarlock_compiler import pipeline
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.generation import limit_length


def execute(options: argparse.Namespace) -> None:
    with public_errors():
        check_choices(options.target, options.precision, builds_code=not options.emit)
        if options.output:
            check_output_file(options.output, options.model)
        if options.dump_dir:
            create_folder(options.dump_dir)
        if options.emit:
            _emit(options)
        else:
            _compile(options)


def _import(options: argparse.Namespace, bar: ProgressBar) -> Source:
    trust = Trust(options.trust_remote_code, options.allow_pickle)
    weights = checked_weights(options.weights)
    source = import_model(options.model, Examples(), trust, weights, bar.frontend_step)
    if options.max_length is not None:
        limit_length(source.program, options.max_length)
    return source


def _emit(options: argparse.Namespace) -> None:
    with ProgressBar() as bar:
        text = pipeline.emit(
            _import(options, bar).program,
            options.target,
            options.emit,
            precision=options.precision,
            progress=bar.compiler_pass,
            dump_dir=options.dump_dir,
        )
    if options.output:
        with replace_atomically(options.output) as file:
            file.write(text.encode())
    else:
        sys.stdout.write(text)


def _compile(options: argparse.Namespace) -> None:
    start = time.monotonic()
    with ProgressBar() as bar:
        source = _import(options, bar)
        artifact = compile_source(
            source, options.target, options.precision, bar.compiler_pass, options.dump_dir
        )
        bar.compiler_pass("writing", 1, 1)
        artifact.save(options.output)
    size = format_bytes(options.output.stat().st_size)
    kernels = artifact.summary()["kernels"]
    print(f"Wrote {options.output}: {size}, {kernels} kernels, in {time.monotonic() - start:.1f} s")
