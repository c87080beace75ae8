"""Where a node came from, and the report of all the nodes that could not be imported."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import fx
from torch._ops import OpOverload

from oarlock_dialects.locations import Source

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# By the shape of the path, because a saved program may come from another machine.
_LIBRARY_FILE = re.compile(
    r"-packages[/\\](torch|sympy)[/\\]|oarlock[/\\](constraints|functions[/\\]\w+|torch_ops)\.py$"
    r"|torch_import[/\\]differentiating\.py$|contextlib\.py$|^<(eval|string)"
)


def is_user_file(path: str) -> bool:
    return not _LIBRARY_FILE.search(path)


@functools.lru_cache(maxsize=1 << 12)
def _innermost_user_line(stack_trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return next((frame for frame in reversed(frames) if is_user_file(frame[0])), ("", 0))


def source_of(node: fx.Node) -> Source:
    layers = list((node.meta.get("nn_module_stack") or {}).values())
    target = node.target
    is_op = isinstance(target, OpOverload)
    name = str(target).rpartition(".")[0] if is_op else getattr(target, "__name__", str(target))
    line = _innermost_user_line(node.meta.get("stack_trace") or "")
    return Source(layers[-1][0] if layers else "", name, *line)


@dataclass(frozen=True)
class Failure:
    source: Source
    reason: str


def report(failures: Sequence[Failure]) -> str:
    """A line for each failing place in the code, however many layers run it."""
    layers: dict[Failure, dict[str, None]] = {}
    for failure in failures:
        place = Failure(replace(failure.source, layer=""), failure.reason)
        layers.setdefault(place, {})[failure.source.layer] = None
    lines = []
    for place, (first, *others) in layers.items():
        more = f" and {len(others)} more layer{'s' * (len(others) > 1)}" if others else ""
        lines.append(f"  {replace(place.source, layer=first + more)}: {place.reason}")
    count = f"{len(lines)} operation{'s' * (len(lines) > 1)}"
    return "\n".join([f"{count} of the model cannot be compiled:", *lines])
