"""The options of `oarlock inspect`."""

from __future__ import annotations

import argparse
from pathlib import Path

from oarlock.cli.argument_parsing import Commands


def add_inspect(commands: Commands) -> None:
    parser = commands.add("inspect", "describe an artifact or a stage's IR", _check_inspect_options)
    parser.add_argument("file", metavar="FILE", type=Path, help="an artifact or a .mlir file")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--json", action="store_true", help="print the whole summary, as JSON")
    view.add_argument("--stage", help="print a stage's IR or code, such as graph or assembly")
    view.add_argument("--diff", metavar="PASS", help="show what a pass changed")
    view.add_argument(
        "--remarks", action="store_true", help="say why the passes decided as they did"
    )
    view.add_argument("--html", metavar="FILE", type=Path, help="write a page that shows it all")
    parser.add_argument(
        "--layer",
        metavar="NAME",
        help="follow a module down to its kernels' code, or narrow --stage, --diff or --remarks",
    )
    parser.add_argument(
        "--profile", metavar="FILE", type=Path, help="with --html, a trace from bench --trace"
    )
    parser.add_argument(
        "--target", help="what to lower a .mlir file for (default: its own, or cpu)"
    )


def _check_inspect_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.profile and not options.html:
        parser.error("--profile needs --html; oarlock bench --profile prints one")
    if options.layer is not None and (options.json or options.html):
        parser.error(f"--layer does not go with --{'json' if options.json else 'html'}")
    if options.target is not None and options.file.suffix != ".mlir":
        parser.error("--target is for a .mlir file; an artifact has its own")
