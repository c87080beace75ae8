"""What the parsers of all commands are made with."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable

Check = Callable[[argparse.ArgumentParser, argparse.Namespace], None]


class Commands:
    """The commands of `oarlock`, or the actions of one of them."""

    def __init__(self, parser: argparse.ArgumentParser, kind: str, required: bool = True) -> None:
        self._parsers = parser.add_subparsers(
            dest=kind, metavar=kind.upper(), title=f"{kind}s", required=required
        )

    @property
    def names(self) -> list[str]:
        return list(self._parsers.choices)

    def add(self, name: str, summary: str, check: Check | None = None) -> argparse.ArgumentParser:
        """`check` refuses options that do not go together. The parsed options have it, bound."""
        description = f"{summary[0].upper()}{summary[1:]}."
        # An abbreviation would stop working when a later release adds an option.
        parser = self._parsers.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        if check:
            parser.set_defaults(check=functools.partial(check, parser))
        return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 0 or more")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
