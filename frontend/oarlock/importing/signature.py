"""How Python nests a model's inputs and outputs, as the artifact's signature records it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from oarlock_dialects.errors import CompileError

Leaf = TypeVar("Leaf")
Tree = dict[str, Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    positional: bool
    value: Any


def bind(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Parameter]:
    """The arguments of a call, in the function's order. Those of `*xs` are `xs_0`, `xs_1`."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise CompileError(f"the example inputs do not suit the model: {error}") from None
    parameters = []
    skipped = False
    for name, declared in signature.parameters.items():
        if name not in bound:
            skipped = True
        elif declared.kind is declared.VAR_POSITIONAL:
            parameters += [Parameter(f"{name}_{i}", True, x) for i, x in enumerate(bound[name])]
        elif declared.kind is declared.VAR_KEYWORD:
            parameters += [Parameter(key, False, value) for key, value in bound[name].items()]
        else:
            positional = not skipped and declared.kind is not declared.KEYWORD_ONLY
            parameters.append(Parameter(name, positional, bound[name]))
    return parameters


@dataclass
class Flattening(Generic[Leaf]):
    """Collects the tensors of nested values, each under a name of its own."""

    is_tensor: Callable[[object], bool]
    tensors: dict[str, Leaf] = field(default_factory=dict)

    def parameters(self, parameters: Sequence[Parameter]) -> list[Tree]:
        return [
            {"name": p.name, "positional": p.positional, "tree": self.tree(p.value, p.name)}
            for p in parameters
        ]

    def tree(self, value: Any, path: str = "") -> Tree:
        """A tensor is named by its path from the first dict key, or else `output0`, `output1`."""
        if self.is_tensor(value):
            name = path or f"output{len(self.tensors)}"
            while name in self.tensors:
                name += "_"
            self.tensors[name] = value
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [self._entry(key, item, path) for key, item in value.items()]}
        if isinstance(value, tuple | list):
            items = [self.tree(item, path and f"{path}.{i}") for i, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        return {"constant": _checked(value, path or "the result")}

    def _entry(self, key: object, item: object, path: str) -> list[object]:
        if not isinstance(key, str | int):
            raise CompileError(f"the key {key!r} in {path or 'the result'} is no string or integer")
        return [key, self.tree(item, f"{path}.{key}" if path else str(key))]


def _checked(constant: object, where: str) -> object:
    try:
        json.dumps(constant)
    except TypeError:
        raise CompileError(
            f"{where} holds a {type(constant).__name__}; inputs and outputs are tensors, numbers, "
            "strings and None, in tuples, lists and dicts"
        ) from None
    return constant
