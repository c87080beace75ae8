"""Values nested in tuples, lists and dicts. `None` is an empty branch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | tuple | list):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)
    elif tree is not None:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        items = [mapped(function, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, Mapping):
        return {key: mapped(function, item) for key, item in tree.items()}
    return None if tree is None else function(tree)


def rebuilt(tree: Any, new_leaves: Iterator[Any]) -> Any:
    return mapped(lambda _: next(new_leaves), tree)
