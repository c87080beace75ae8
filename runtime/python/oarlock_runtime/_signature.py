"""Maps the source model's nested arguments and result to the plan's flat inputs and outputs."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock_runtime._arrays import as_native_input
from oarlock_runtime._native import Error


class _Tensor:
    def __init__(self, name: str, index: int) -> None:
        self._name = name
        self._index = index

    def flatten(self, value: object, flat: list[object]) -> None:
        flat[self._index] = as_native_input(self._name, value)

    def build(self, flat: Sequence[object]) -> object:
        return flat[self._index]


class _Constant:
    def __init__(self, where: str, value: object) -> None:
        self._where = where
        self._value = value

    def flatten(self, value: object, flat: list[object]) -> None:
        if not _is_same(value, self._value):
            raise Error(
                f"argument {self._where} was fixed to {self._value!r} when the model was compiled; "
                f"compile it again to pass {_describe(value)}"
            )

    def build(self, flat: Sequence[object]) -> object:
        return copy.deepcopy(self._value)


class _Sequence:
    def __init__(self, where: str, kind: type[tuple[Any, ...] | list[Any]], items: list[_Tree]):
        self._where = where
        self._kind = kind
        self._items = items

    def flatten(self, value: object, flat: list[object]) -> None:
        if not isinstance(value, tuple | list) or len(value) != len(self._items):
            raise Error(
                f"argument {self._where} must be a {self._kind.__name__} of length "
                f"{len(self._items)}, not {_describe(value)}"
            )
        for tree, item in zip(self._items, value, strict=True):
            tree.flatten(item, flat)

    def build(self, flat: Sequence[object]) -> object:
        return self._kind([tree.build(flat) for tree in self._items])


class _Dict:
    def __init__(self, where: str, items: dict[object, _Tree]) -> None:
        self._where = where
        self._items = items

    def flatten(self, value: object, flat: list[object]) -> None:
        if not isinstance(value, Mapping):
            raise Error(f"argument {self._where} must be a dict, not {_describe(value)}")
        for key, item in value.items():
            if key not in self._items:
                raise Error(
                    f"argument {self._where} has the unexpected key {key!r}; "
                    f"its keys are {list(self._items)}"
                )
            self._items[key].flatten(item, flat)

    def build(self, flat: Sequence[object]) -> object:
        return {key: tree.build(flat) for key, tree in self._items.items()}


_Tree = _Tensor | _Constant | _Sequence | _Dict


class Signature:
    """Whatever a call leaves out stays None, for the C runtime to fill in or to refuse."""

    def __init__(self, section: bytes | None, inputs: list[str], outputs: list[str]) -> None:
        self._input_count = len(inputs)
        input_indices = {name: index for index, name in enumerate(inputs)}
        output_indices = {name: index for index, name in enumerate(outputs)}
        try:
            spec = _flat_signature(inputs, outputs) if section is None else json.loads(section)
            self._parameters = {
                item["name"]: _parse(item["tree"], item["name"], input_indices)
                for item in spec["parameters"]
            }
            self._positional = [item["name"] for item in spec["parameters"] if item["positional"]]
            self._result = _parse(spec["result"], "result", output_indices)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise Error(f"the artifact's signature is damaged: {error!r}") from None

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if len(args) > len(self._positional):
            raise Error(
                f"the model takes {len(self._positional)} positional arguments, not {len(args)}; "
                f"{self._list_parameters()}"
            )
        flat: list[object] = [None] * self._input_count
        for index, value in enumerate(args):
            name = self._positional[index]
            if name in kwargs:
                raise Error(f"argument '{name}' is given both by position and by name")
            self._parameters[name].flatten(value, flat)
        for name, value in kwargs.items():
            if name not in self._parameters:
                raise Error(f"the model has no parameter '{name}'; {self._list_parameters()}")
            self._parameters[name].flatten(value, flat)
        return flat

    def build_result(self, outputs: Sequence[object]) -> object:
        return self._result.build(outputs)

    def _list_parameters(self) -> str:
        return f"its parameters are: {', '.join(self._parameters) or 'none'}"


def _flat_signature(inputs: list[str], outputs: list[str]) -> dict[str, Any]:
    results = [{"tensor": name} for name in outputs]
    return {
        "parameters": [
            {"name": name, "positional": True, "tree": {"tensor": name}} for name in inputs
        ],
        "result": results[0] if len(results) == 1 else {"tuple": results},
    }


def _parse(tree: Any, where: str, indices: Mapping[str, int]) -> _Tree:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return _Tensor(content, indices[content])
    if kind == "constant":
        return _Constant(where, content)
    if kind == "dict":
        return _Dict(
            where, {key: _parse(item, f"{where}[{key!r}]", indices) for key, item in content}
        )
    if kind not in ("tuple", "list"):
        raise Error(
            f"the artifact's signature nests {where} in a {kind!r}, which this runtime lacks; "
            "upgrade Oarlock"
        )
    items = [_parse(item, f"{where}[{index}]", indices) for index, item in enumerate(content)]
    return _Sequence(where, tuple if kind == "tuple" else list, items)


def _is_same(value: object, frozen: object) -> bool:
    """Compares with a value that has been through JSON, which has no tuples."""
    if isinstance(frozen, list):
        return (
            isinstance(value, tuple | list)
            and len(value) == len(frozen)
            and all(map(_is_same, value, frozen))
        )
    if isinstance(frozen, dict):
        return (
            isinstance(value, Mapping)
            and value.keys() == frozen.keys()
            and all(_is_same(value[key], item) for key, item in frozen.items())
        )
    both_nan = frozen != frozen and _is_scalar(value) and value != value
    return both_nan or (_is_scalar(value) and bool(value == frozen))


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | np.generic)


def _describe(value: object) -> str:
    if _is_scalar(value):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"a value of type {type(value).__name__}"
