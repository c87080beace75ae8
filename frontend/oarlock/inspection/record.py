"""Reads the section in which the compiler has recorded its work."""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock_compiler.artifact.plan import OPERATORS
from oarlock_compiler.inspection import INDEX, VERSION
from oarlock_runtime import Error

MAIN = "forward"
_LARGEST_MEMBER = 1 << 30


class Place(NamedTuple):
    """Where an op came from. Any part may be empty."""

    layer: str = ""
    operation: str = ""
    file: str = ""
    line: int = 0

    @property
    def file_and_line(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""


class PassRun(NamedTuple):
    name: str
    stage: str
    # The members that hold the IR.
    before: str
    after: str


@dataclass(frozen=True)
class Step:
    """A launch, a collective or a transfer, at some sizes."""

    kind: str
    # The kernel, or the kind of collective.
    name: str
    where: str
    # Of each op that it computes, the most telling first.
    places: tuple[Place, ...]
    on_cpu: bool
    bytes: int
    weight_bytes: int
    flops: int | None
    factors: str | None

    @property
    def layer(self) -> str:
        return self.places[0].layer


class Block(NamedTuple):
    """A result in the arena, and the first and last steps that need it."""

    first: int
    last: int
    offset: int
    bytes: int
    dtype: str
    shape: tuple[int, ...]


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except (
        *(LookupError, TypeError, ValueError, AttributeError, RuntimeError, EOFError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        raise Error(f"the artifact's inspection section is malformed: {error!r:.120}") from None


class Record:
    def __init__(self, section: bytes) -> None:
        with _checked():
            self._archive = zipfile.ZipFile(io.BytesIO(section))
            self._index = index = json.loads(self.text(INDEX))
            if index["version"] > VERSION:
                raise Error(
                    f"the artifact's inspection section has version {index['version']}, and this "
                    f"release reads up to {VERSION}; upgrade oarlock"
                )
            # By name, the members that hold IR, and those that hold other text.
            self.stages = {str(each["name"]): str(each["text"]) for each in index["stages"]}
            self.listings = {str(each["name"]): str(each["text"]) for each in index["listings"]}
            self.passes = list(_passes(index["stages"]))
            # For each kernel, the functions that carry it out.
            self.symbols = {name: list(map(str, own)) for name, own in index["kernels"].items()}
            self.examples = {name: int(d["example"]) for name, d in index["dimensions"].items()}
            self.source_lines = {
                file: {int(number): str(line) for number, line in lines.items()}
                for file, lines in index["source_lines"].items()
            }
            self._places = [
                Place(str(layer), str(op), str(file), int(line))
                for layer, op, file, line in index["places"]
            ]
            self.entry_points = list(index["steps"])
            # Equal for two artifacts that launch the same kernels on the same sizes.
            launches = json.dumps([index["steps"][MAIN], index["sizes"]])
            self.fingerprint = f"{zlib.crc32(launches.encode()):08x}"

    def text(self, member: str) -> str:
        with _checked():
            if self._archive.getinfo(member).file_size > _LARGEST_MEMBER:
                raise ValueError(f"{member} is too large")
            return self._archive.read(member).decode(errors="replace")

    def dimensions_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The values that inputs of these shapes give."""
        with _checked():
            return {
                name: (shapes[dim["input"]][dim["axis"]] - dim["offset"]) // dim["scale"]
                for name, dim in self._index["dimensions"].items()
                if "input" in dim
            }

    def steps(self, dimensions: Mapping[str, int] | None = None, entry: str = MAIN) -> list[Step]:
        """A dimension that is not given has its example's value."""
        with _checked():
            size = self._sizes(dimensions)
            return [
                Step(
                    kind=str(step["kind"]),
                    name=str(step["name"]),
                    where=str(step["where"]),
                    places=tuple(self._places[number] for number in step["places"]) or (Place(),),
                    on_cpu=bool(step["on_cpu"]),
                    bytes=size[step["bytes"]],
                    weight_bytes=size[step["weight_bytes"]] if "weight_bytes" in step else 0,
                    flops=None if step.get("flops") is None else size[step["flops"]],
                    factors=step.get("factors"),
                )
                for step in self._index["steps"][entry]
            ]

    def arena(self, dimensions: Mapping[str, int] | None = None) -> list[Block]:
        with _checked():
            size = self._sizes(dimensions)
            return [
                Block(
                    int(block["first"]),
                    int(block["last"]),
                    size[block["offset"]],
                    size[block["bytes"]],
                    str(block["dtype"]),
                    tuple(size[number] for number in block["shape"]),
                )
                for block in self._index["arena"]
            ]

    def _sizes(self, dimensions: Mapping[str, int] | None) -> list[int]:
        values = self.examples | dict(dimensions or {})

        def evaluate(size: Any) -> int:
            if isinstance(size, list):
                return OPERATORS[size[0]](evaluate(size[1]), evaluate(size[2]))
            return values[size] if isinstance(size, str) else int(size)

        return list(map(evaluate, self._index["sizes"]))


def _passes(stages: Sequence[Mapping[str, Any]]) -> Iterator[PassRun]:
    before = stages[0]["text"]
    for stage in stages:
        for each in stage["passes"]:
            yield PassRun(*map(str, (each["name"], stage["name"], before, each["text"])))
            before = each["text"]
