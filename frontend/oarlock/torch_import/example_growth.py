"""Grows example inputs where a dynamic size is 0 or 1, which the export would freeze."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _DimHintType, _tree_map_with_path
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from oarlock.importing.dimensions import as_derived
from oarlock.torch_import.symbols import expression

# More than 2, so that sizes such as `n - 1` and `n // 2` are not 1 either.
_GROWN = 7

# A tensor, one of its axes, and what `dynamic_shapes` says of that.
Mark = tuple[torch.Tensor, int, Any]


def shapes_of(inputs: object) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]


def candidates(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Any]:
    """Pairs of args and kwargs to export with, the most dynamic first.

    There are several only if an axis of size 1 is marked `Dim.AUTO`, and so may need to stay 1.
    """
    marks = _marks(module, args, kwargs, dynamic_shapes) if dynamic_shapes else []
    choices: list[Callable[[int], bool]] = [lambda _: True, lambda axis: axis == 0, lambda _: False]
    grown = [_grown((args, kwargs), marks, choice) for choice in choices]
    return list({tuple(shapes_of(inputs)): inputs for inputs in grown}.values())


def admits(exported: ExportedProgram, inputs: object) -> bool:
    """Whether the program takes inputs of these shapes, although it was traced with others."""
    specs = zip(exported.graph.nodes, exported.graph_signature.input_specs, strict=False)
    traced = [node.meta["val"] for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    values: dict[object, int] = {}
    for symbolic, actual in zip(shapes_of(traced), shapes_of(inputs), strict=True):
        for formula, size in zip(map(expression, symbolic), actual, strict=True):
            if size != (values.setdefault(formula, size) if formula.free_symbols else formula):
                return False
    return True


def _marks(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Mark]:
    marks: list[Mark] = []

    def collect(_: object, leaf: object, axes: Any) -> None:
        if isinstance(leaf, torch.Tensor) and isinstance(axes, dict | tuple | list):
            pairs = axes.items() if isinstance(axes, dict) else enumerate(axes)
            marks.extend((leaf, axis, dim) for axis, dim in pairs if axis in range(leaf.dim()))

    combined = _combine_args(module, args, kwargs)
    if not isinstance(dynamic_shapes, dict):
        combined = type(dynamic_shapes)(combined.values())
    _tree_map_with_path(collect, combined, dynamic_shapes, tree_name="inputs")
    return marks


def _grown(inputs: Any, marks: Sequence[Mark], grows_auto: Callable[[int], bool]) -> Any:
    growth: dict[str, int] = {}
    for tensor, axis, declared in marks:
        if dim := as_derived(declared):
            size = tensor.shape[axis]
            value = dim.solve(size, f"axis {axis} of an example input")
            needed = min(_GROWN, dim.root.max) - value if min(value, size) < 2 else 0
            growth[dim.root.name] = max(growth.get(dim.root.name, 0), needed)
    shapes: dict[int, list[int]] = {}
    for tensor, axis, declared in marks:
        shape, hint = (
            shapes.setdefault(id(tensor), list(tensor.shape)),
            getattr(declared, "type", None),
        )
        if dim := as_derived(declared):
            shape[axis] += dim.scale * growth[dim.root.name]
        elif hint == _DimHintType.DYNAMIC or (hint == _DimHintType.AUTO and grows_auto(axis)):
            shape[axis] = max(shape[axis], 2)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        shape = shapes.get(id(tensor), list(tensor.shape))
        return tensor if shape == list(tensor.shape) else tensor.new_zeros(shape)

    return pytree.tree_map_only(torch.Tensor, resized, inputs)
