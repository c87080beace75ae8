"""`oarlock backend list`."""

from __future__ import annotations

import argparse
import os
import textwrap

from oarlock.cli.formatting import format_bytes
from oarlock.conformance.health import Health, examine
from oarlock.conformance.outcomes import Subject
from oarlock.conformance.reports import printable
from oarlock_compiler.backend import Chip
from oarlock_compiler.backend.registry import installed_backends, package_of

_LABEL_WIDTH = 12


def execute(options: argparse.Namespace) -> None:
    backends = installed_backends()
    subjects = [Subject(name) for name in backends]
    reports = examine(subjects, len(os.sched_getaffinity(0)), options.timeout)
    blocks = [
        _describe(name, " and ".join(map(package_of, entries)), health)
        for (name, entries), health in zip(backends.items(), reports, strict=True)
    ]
    print(printable("\n\n".join(blocks)))


def _describe(name: str, package: str, health: Health) -> str:
    rows = {
        "package": package,
        "chip": health.chip and _describe_chip(health.chip),
        "library": health.library,
        "compiles": "yes" if health.cannot_compile is None else f"no: {health.cannot_compile}",
        "runs": "yes" if health.cannot_run is None else f"no: {health.cannot_run}",
    }
    lines = [
        f"  {label}".ljust(_LABEL_WIDTH) + textwrap.indent(text, " " * _LABEL_WIDTH).lstrip()
        for label, text in rows.items()
        if text
    ]
    return "\n".join([f"{name}: {health.summary}" if health.summary else name, *lines])


def _describe_chip(chip: Chip) -> str:
    dtypes = "every dtype" if chip.dtypes is None else ", ".join(sorted(map(str, chip.dtypes)))
    warps = [f"warps of {chip.warp_size}"] if chip.warp_size > 1 else []
    memories = [f"{format_bytes(size)} of {name}" for name, size in chip.memories.items()]
    return "; ".join([dtypes or "no dtype", *warps, *memories, f"{chip.alignment}-byte alignment"])
