"""Runs a command on a sharded artifact: as a rank if a launcher has started it, or else on ranks
that it starts."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Callable, Sequence

from oarlock_runtime import _native
from oarlock_runtime._paths import encode_path

Command = Callable[[argparse.Namespace], int | None]


def execute_on_ranks(
    command: Command, options: argparse.Namespace, argv: Sequence[str]
) -> int | None:
    """The command finds its job in `options.job`, which is None for an artifact of one rank."""
    options.job = None
    options.timeout = options.timeout or _native.DEFAULT_TIMEOUT
    count = _native.count_ranks(encode_path(options.artifact, "path"))
    if count == 1:
        return command(options)
    if not _native.is_launched():
        from oarlock.cli.restarts import Heartbeat
        from oarlock.cli.supervisor import LostRankError, supervise

        try:
            return supervise(count, argv, options.timeout, stops_gently=options.command == "train")
        except LostRankError:
            # Even before the first step, that is worth a restart.
            Heartbeat(getattr(options, "heartbeat", None)).beat()
            raise

    # Joined first, so that whatever stops one rank reaches the others.
    options.job = _native.Job(options.timeout)
    if options.job.rank == 0:
        return command(options)
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        return command(options)


def is_first_rank(options: argparse.Namespace) -> bool:
    """Only that one writes files."""
    return options.job is None or options.job.rank == 0


def decide_together(options: argparse.Namespace, choice: bool) -> bool:
    """Rank 0's choice, for what depends on a clock."""
    return choice if options.job is None else bool(options.job.share(choice))
