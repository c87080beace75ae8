"""Reads IR as text, by its indentation, symbols and locations, so that any release's will do."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from oarlock.inspection.record import Place

STRING = r'"(?:[^"\\]|\\.)*"'
VALUE = r"%[\w$.-]+"
_ALIAS = re.compile(r"(#[\w.]+) = (.*)")
_INNERMOST = rf'\((?:{STRING}|[^()"])*\)'
_LOCATION = re.compile(
    rf'{STRING}| loc\((?:{STRING}|[^()"]|\((?:{STRING}|[^()"]|{_INNERMOST})*\))*\)'
)
_NAMED = re.compile(rf"({STRING})(?::(\d+).*|\((.*)\))?")
_SYMBOL = re.compile(rf"@({STRING}|[\w$.]+)")
_OP = re.compile(r'\s*(?:%[^=]*= )?"?([\w.]+)')
_TENSOR = re.compile(rf"{STRING}|tensor<((?:[\d?]+x)*)(\w+)(?:, #oar\.sizes<([^<>]*)>)?>")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
# How the ops that quantize a weight are located.
_WEIGHT = "the weight "


@dataclass
class Line:
    # Without locations.
    text: str
    places: tuple[Place, ...] = ()
    # The function that it is in, if any.
    function: str = ""

    @property
    def indentation(self) -> int:
        return len(self.text) - len(self.text.lstrip(" "))

    @property
    def op(self) -> str:
        found = _OP.match(self.text)
        return found[1] if found else ""


def parse_ir(text: str) -> list[Line]:
    """The lines but those that define locations. Each edge of an op's regions has its place."""
    aliases, kept = {}, []
    for raw in text.split("\n"):
        if raw.startswith("#loc") and (alias := _ALIAS.match(raw)):
            aliases[alias[1]] = alias[2].removeprefix("loc(").removesuffix(")")
        elif raw:
            kept.append(raw)
    resolve = functools.cache(lambda location: tuple(dict.fromkeys(_places(location, aliases))))
    lines = []
    # By indentation, the lines of the latest op there.
    edges: dict[int, list[Line]] = {}
    function, depth = "", 0
    for raw in kept:
        rest, found, location = raw.rpartition(" loc(#loc")
        is_located = bool(found) and location[:-1].isdecimal()
        line = Line(without_locations(rest if is_located else raw))
        indentation = line.indentation
        if line.text[indentation : indentation + 1] in ("}", "^"):
            edges.setdefault(indentation, []).append(line)
            function = function if indentation >= depth else ""
        else:
            edges[indentation] = [line]
            if not function or indentation <= depth:
                function, depth = _function_defined_by(line), indentation
        for edge in edges[indentation] if is_located else ():
            edge.places = resolve(f"#loc{location[:-1]}")
        line.function = function
        lines.append(line)
    return lines


def without_locations(text: str) -> str:
    if " loc(" not in text:
        return text
    return _LOCATION.sub(lambda found: found[0] if found[0][0] == '"' else "", text)


def with_short_types(text: str) -> str:
    """`tensor<?x8xf32, #oar.sizes<n, 8>>` becomes `f32[n, 8]`."""

    def shorten(found: re.Match[str]) -> str:
        if found[2] is None:
            return found[0]
        return f"{found[2]}[{found[3] or ', '.join(found[1].split('x')[:-1])}]"

    return _TENSOR.sub(shorten, text) if "tensor<" in text else text


def symbols_in(text: str) -> list[str]:
    return [name.strip('"') for name in _SYMBOL.findall(re.sub(f"(?<!@){STRING}", "", text))]


def _function_defined_by(line: Line) -> str:
    if not line.indentation or line.op.endswith("module"):
        return ""
    return next(iter(symbols_in(line.text[:400])), "")


def _places(
    location: str, aliases: Mapping[str, str], names: tuple[str, ...] = ()
) -> Iterator[Place]:
    location = aliases.get(location, location)
    if location.startswith("fused"):
        for part in re.findall(r"#loc\d*", location):
            yield from _places(part, aliases, names)
        return
    found = _NAMED.fullmatch(location)
    if found and found[2] is None:
        yield from _places(found[3] or "unknown", aliases, (*names, unquoted(found[1])))
    elif found or names:
        layer, operation = (*names, "", "")[:2]
        if not layer and operation.startswith(_WEIGHT):
            layer = operation.removeprefix(_WEIGHT).rpartition(".")[0]
        file, line = (unquoted(found[1]), int(found[2])) if found else ("", 0)
        yield Place(layer, operation, file, line)


def unquoted(literal: str) -> str:
    def unescape(found: re.Match[bytes]) -> bytes:
        return bytes.fromhex(found[1].decode()) if len(found[1]) == 2 else found[1]

    return _ESCAPE.sub(unescape, literal[1:-1].encode()).decode(errors="replace")
