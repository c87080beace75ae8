"""`oarlock backend test`."""

from __future__ import annotations

import argparse
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence

from tqdm import tqdm

from oarlock.cli.destinations import check_output_file
from oarlock.cli.formatting import format_table
from oarlock.conformance import reports, suite
from oarlock.conformance.health import examine
from oarlock.conformance.outcomes import Outcome, Status, Subject
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.backend.registry import installed_backends
from oarlock_runtime import Error

_MOST_PROCESSES = 8


def execute(options: argparse.Namespace) -> int:
    if options.name.partition(":")[0] not in installed_backends():
        raise Error(
            f"no backend {options.name!r} is installed; there are {', '.join(installed_backends())}"
        )
    names = suite.select(options.only)
    if options.list:
        print("\n".join(names))
        return 0
    if options.junit:
        check_output_file(options.junit, "")
    subject, start = Subject(options.name, options.device), time.monotonic()
    outcomes = _run(subject, names, options)
    seconds = time.monotonic() - start
    if options.junit:
        with replace_atomically(options.junit) as file:
            file.write(reports.junit_xml(subject, outcomes, seconds))
    print("\n".join(_summarize(subject, outcomes, seconds)))
    return int(any(outcome.status == Status.FAILED for outcome in outcomes))


def _run(subject: Subject, names: Sequence[str], options: argparse.Namespace) -> list[Outcome]:
    processes = options.jobs or min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    # Workers are forked, so this process must have no thread that could hold a lock.
    tqdm.monitor_interval = 0
    with tqdm(total=len(names), disable=None, leave=False, unit="case") as bar:

        def report(outcome: Outcome) -> None:
            bar.update()
            if outcome.status == Status.FAILED:
                details = textwrap.indent(reports.describe_failure(subject, outcome), "  ")
                bar.write(f"FAILED {outcome.name}\n{details}", sys.stdout)
            elif options.verbose:
                reason = f": {reports.printable(outcome.message)}" if outcome.message else ""
                bar.write(f"{outcome.status} {outcome.name}{reason}", sys.stdout)
            sys.stdout.flush()

        (health,) = examine([subject], processes, options.timeout)
        for verb, obstacle in (("compile", health.cannot_compile), ("run", health.cannot_run)):
            if obstacle is not None:
                report(setup := Outcome(reports.SETUP, Status.FAILED, f"cannot {verb}: {obstacle}"))
                return [setup]
        return suite.Suite(subject, report, options.exit_first).run(
            names, processes, options.timeout
        )


def _summarize(subject: Subject, outcomes: Sequence[Outcome], seconds: float) -> list[str]:
    counts = Counter((suite.group_of(outcome.name), outcome.status) for outcome in outcomes)
    groups = dict.fromkeys(group for group, _ in counts)
    rows = [[group, *(str(counts[group, status]) for status in Status)] for group in groups]
    totals = Counter(outcome.status for outcome in outcomes)
    total = ", ".join(f"{totals[status]} {status}" for status in Status)
    table = format_table([["group", *Status], *rows], right=(1, 2, 3))
    return [*table, f"{subject.target}: {total} in {seconds:.1f} s"]
