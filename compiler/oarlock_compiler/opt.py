"""`oarlock opt`: runs passes on IR and prints the result."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from mlir import ir

import oarlock_compiler.pipeline  # noqa: F401  Importing a pass lists it in PASSES.
from oarlock_compiler.backend.registry import import_backends
from oarlock_compiler.expectations import Diagnostic, unmet_expectations
from oarlock_compiler.passes.base import PASSES, Pass, run_upstream
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program

_SEPARATOR = "// -----"


@dataclasses.dataclass(frozen=True)
class _Upstream(Pass):
    flag: str
    options: str

    def __str__(self) -> str:
        return self.flag

    def run(self, program: Program) -> None:
        pipeline = f"{self.flag}{{{self.options}}}" if self.options else self.flag
        try:
            run_upstream(pipeline, program.module.operation)
        except ValueError:
            raise CompileError(
                f"--{self.flag} is not a pass of Oarlock or MLIR, or its options are wrong"
            ) from None


def main(argv: Sequence[str]) -> int:
    unusable = import_backends()
    parser = _parser(unusable)
    arguments, flags = parser.parse_known_args(argv)
    passes = [_make_pass(flag, parser.error) for flag in flags]
    try:
        text = (
            sys.stdin.read()
            if arguments.file == "-"
            else Path(arguments.file).read_text("utf-8-sig")
        )
    except (OSError, UnicodeDecodeError) as error:
        print(f"oarlock opt: cannot read {arguments.file}: {error}", file=sys.stderr)
        return 1

    failed = False
    first_line = 1
    for number, piece in enumerate(
        text.split(_SEPARATOR) if arguments.split_input_file else [text]
    ):
        # Blank lines keep the line numbers those of the file.
        padded = "\n" * (first_line - 1) + piece
        first_line += piece.count("\n")
        output, diagnostics = _process(padded, passes, arguments.print_locations)
        if arguments.verify_diagnostics:
            diagnostics = unmet_expectations(padded, diagnostics)
        for diagnostic in diagnostics:
            place = f"{arguments.file}:{diagnostic.line}" if diagnostic.line else arguments.file
            print(f"{place}: error: {diagnostic.message}", file=sys.stderr)
        failed |= bool(diagnostics)
        print(f"{_SEPARATOR}\n" * bool(number) + output, end="")
    return int(failed)


def _parser(unusable: Sequence[str]) -> argparse.ArgumentParser:
    listed = (f"  --{name:<20}{_first_line(kind)}" for name, kind in sorted(PASSES.items()))
    parser = argparse.ArgumentParser(
        prog="oarlock opt",
        usage="%(prog)s [FILE] [--PASS[='OPTION=VALUE ...']]... [options]",
        description="Runs passes on IR, in the order given, and prints the result.",
        epilog="passes (MLIR's own, such as --cse, work too):\n" + "\n".join([*listed, *unusable]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "file", nargs="?", default="-", help="a .mlir file; standard input if left out"
    )
    for flag, meaning in {
        "--print-locations": "print each op's source location",
        "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines as separate files",
        "--verify-diagnostics": "compare errors with the file's 'expected-error' comments",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser


def _first_line(kind: type[Pass]) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]


def _make_pass(flag: str, refuse: Callable[[str], NoReturn]) -> Pass:
    if not flag.startswith("--"):
        refuse(f"unexpected argument {flag!r}")
    name, _, options = flag[2:].partition("=")
    if name not in PASSES:
        return _Upstream(name, options)
    defaults = {field.name.replace("_", "-"): field for field in dataclasses.fields(PASSES[name])}
    values = {}
    for option in options.split():
        key, _, value = option.partition("=")
        if key not in defaults:
            refuse(f"--{name} has no option {key!r}; it has: {', '.join(defaults) or 'none'}")
        if isinstance(defaults[key].default, int) and not value.isdecimal():
            refuse(f"the option {key} of --{name} needs a number, not {value!r}")
        values[defaults[key].name] = int(value) if isinstance(defaults[key].default, int) else value
    try:
        return PASSES[name](**values)
    except CompileError as error:
        refuse(f"--{name}: {error}")


def _process(text: str, passes: Sequence[Pass], locations: bool) -> tuple[str, list[Diagnostic]]:
    try:
        program = Program(ir.Module.parse(text, CONTEXT))
    except ir.MLIRError as error:
        return "", [
            Diagnostic(Source.of(d.location).line, d.message) for d in error.error_diagnostics
        ]
    try:
        for step in passes:
            step.apply(program)
    except CompileError as error:
        return "", [Diagnostic(None, str(error))]
    return program.text(locations), []
