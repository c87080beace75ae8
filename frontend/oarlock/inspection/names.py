"""The names of layers: which of them a user means, and how to list many in few words."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable

from oarlock_runtime import Error

_NEAR_MATCHES = 5
_NUMBER = re.compile(r"(?<![^. ])\d+(?![^. ;,])")
# As the compiler writes a place: "aten.linear in encoder.dense (model.py:12)".
_WHERE = re.compile(r".*? in (.*?)(?: \([^()]*:\d+\))?", re.DOTALL)


def enclosing(layer: str) -> list[str]:
    """The modules around a layer, the outermost first, and then the layer."""
    parts = layer.split(".") if layer else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def select_layers(name: str, layers: Collection[str]) -> set[str]:
    """Those that a name or an `fnmatch` pattern means, with all the modules inside them."""
    modules = list(dict.fromkeys(module for layer in layers for module in enclosing(layer)))
    matched = {name} if name in modules else set(fnmatch.filter(modules, name))
    if not matched:
        raise Error(f"there is no layer {name!r:.80}; {_suggestion(name, modules)}")
    return {module for module in modules if not matched.isdisjoint(enclosing(module))}


def _suggestion(name: str, modules: list[str]) -> str:
    if not modules:
        return "the model's ops name no modules"
    holding = sorted((m for m in modules if name.lower() in m.lower()), key=len)
    near = holding or difflib.get_close_matches(name, modules, _NEAR_MATCHES, cutoff=0.3)
    names = (near or sorted(modules, key=len))[:_NEAR_MATCHES]
    return "\n  ".join(["the nearest are", *map(repr, names)])


def layer_in(where: str) -> str:
    """The layer that a place is in, or that a tensor belongs to."""
    found = _WHERE.fullmatch(where)
    return found[1] if found else where.rpartition(".")[0]


def family_of(text: str) -> str:
    """What repeated layers have in common: `layer.3.dense` gives `layer.*.dense`."""
    return _NUMBER.sub("*", text)


def families(layers: Iterable[str]) -> list[str]:
    """Each family once. One that has a single member keeps its name."""
    found: dict[str, dict[str, None]] = {}
    for layer in layers:
        found.setdefault(family_of(layer), {})[layer] = None
    return [family if len(own) > 1 else next(iter(own)) for family, own in found.items()]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
