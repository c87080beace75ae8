"""Where an op came from: `loc("encoder.layer.0"("aten.linear"("model.py":12:0)))`."""

from __future__ import annotations

import os
from dataclasses import dataclass

from mlir import ir

from oarlock_dialects.context import CONTEXT


@dataclass(frozen=True)
class Source:
    """The module path, the source model's op, and its Python line. Any part may be empty."""

    layer: str = ""
    operation: str = ""
    file: str = ""
    line: int = 0

    def location(self) -> ir.Location:
        """Use it in a `with` statement, and the ops built there carry it."""
        line = ir.Location.file(self.file, self.line, 0, CONTEXT) if self.file else None
        operation = ir.Location.name(self.operation, line, CONTEXT)
        return ir.Location.name(self.layer, operation, CONTEXT)

    @staticmethod
    def of(location: ir.Location) -> Source:
        """A launch has the fused locations of its ops, and the first is the most telling."""
        if location.is_a_fused():
            location = location.locations[0]
        names = []
        while location.is_a_name():
            names.append(location.name_str)
            location = location.child_loc
        layer, operation = [*names, "", ""][:2]
        if location.is_a_file():
            return Source(layer, operation, location.filename, location.start_line)
        return Source(layer, operation)

    def __str__(self) -> str:
        parts = [" in ".join(filter(None, (self.operation, self.layer)))]
        if self.file:
            line = f"{os.path.basename(self.file)}:{self.line}"
            parts.append(f"({line})" if parts[0] else line)
        return " ".join(filter(None, parts))
