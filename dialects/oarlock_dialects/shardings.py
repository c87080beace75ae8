"""How a tensor is spread over the mesh, and how the IR says so."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from oarlock_dialects import layouts, operations, sizes
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.layouts import Layout, Run
from oarlock_dialects.mesh import Axes
from oarlock_dialects.sizes import Shape, Size

# On an op or an input. One that has no origin is the user's.
SHARDING, ORIGIN = "oar.sharding", "oar.origin"
# On a state that is a parameter or its optimizer's. It is split as a weight is; others stay whole.
TRAINED = "oar.trained"
# On such a state once it is one device's share.
SHARE = "oar.share"

_SHARDING = re.compile(r"#oar\.sharding<\[(.*)\](?: pending (\w+) \{(.*)\})?>")
_SPLIT = re.compile(r"(.*?)(?: : (.*?)(?: by (.*?))?)?( folded)?")


@dataclass(frozen=True)
class Sharding:
    dimensions: tuple[Layout, ...]
    # The tensor is the combination of what the devices along these axes hold.
    pending: Axes = ()
    combiner: str = "sum"

    @staticmethod
    def replicated(rank: int) -> Sharding:
        return Sharding(((),) * rank)

    @property
    def axes(self) -> Axes:
        """Those that split a dimension."""
        return tuple(axis for layout in self.dimensions for axis in layouts.axes_of(layout))

    @property
    def settled(self) -> Sharding:
        return Sharding(self.dimensions) if self.pending else self

    def with_layout(self, dimension: int, layout: Layout) -> Sharding:
        before, after = self.dimensions[:dimension], self.dimensions[dimension + 1 :]
        return replace(self, dimensions=(*before, layout, *after))

    def local_shape(self, shape: Sequence[Size]) -> Shape:
        return tuple(map(layouts.local_size, self.dimensions, shape))


@dataclass(frozen=True)
class Annotation:
    sharding: Sharding
    # The dimensions to which propagation may add axes.
    open: frozenset[int] = frozenset()


def spell(names: Iterable[Iterable[str] | None]) -> ir.Attribute:
    """From each dimension's axes, which must be identifiers. None leaves one open."""
    dimensions = ("{?}" if axes is None else f"{{{', '.join(axes)}}}" for axes in names)
    return ir.Attribute.parse(f"#oar.sharding<[{', '.join(dimensions)}]>", CONTEXT)


@functools.lru_cache(maxsize=1 << 12)
def to_attribute(annotation: Annotation) -> ir.Attribute:
    sharding, dimensions = annotation.sharding, []
    for number, layout in enumerate(sharding.dimensions):
        splits = " | ".join(_spell_run(run, len(layout) == 1) for run in layout if run.axes)
        dimensions.append(f"{{{splits}{' ?' * (number in annotation.open)}}}")
    pending = f" pending {sharding.combiner} {{{_names(sharding.pending)}}}"
    text = f"#oar.sharding<[{', '.join(dimensions)}]{pending * bool(sharding.pending)}>"
    return ir.Attribute.parse(text, CONTEXT)


def _names(axes: Axes) -> str:
    return ", ".join(axis.name for axis in axes)


def _spell_run(run: Run, is_all: bool) -> str:
    is_even = (run,) == layouts.evenly(run.size, run.axes, run.folded)
    size = "" if is_even and is_all else f" : {run.size}"
    return _names(run.axes) + size + f" by {run.chunk}" * (not is_even) + " folded" * run.folded


@functools.lru_cache(maxsize=1 << 12)
def from_attribute(attribute: ir.Attribute, shape: Shape, mesh: Axes) -> Annotation:
    """Of a verified attribute. An axis of one device splits nothing, and is left out."""

    def axes(names: str) -> Axes:
        return tuple(a for n in names.split(", ") for a in mesh if a.name == n and a.size > 1)

    match = _SHARDING.fullmatch(str(attribute))
    assert match is not None
    texts, dimensions = re.findall(r"\{(.*?)\}", match[1]), []
    for text, size in zip(texts, shape, strict=True):
        runs: list[Run] = []
        for split in text.rstrip(" ?").split(" | "):
            parts = _SPLIT.fullmatch(split)
            assert parts is not None
            length = _parse_size(parts[2]) if parts[2] else size
            even = layouts.evenly(length, axes(parts[1]), bool(parts[4]))
            chunk = {"chunk": _parse_size(parts[3])} if parts[3] else {}
            runs.append(replace(even[0], **chunk) if even else layouts.whole(length))  # type: ignore[arg-type]
        repeats = size // sizes.product(run.size for run in runs) if size != 0 else 0
        dimensions.append(layouts.join([layouts.whole(repeats), *runs]) if size != 0 else ())
    pending = axes(match[3] or "")
    sharding = Sharding(tuple(dimensions), pending, match[2] if pending else "sum")
    return Annotation(sharding, frozenset(n for n, text in enumerate(texts) if "?" in text))


def axis_names(attribute: ir.Attribute) -> list[str]:
    """All that a sharding mentions, whether or not there is a mesh."""
    splits = (s for text in re.findall(r"\{(.*?)\}", str(attribute)) for s in text.split(" | "))
    names = (name for split in splits for name in split.split(" : ")[0].split(", "))
    return [word for name in names if (word := name.rstrip(" ?").removesuffix(" folded"))]


def _parse_size(text: str) -> Size:
    size: Size = operations.from_attribute(ir.Attribute.parse(f"#oar.sizes<{text}>", CONTEXT))[0]
    return size
