"""What a plan calls tensors, and the patterns that cover all copies of a repeated layer."""

from __future__ import annotations

import fnmatch
import glob
from collections import Counter
from collections.abc import Iterable, Mapping

from mlir import ir

from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.annotating import Spec
from oarlock_dialects import operations
from oarlock_dialects.locations import Source
from oarlock_dialects.rules import Kind, kind_of


def local_names(function: ir.Operation) -> dict[str, ir.Value]:
    """The inputs, and each result as `layer:op`, with `#2` and so on if the layer has several."""
    body = operations.body(function)
    named = {annotating.name_of(value): value for value in body.arguments}
    counts: Counter[str] = Counter()
    for op in operations.ops_in(body):
        if op.results and kind_of(op) != Kind.STORED:
            name = f"{Source.of(op.location).layer}:{op.name.removeprefix('oar.')}"
            counts[name] += 1
            named[f"{name}#{counts[name]}" if counts[name] > 1 else name] = op.result
    return named


class Repeats:
    """A numbered module is a repeated layer if it holds several matrices.

    One that is only a matrix may be best split unlike its neighbour: by columns, then by rows.
    """

    def __init__(self, matrices: Iterable[str]) -> None:
        modules = Counter(prefix for name in set(matrices) for prefix in _prefixes(name))
        self._layers = {
            name for name, count in modules.items() if count > 1 and name.split(".")[-1].isdecimal()
        }

    def layer_of(self, name: str) -> str | None:
        """The outermost repeated layer that holds a tensor."""
        return next((p for p in _prefixes(name.partition(":")[0]) if p in self._layers), None)

    def pattern(self, name: str, number: str = "*") -> str:
        module, colon, op = name.partition(":")
        pairs = zip(module.split("."), _prefixes(module), strict=True)
        parts = (number if prefix in self._layers else glob.escape(part) for part, prefix in pairs)
        return ".".join(parts) + colon + glob.escape(op)

    def shorten(self, specs: Mapping[str, Spec], named: Mapping[str, ir.Value]) -> dict[str, Spec]:
        """A pattern stands for some names only if all that it matches have their sharding."""
        by_value = {named[name]: spec for name, spec in specs.items()}
        groups: dict[str, list[str]] = {}
        for name in specs:
            groups.setdefault(self.pattern(name), []).append(name)

        def is_uniform(pattern: str) -> bool:
            return len({by_value.get(named[name]) for name in fnmatch.filter(named, pattern)}) == 1

        result: dict[str, Spec] = {}
        for first, *others in groups.values():
            # The second does not reach into a layer's modules.
            patterns = (self.pattern(first, number) for number in ("*", "*[0-9]") if others)
            if pattern := next(filter(is_uniform, patterns), None):
                result[pattern] = specs[first]
            else:
                result |= {glob.escape(name): specs[name] for name in (first, *others)}
        return result


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
