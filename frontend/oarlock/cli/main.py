"""Parses the command line, runs the command, and turns its refusal into an exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

from oarlock.cli.arguments import parse_arguments
from oarlock.cli.stopping import SIGNALLED

_REFUSED = 1


def main(argv: Sequence[str] | None = None, report: Callable[[str], None] | None = None) -> int:
    """`report` receives a refusal's message, which is otherwise printed."""

    def refuse(message: str) -> int:
        (report or _print_error)(message)
        return _REFUSED

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _dispatch(list(sys.argv[1:] if argv is None else argv), refuse)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return SIGNALLED + signal.SIGPIPE
    except MemoryError:
        return refuse("out of memory")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return refuse(f"{where}{error.strerror or error}")
    return status


def _dispatch(argv: list[str], refuse: Callable[[str], int]) -> int:
    # Nothing heavy is imported until the arguments are known to be right.
    options = parse_arguments(argv)
    from oarlock.cli.ranks import execute_on_ranks
    from oarlock_runtime import Error

    command = importlib.import_module(f"oarlock.cli.{options.command}")
    try:
        if options.command == "train" and options.restarts and not options.heartbeat:
            from oarlock.cli.restarts import train_with_restarts

            status: int | None = train_with_restarts(options, argv)
        elif "artifact" in options and not getattr(options, "gemms", False):
            status = execute_on_ranks(command.execute, options, argv)
        else:
            with _guarding_ir(options):
                status = command.execute(options)
    except Error as error:
        return refuse(str(error))
    return status or 0


@contextlib.contextmanager
def _guarding_ir(options: argparse.Namespace) -> Iterator[None]:
    file = str(getattr(options, "model", None) or getattr(options, "file", ""))
    with contextlib.ExitStack() as guards:
        if file.endswith(".mlir"):
            from oarlock.importing.sources import blaming_ir
            from oarlock_compiler.driver.edited_ir import exiting_on_crash

            guards.enter_context(blaming_ir(file))
            # A crash in a kernel that `verify` runs would not be MLIR's.
            if options.command != "verify":
                guards.enter_context(exiting_on_crash(file))
        yield


def _print_error(message: str) -> None:
    from oarlock_runtime import _native

    if not _native.leave_to_first_rank(message.encode(errors="replace")):
        print(f"error: {message}", file=sys.stderr)


def _show_warning(message: Warning | str, *details: object, **named_details: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _discard_output() -> None:
    """Python flushes standard output once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
