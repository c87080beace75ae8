"""The actions of `oarlock backend`, and their options."""

from __future__ import annotations

import argparse
from pathlib import Path

from oarlock.cli.argument_parsing import Commands, positive


def add_backend(commands: Commands) -> None:
    actions = Commands(commands.add("backend", "list, start or test a chip's backend"), "action")
    _add_timeout(actions.add("list", "show the installed backends, and why one is unusable"), 30)
    new = actions.add("new", "write a backend's package into the folder NAME")
    new.add_argument("name", metavar="NAME", help="lower-case letters, digits and underscores")

    test = actions.add("test", "run the conformance suite on a backend")
    test.add_argument("name", metavar="NAME", help="a backend, or a variant such as simt:warp64")
    test.add_argument(
        "-k",
        "--only",
        metavar="PATTERN",
        action="append",
        default=[],
        help="a case's name or a part of names, such as abi/ or 'matmul*f32'; repeat it for more",
    )
    test.add_argument("--list", action="store_true", help="print the cases' names, and run none")
    test.add_argument("--junit", metavar="FILE", type=Path, help="write the results as JUnit XML")
    test.add_argument(
        "-v", "--verbose", action="store_true", help="print every case, and why one is unsupported"
    )
    test.add_argument(
        "-x", "--exit-first", action="store_true", help="start no more work after a failure"
    )
    test.add_argument(
        "--device", metavar="D", help="a numbered device, or a device library's path, to run on"
    )
    test.add_argument(
        "-j", "--jobs", metavar="N", type=positive, help="processes (default: one a core, up to 8)"
    )
    _add_timeout(test, 120)


def _add_timeout(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=default,
        help=f"when a step of a backend counts as hung (default: {default})",
    )
