"""Whether a backend can compile, and whether its device can run, on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oarlock.conformance.abi.probes import find_library
from oarlock.conformance.outcomes import Subject
from oarlock.conformance.workers import Job, doing, run_jobs
from oarlock_compiler.backend import Backend, Chip
from oarlock_compiler.backend.registry import backend_class, find_backend
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error, _plugins


@dataclass
class Health:
    summary: str | None = None
    chip: Chip | None = None
    # None for a built-in device.
    library: str | None = None
    cannot_compile: str | None = None
    cannot_run: str | None = None


# A field of `Health`, and its value.
_Finding = tuple[str, object]


def examine(subjects: Sequence[Subject], processes: int, timeout: float) -> list[Health]:
    """The two halves have a process each, so that a fault in one does not hide the other."""
    reports = [Health() for _ in subjects]
    jobs = deque(
        Job(
            functools.partial(work, subject),
            functools.partial(_record, report),
            functools.partial(setattr, report, obstacle),
        )
        for subject, report in zip(subjects, reports, strict=True)
        for work, obstacle in ((_compiler, "cannot_compile"), (_device, "cannot_run"))
    )
    run_jobs(jobs, processes, timeout)
    return reports


def _record(report: Health, finding: _Finding) -> None:
    setattr(report, *finding)


def _compiler(subject: Subject) -> Iterator[_Finding]:
    doing("importing the backend")
    found = backend_class(subject.target.partition(":")[0])
    yield "summary", (inspect.getdoc(found) or "").partition("\n")[0]
    doing("describing the chip")
    backend = _instance(subject.target, found)
    chip = backend.chip()
    # Plain containers, which any process can receive.
    dtypes = None if chip.dtypes is None else tuple(chip.dtypes)
    yield "chip", dataclasses.replace(chip, dtypes=dtypes, memories=dict(chip.memories))
    doing("looking for the backend's tools")
    backend.require_tools()


def _instance(target: str, found: type[Backend]) -> Backend:
    try:
        return find_backend(target)
    except CompileError:
        if ":" in target or not found.example_variant:
            raise
        return found(found.example_variant)


def _device(subject: Subject) -> Iterator[_Finding]:
    if subject.device is None:
        # With none, the device is built in, or else the next step says what is wrong.
        with contextlib.suppress(Error):
            yield "library", str(_plugins.find_library(subject.target.partition(":")[0]))
    with find_library(subject).open():
        pass
