"""PyTorch's names for keyword arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# By NumPy's name.
_ALIASES = {
    "axis": ("dim", "dims"),
    "axes": ("dims",),
    "keepdims": ("keepdim",),
    "ddof": ("correction",),
    "shift": ("shifts",),
}


def with_aliases(function: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(function).parameters
    own_names = {alias: own for own in parameters for alias in _ALIASES.get(own, ())}

    @functools.wraps(function)
    def renamed(*args: P.args, **kwargs: P.kwargs) -> R:
        for alias in own_names.keys() & kwargs.keys():
            if own_names[alias] in kwargs:
                raise TypeError(f"{function.__name__}() got both {alias} and {own_names[alias]}")
            kwargs[own_names[alias]] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return renamed
