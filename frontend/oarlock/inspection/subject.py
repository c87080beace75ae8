"""What is inspected: an artifact, or a stage's IR, which is lowered when a question needs that."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.files.assets import Assets
from oarlock.inspection.ir_text import Line, parse_ir
from oarlock.inspection.record import Record
from oarlock_compiler.inspection import SECTION
from oarlock_runtime import Error
from oarlock_runtime._sections import read_sections

Summary = Mapping[str, Any]

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT = "//"


class Subject:
    def __init__(self, name: str, summary: Summary, sections: Mapping[str, bytes]) -> None:
        self.name, self.summary, self._sections = name, summary, sections
        self.lines = functools.cache(self._lines)

    @staticmethod
    def of_artifact(path: Path) -> Subject:
        sections = read_sections(path)
        if "summary" not in sections:
            raise Error(f"{path} is a valid artifact, but it has no summary")
        return Subject(path.name, json.loads(sections["summary"]), sections)

    @staticmethod
    def of_ir(path: Path, lowers: bool, target: str | None) -> Subject:
        # Only this needs the compiler, which is slow to import.
        from oarlock.api import public_errors
        from oarlock.importing.sources import parse_ir as parse_program
        from oarlock_compiler.contents.summary import summarize
        from oarlock_compiler.driver.pipeline import record_lowering

        with public_errors():
            program, sections = parse_program(path), {}
            if lowers:
                target = target or program.get("oar.target", "cpu")
                sections[SECTION] = record_lowering(program, str(target))
            return Subject(path.name, summarize(program), sections)

    @property
    def assets(self) -> list[str]:
        return sorted(Assets(self._sections).files)

    @property
    def has_record(self) -> bool:
        return SECTION in self._sections

    @functools.cached_property
    def record(self) -> Record:
        if not self.has_record:
            raise Error(f"{self.name} holds no IR: compile it again, without --no-inspection")
        return Record(self._sections[SECTION])

    @property
    def stages(self) -> dict[str, str]:
        """By name, the member that holds each stage, the listings among them."""
        return self.record.stages | self.record.listings

    def member_of(self, stage: str) -> str:
        if stage not in self.stages:
            raise Error(f"{self.name} has no stage {stage!r}; it has {', '.join(self.stages)}")
        return self.stages[stage]

    def kernel_of(self, function: str) -> str | None:
        """The kernel that a function is, or is code for."""
        return self._kernels.get(function.partition(".")[0])

    @functools.cached_property
    def _kernels(self) -> dict[str, str]:
        symbols = self.record.symbols
        return {symbol: name for name, own in symbols.items() for symbol in (*own, name)}

    def _lines(self, member: str) -> list[Line]:
        text = self.record.text(member)
        return self._listing(text) if member in self.record.listings.values() else parse_ir(text)

    def _listing(self, text: str) -> list[Line]:
        """In any language, a function runs from the first mention of its name to the next one's."""
        waiting = {symbol for own in self.record.symbols.values() for symbol in own}
        lines: list[Line] = []
        function = ""
        for raw in text.removesuffix("\n").split("\n"):
            words = () if raw.lstrip().startswith(_COMMENT) else _WORD.findall(raw)
            if started := next((word for word in words if word in waiting), None):
                function = started
                waiting.remove(started)
                if lines and lines[-1].text.startswith(_COMMENT):
                    lines[-1].function = function
            lines.append(Line(raw, function=function))
        return lines
