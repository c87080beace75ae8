"""Reads IR that a person may have edited. Each refusal names a line of the text."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from mlir import ir

from oarlock_dialects import _native
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.decoding import decode_text
from oarlock_dialects.errors import CompileError
from oarlock_dialects.limits import MOST_IR_BYTES, MOST_NESTING, MOST_OPS
from oarlock_dialects.locations import Source

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*')
_BRACKET = re.compile(r"->|>=|<=|[][(){}<>]")
_LOCATION_ALIAS = re.compile(r" loc\(#loc\d*\)")
_LONGEST_MESSAGE = 500


class ParseError(CompileError):
    def __init__(self, name: str, diagnostics: Sequence[tuple[int, str]]) -> None:
        """Each diagnostic is a line, or 0 for none, and a message."""
        self.diagnostics = diagnostics
        lines = (
            f"{name}{f':{line}' if line else ''}: {text:.{_LONGEST_MESSAGE}}"
            for line, text in diagnostics
        )
        super().__init__("\n".join(lines))


def read_ir(path: Path) -> str:
    return _read(path)[1]


def parse_text(text: str, name: str) -> ir.Module:
    return _parse(text, name, lambda: ir.Module.parse(text, CONTEXT))


def parse_file(path: Path) -> ir.Module:
    """Ops with no location of their own get their lines in the file."""
    data, text = _read(path)
    name = str(path).encode(errors="replace").decode()
    if name == str(path) and path.is_file() and data == text.encode():
        return _parse(text, name, lambda: ir.Module.parseFile(name, CONTEXT))
    # MLIR takes a name for its locations only from a file, which must be in plain UTF-8.
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        (plain := Path(folder, Path(name).name)).write_bytes(text.encode())
        return _parse(text, name, lambda: ir.Module.parseFile(str(plain), CONTEXT))


def _read(path: Path) -> tuple[bytes, str]:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MOST_IR_BYTES:
                raise CompileError(f"{path} is larger than the limit of {MOST_IR_BYTES:,} bytes")
            data = file.read()
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    return data, decode_text(data, path)


def _parse(text: str, name: str, parse: Callable[[], ir.Module]) -> ir.Module:
    code = _STRING_OR_COMMENT.sub("", text)
    if (count := code.count("= oar.")) > MOST_OPS:
        raise ParseError(name, [(0, f"it has {count:,} ops, and the limit is {MOST_OPS:,}")])
    if line := _line_too_deep(code):
        raise ParseError(name, [(line, f"brackets nest deeper than the limit of {MOST_NESTING}")])
    try:
        module = parse()
    except ir.MLIRError as error:
        found = _diagnostics(_on_own_lines(text) or error)
        raise ParseError(name, [(n, each + _odd_character(code, n)) for n, each in found]) from None
    except UnicodeDecodeError as error:
        message = error.object.decode(errors="backslashreplace")
        raise ParseError(name, [(0, message)]) from None
    for key, (kind, is_of_kind) in _MODULE_ATTRIBUTES.items():
        if key in module.operation.attributes and not is_of_kind(module.operation.attributes[key]):
            line = code.count("\n", 0, max(code.find(key), 0)) + 1
            raise ParseError(name, [(line, f"the module's {key} must be {kind}")])
    return module


def _line_too_deep(code: str) -> int | None:
    """MLIR's parser recurses without a limit."""
    depth = 0
    for match in _BRACKET.finditer(code):
        depth = max(depth + (match[0] in "([{<") - (match[0] in ")]}>"), 0)
        if depth > MOST_NESTING:
            return code.count("\n", 0, match.start()) + 1
    return None


def _on_own_lines(text: str) -> ir.MLIRError | None:
    """A verifier names an op's location, which in a dump is a line of the source model."""
    try:
        ir.Module.parse(_LOCATION_ALIAS.sub("", text), CONTEXT)
    except ir.MLIRError as error:
        return error
    return None


def _diagnostics(error: ir.MLIRError) -> list[tuple[int, str]]:
    found = [(Source.of(each.location), each.message) for each in error.error_diagnostics]
    return [
        (source.line, text) if source.file == "-" else (0, f"{source}: {text}".removeprefix(": "))
        for source, text in found
    ] or [(0, str(error.message))]


def _odd_character(code: str, line: int) -> str:
    """A no-break space or a curly quote, from a copied page, is hard to see."""
    odd = line and re.search(r"[^ -~\t]", "".join(code.split("\n", line)[line - 1 : line]))
    return f" (the line has the character U+{ord(odd[0]):04X})" if odd else ""


def _is_text(value: ir.Attribute) -> bool:
    try:
        return isinstance(value, ir.StringAttr) and isinstance(value.value_bytes.decode(), str)
    except UnicodeDecodeError:
        return False


def _is_json(value: ir.Attribute) -> bool:
    try:
        return _is_text(value) and isinstance(json.loads(value.value), dict)
    except (RecursionError, ValueError):
        return False


def _is_table(value: ir.Attribute) -> bool:
    return isinstance(value, ir.ArrayAttr) and all(isinstance(row, ir.DictAttr) for row in value)


_MODULE_ATTRIBUTES: dict[str, tuple[str, Callable[[ir.Attribute], bool]]] = {
    f"oar.{name}": (kind, test)
    for kind, test, names in (
        ("a string", _is_text, "stage target precision default_precision weights checkpoint"),
        ("a JSON object in a string", _is_json, "signature naming generation plan prediction"),
        ("a list of dictionaries", _is_table, "remarks explanations layers matmuls custom_kernels"),
        ("a dictionary", lambda value: isinstance(value, ir.DictAttr), "ops goal strategies"),
        ("an #oar.sizes", lambda value: _native.read_sizes(value) is not None, "slacks"),
    )
    for name in names.split()
}
