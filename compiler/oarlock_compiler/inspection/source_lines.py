"""The lines of Python around the places that some IR names."""

from __future__ import annotations

import linecache
import os
from collections import defaultdict

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program

_LINES_AROUND = 5
_LARGEST_FILE = 1 << 24


def read_source_lines(program: Program) -> dict[str, dict[int, str]]:
    """By file, and then by the line's number. A file that cannot be read is left out."""
    locations: dict[ir.Attribute, ir.Location] = {
        op.location.attr: op.location
        for function in program.functions().values()
        for block in function.regions[0]
        for op in operations.ops_in(block)
    }
    wanted: dict[str, set[int]] = defaultdict(set)
    for source in map(Source.of, locations.values()):
        around = range(source.line - _LINES_AROUND, source.line + _LINES_AROUND + 1)
        wanted[source.file].update(around)
    found = {file: _lines_of(file) for file in sorted(wanted)}
    return {
        file: {n: lines[n - 1].rstrip() for n in sorted(wanted[file]) if 0 < n <= len(lines)}
        for file, lines in found.items()
        if lines
    }


def _lines_of(file: str) -> list[str]:
    """A `.mlir` or `.pt2` file may name any path, and only Python belongs in an artifact."""
    if "\0" in file:
        return []
    if not os.path.exists(file):
        # A notebook keeps its cells here.
        return linecache.getlines(file) if file in linecache.cache else []
    is_python = os.path.realpath(file).endswith(".py") and os.path.isfile(file)
    if not is_python or os.path.getsize(file) > _LARGEST_FILE:
        return []
    linecache.checkcache(file)
    return linecache.getlines(file)
