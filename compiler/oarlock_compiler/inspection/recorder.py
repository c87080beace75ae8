"""Keeps the IR as text after each pass that changes it."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any

from oarlock_compiler.inspection import INDEX, VERSION
from oarlock_compiler.inspection.source_lines import read_source_lines
from oarlock_compiler.inspection.steps import describe_steps
from oarlock_compiler.inspection.work import Work, count_work
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.kernels.lower_to_linalg import LowerToLinalg
from oarlock_dialects.program import Program


class Recorder:
    """The pipeline tells it of each step of one run, and then asks for the section."""

    def __init__(self) -> None:
        self._members: dict[str, str] = {}
        self._index: dict[str, Any] = {"version": VERSION, "stages": [], "listings": []}
        self._passes: list[dict[str, str]] = []
        self._running: str | None = None
        self._work: dict[str, Work | None] = {}
        # The module as it was last seen, and the member that holds its text.
        self._fingerprint: int | None = None
        self._member = ""

    def begin(self, program: Program, stage: str) -> None:
        self._index["source_lines"] = read_source_lines(program)
        self._keep(program, stage)
        self._count_work(program)
        self.after_stage(program, stage)

    def before_pass(self, program: Program, name: str) -> None:
        self._end_pass(program)
        self._running = name

    def after_stage(self, program: Program, stage: str) -> None:
        """A stage's last pass ends here, so that one text serves both."""
        self._end_pass(program)
        self._index["stages"].append({"name": stage, "passes": self._passes, "text": self._member})
        self._passes = []

    def add_listing(self, stage: str, suffix: str, text: str) -> None:
        self._members[stage + suffix] = text
        self._index["listings"].append({"name": stage, "text": stage + suffix})

    def finish(self, program: Program) -> bytes:
        index = self._index | describe_steps(program, self._work)
        members = {INDEX: json.dumps(index, separators=(",", ":")), **self._members}
        section = io.BytesIO()
        with zipfile.ZipFile(section, "w") as archive:
            for name, text in members.items():
                # A `ZipInfo` has a fixed date, so that equal runs give equal artifacts.
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
        return section.getvalue()

    def _end_pass(self, program: Program) -> None:
        if (name := self._running) is None:
            return
        self._keep(program, name)
        self._passes.append({"name": name, "text": self._member})
        self._running = None
        if name == LowerToLinalg.name:
            self._count_work(program)

    def _count_work(self, program: Program) -> None:
        self._work = {name: count_work(op) for name, op in all_kernels(program).items()}

    def _keep(self, program: Program, label: str) -> None:
        # Most passes change nothing.
        if (fingerprint := program.fingerprint()) == self._fingerprint:
            return
        self._fingerprint, text = fingerprint, program.text()
        if text != self._members.get(self._member):
            self._member = f"{len(self._members):02}-{label}.mlir"
            self._members[self._member] = text
