"""Builds a program by calling a Python function of Oarlock tensors once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.functions.creation import asarray
from oarlock.importing import signature
from oarlock.importing.dimensions import DerivedDim, Dim, as_derived, legal_name
from oarlock.importing.signature import Flattening, Tree
from oarlock.op_builders import scope
from oarlock.tensors import recording
from oarlock.tensors.dynamic_size import DynamicSize
from oarlock.tensors.tensor import Tensor, unwrap
from oarlock_dialects import ops, sizes
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

# Arrays are looked for in this many levels of the containers that a function can see.
_MAX_NESTING = 8


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> Program:
    """The examples are arrays, eager tensors and constants, nested in tuples, lists and dicts."""
    parameters = signature.bind(function, args, kwargs or {})
    examples: Flattening[Array] = Flattening(
        lambda leaf: isinstance(leaf, Tensor | np.ndarray | np.generic)
    )
    described = examples.parameters(parameters)
    declared = dict(_declared_axes(described, dynamic_shapes, list(kwargs or {})))
    weights = dict(_named_arrays(_variables(function)))
    recorded = recording.Recording(weights)
    with scope.building() as builder, recorded.active():
        dimensions = _Dimensions()
        values = {}
        for name, example in examples.tensors.items():
            shape = dimensions.shape(name, np.asarray(example).shape, declared.get(name))
            try:
                values[name] = builder.input(name, shape, example.dtype)
            except CompileError as error:
                raise CompileError(f"input {name!r}: {error}") from None
        inputs = {name: Tensor(value) for name, value in values.items()}
        arguments = {
            parameter.name: _filled(parameter.value, entry["tree"], inputs)
            for parameter, entry in zip(parameters, described, strict=True)
        }
        keywords = {name: arguments.pop(name) for name in kwargs or {}}
        result = function(*arguments.values(), **keywords)

        outputs: Flattening[Any] = Flattening(
            lambda leaf: isinstance(leaf, Tensor | DynamicSize | np.ndarray | np.generic)
        )
        tree = outputs.tree(result)
        for name, tensor in inputs.items():
            if unwrap(tensor) != values[name]:
                with unwrap(tensor).location:
                    ops.update(values[name], unwrap(tensor))
        returned = {name: unwrap(asarray(leaf)) for name, leaf in outputs.tensors.items()}
        program = builder.finish(returned, {"parameters": described, "result": tree})
    recorded.naming().record(program)
    return program


def _filled(example: Any, tree: Tree, inputs: Mapping[str, Tensor]) -> Any:
    """An example argument, with tensors in the place of its arrays."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return inputs[content]
    if kind == "dict":
        return {key: _filled(example[key], item, inputs) for key, item in content}
    if kind == "constant":
        return example
    items = [_filled(*pair, inputs) for pair in zip(example, content, strict=True)]
    return example._make(items) if hasattr(example, "_make") else type(example)(items)


def _declared_axes(
    parameters: Sequence[Tree], dynamic_shapes: Any, keywords: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """Each input's entry of `dynamic_shapes`: by name, or by position with the keywords last."""
    trees = {entry["name"]: entry["tree"] for entry in parameters}
    if isinstance(dynamic_shapes, Mapping):
        return _match({"dict": list(trees.items())}, dynamic_shapes, "dynamic_shapes")
    order = [*(name for name in trees if name not in keywords), *keywords]
    return _match({"tuple": [trees[name] for name in order]}, dynamic_shapes, "dynamic_shapes")


def _match(tree: Tree, declared: Any, where: str) -> Iterator[tuple[str, Any]]:
    ((kind, content),) = tree.items()
    if declared is None:
        return
    if kind == "tensor":
        yield content, declared
    elif kind == "constant":
        raise CompileError(f"{where} belongs to an argument that is no array, so it must be None")
    elif kind == "dict":
        items = dict(content)
        if not isinstance(declared, Mapping) or declared.keys() - items.keys():
            raise CompileError(f"{where} must be a dict with keys among {list(items)}")
        for key, entry in declared.items():
            yield from _match(items[key], entry, f"{where}[{key!r}]")
    else:
        if not isinstance(declared, tuple | list) or len(declared) != len(content):
            raise CompileError(f"{where} must be a tuple or list of length {len(content)}")
        for index, (item, entry) in enumerate(zip(content, declared, strict=True)):
            yield from _match(item, entry, f"{where}[{index}]")


class _Dimensions:
    """Declares each dimension where an input first has it."""

    def __init__(self) -> None:
        # By the user's name: the declaration, its example, and its size in the program.
        self._known: dict[str, tuple[Dim, int, Size]] = {}

    def shape(self, name: str, example: Sequence[int], declared: Any) -> list[Size]:
        if isinstance(declared, tuple | list) and len(declared) == len(example):
            declared = dict(enumerate(declared))
        axes = {} if declared is None else declared
        if not isinstance(axes, Mapping) or not axes.keys() <= set(range(len(example))):
            raise CompileError(
                f"dynamic_shapes for {name!r} must be a dict whose keys are axes of "
                f"{sizes.format_shape(example)}, or have an entry for each axis"
            )
        return [self._size(name, axis, size, axes.get(axis)) for axis, size in enumerate(example)]

    def _size(self, name: str, axis: int, size: int, declared: Any) -> Size:
        where = f"axis {axis} of {name!r}"
        # PyTorch's Dim.STATIC, Dim.DYNAMIC and Dim.AUTO.
        hint = getattr(getattr(declared, "type", None), "name", None)
        if declared is None or hint == "STATIC" or (type(declared) is int and declared == size):
            return size
        if hint:
            bounds = {end: x for end in ("min", "max") if (x := getattr(declared, end)) is not None}
            declared = replace(Dim(f"{name}_axis{axis}"), **bounds)
        dim = as_derived(declared)
        if dim is None:
            raise CompileError(f"{where} has size {size}, but dynamic_shapes gives it {declared!r}")
        return self._root(dim, dim.solve(size, where), where) * dim.scale + dim.offset

    def _root(self, dim: DerivedDim, example: int, where: str) -> Size:
        root, builder = dim.root, scope.builder()
        if root.name not in self._known:
            name = legal_name(root.name, builder.ranges.dimensions)
            self._known[root.name] = (
                root,
                example,
                builder.dimension(name, root.min, root.max, example),
            )
        first, value, size = self._known[root.name]
        if first != root:
            raise CompileError(f"the dimension {root.name} is declared with two ranges")
        if value != example:
            raise CompileError(f"{where} makes {root.name} {example}, but an earlier axis {value}")
        if dim.scale * root.min + dim.offset < 0:
            raise CompileError(f"{where} would be negative when {root.name} is {root.min}")
        return size


def _variables(function: Any) -> dict[str, Any]:
    """What a function can see: its closure, its globals, its bound arguments or its object."""
    if isinstance(function, functools.partial):
        return {**_variables(function.func), **function.keywords}
    if hasattr(function, "__wrapped__"):
        return {**_variables(function.__wrapped__), **_own_variables(function)}
    return _own_variables(function)


def _own_variables(function: Any) -> dict[str, Any]:
    if inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        names = [name for name in _names_in(function.__code__) if name in function.__globals__]
        return {**{name: function.__globals__[name] for name in names}, **seen.nonlocals}
    return dict(getattr(getattr(function, "__self__", function), "__dict__", {}))


def _names_in(code: Any) -> Iterator[str]:
    """With those of the functions that it defines, such as a branch or a loop's body."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _named_arrays(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Array]]:
    if isinstance(value, np.ndarray):
        yield path, value
    elif isinstance(value, Tensor) and not value._recording:
        yield path, value._data()
    elif isinstance(value, dict | list | tuple) and depth < _MAX_NESTING:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_arrays(item, f"{path}.{key}" if path else str(key), depth + 1)
