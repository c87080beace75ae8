"""The actions of `oarlock backend`, and their options."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path


def add_backend_actions(parser: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return actions.add_parser(name, help=summary, description=description, allow_abbrev=False)

    def add_timeout(to: argparse.ArgumentParser, default: int) -> None:
        to.add_argument(
            "--timeout",
            metavar="SECONDS",
            type=positive,
            default=default,
            help=f"when a step of a backend counts as hung (default: {default})",
        )

    add_timeout(action("list", "show the installed backends, and why one is unusable"), 30)
    new = action("new", "write a backend's package into the folder NAME")
    new.add_argument("name", metavar="NAME", help="lower-case letters, digits and underscores")

    test = action("test", "run the conformance suite on a backend")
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
    add_timeout(test, 120)
