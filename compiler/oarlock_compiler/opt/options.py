"""The options of `oarlock opt`. They are spelled as `mlir-opt` spells them."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import oarlock_compiler.driver.pass_order  # noqa: F401  Importing a pass lists it in PASSES.
from oarlock_compiler.backend.registry import import_backends
from oarlock_compiler.opt.pipelines import make_pass, parse_pipeline
from oarlock_compiler.passes.base import PASSES, Pass
from oarlock_dialects.errors import CompileError

SEPARATOR = "// -----"
_SWITCHES = {
    "--split-input-file": f"treat the parts between '{SEPARATOR}' lines as separate files",
    "--verify-diagnostics": "compare errors and remarks with the file's 'expected-' comments",
    "--allow-unregistered-dialect": "accept ops of unknown dialects, in the generic form",
    "--mlir-print-debuginfo": "print each op's source location",
    "--mlir-print-op-generic": "print ops in the generic form",
    "--mlir-print-ir-before-all": "print the IR before each pass, to standard error",
    "--mlir-print-ir-after-all": "and after each",
    "--mlir-print-ir-after-change": "but only after those that change it",
    "--mlir-print-ir-after-failure": "or only after one that fails",
    "--mlir-timing": "report the time of each pass, to standard error",
}


def parse_options(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    unusable = import_backends()
    parser = _parser(unusable)
    # LLVM's tools take one dash or two.
    words = [re.sub(r"^-(?=[a-z][\w-])", "--", word) for word in argv]
    options, flags = parser.parse_known_args(words)
    if strays := [flag for flag in flags if not flag.startswith("--")]:
        parser.error(f"unexpected argument {strays[0]!r}")
    if flags and options.pass_pipeline is not None:
        parser.error(f"--pass-pipeline does not go with single passes, such as {flags[0]}")
    try:
        passes = (
            [make_pass(*flag[2:].partition("=")[::2]) for flag in flags]
            if options.pass_pipeline is None
            else parse_pipeline(options.pass_pipeline)
        )
    except CompileError as error:
        parser.exit(2, "\n".join([f"oarlock opt: error: {error}", *unusable, ""]))
    for name in (*options.mlir_print_ir_before, *options.mlir_print_ir_after):
        if name not in map(str, passes):
            parser.error(f"there is no pass {name} in the pipeline to print the IR around")
    return options, passes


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
    parser.add_argument("-o", dest="output", metavar="FILE", type=Path, help="write the IR here")
    parser.add_argument(
        "-p",
        "--pass-pipeline",
        metavar="TEXT",
        help="the passes, as in 'builtin.module(simplify, func.func(cse), quantize{recipe=fp8})'",
    )
    for flag, meaning in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    for when in ("before", "after"):
        parser.add_argument(
            f"--mlir-print-ir-{when}",
            metavar="PASSES",
            type=lambda names: names.split(","),
            action="extend",
            default=[],
            help=f"print the IR {when} these passes",
        )
    return parser


def _first_line(kind: type[Pass]) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]
