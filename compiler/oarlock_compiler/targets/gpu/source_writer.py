"""The lines of one kernel's source, and how each value is spelled in them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.targets.gpu.expressions import c_type, element_type
from oarlock_compiler.targets.gpu.spellings import Spellings

LANE = "lane"
_INDENT = "  "


def width_of(value: ir.Value) -> int | None:
    kind = value.type
    return kind.shape[0] if isinstance(kind, ir.VectorType) else None


def space_of(value: ir.Value) -> int | None:
    """None if it is no pointer."""
    kind = element_type(value.type)
    return llvm.PointerType(kind).address_space if str(kind).startswith("!llvm.ptr") else None


class SourceWriter:
    def __init__(self, spellings: Spellings) -> None:
        self.spellings = spellings
        # Each value as an operand. For a vector it is one lane's, and may mention `lane`.
        self.texts: dict[ir.Value, str] = {}
        self.pointees: dict[ir.Value, str] = {}
        self._lines: list[str] = []
        self._depth = 0
        self._count = 0

    def source(self) -> str:
        return "".join(self._lines)

    def new_name(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, line: str) -> None:
        self._lines.append(f"{_INDENT * self._depth}{line}\n")

    @contextlib.contextmanager
    def nested(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(f"}}{tail}")

    def over_lanes(self, width: int | None) -> contextlib.AbstractContextManager[None]:
        if width is None:
            return contextlib.nullcontext()
        unroll = self.spellings.unroll
        return self.nested(f"{unroll} for (int {LANE} = 0; {LANE} < {width}; ++{LANE})")

    def type_of(self, value: ir.Value, pointee: str | None = None) -> str:
        space = space_of(value)
        if space is None:
            return c_type(value.type)
        return self.spellings.pointer[space].format(type=pointee or self.pointees.get(value, "u8"))

    def name(self, value: ir.Value) -> str:
        self.texts[value] = self.new_name()
        return self.texts[value]

    def declare(self, value: ir.Value) -> str:
        """A variable with no value yet. Returns its name."""
        name, width = self.name(value), width_of(value)
        self.line(f"{self.type_of(value)} {name}{f'[{width}]' if width else ''};")
        self.texts[value] += f"[{LANE}]" if width else ""
        return name

    def define(self, value: ir.Value, text: str) -> None:
        self.line(f"{self.type_of(value)} {self.name(value)} = {text};")

    def lane(self, value: ir.Value, number: int | str) -> str:
        return re.sub(rf"\b{LANE}\b", str(number), self.texts[value])

    def assign(self, targets: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """All at once: a value may be another target's old one."""
        by_width: dict[int | None, list[tuple[ir.Value, str]]] = {}
        for target, value in zip(targets, values, strict=True):
            if self.texts[target] != self.texts[value]:
                by_width.setdefault(width_of(target), []).append((target, self.texts[value]))
        # Vectors come first, since one may be a broadcast of a scalar target.
        for width, pairs in sorted(by_width.items(), key=lambda entry: entry[0] is None):
            with self.over_lanes(width):
                written: set[str] = set()
                texts = []
                for target, text in pairs:
                    if text in written:
                        saved = self.new_name()
                        self.line(f"{self.type_of(target)} {saved} = {text};")
                        text = saved
                    written.add(self.texts[target])
                    texts.append(text)
                for (target, _), text in zip(pairs, texts, strict=True):
                    self.line(f"{self.texts[target]} = {text};")

    def pointer_to(self, pointer: ir.Value, pointee: str) -> str:
        is_same = self.pointees.get(pointer, "u8") == pointee
        return ("" if is_same else f"({self.type_of(pointer, pointee)})") + self.texts[pointer]

    def address(self, pointer: ir.Value, value: ir.Value) -> str:
        """Of one lane of a value in memory."""
        first = self.pointer_to(pointer, c_type(value.type))
        return f"{first} + {LANE}" if width_of(value) and not width_of(pointer) else first

    def array(self, value: ir.Value) -> str:
        if not re.fullmatch(rf"v\d+\[{LANE}\]", self.texts[value]):
            lanes = [self.lane(value, number) for number in range(width_of(value) or 1)]
            return self.new_array(c_type(value.type), lanes)
        return self.texts[value].removesuffix(f"[{LANE}]")

    def new_array(self, kind: str, lanes: Sequence[str]) -> str:
        name = self.new_name()
        self.line(f"{kind} {name}[] = {{{', '.join(lanes)}}};")
        return name

    def variables(self, values: Sequence[ir.Value], *aliases: Sequence[ir.Value]) -> None:
        for value, *others in zip(values, *aliases, strict=True):
            self.declare(value)
            self.texts.update(dict.fromkeys(others, self.texts[value]))
