"""Exports a module, once."""

from __future__ import annotations

import contextlib
import itertools
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _DimHintType, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree

from oarlock import signature
from oarlock.dimensions import DerivedDim, Dim, as_derived
from oarlock.torch_import.failures import is_user_file
from oarlock.torch_import.importing import Options, import_with
from oarlock.torch_import.quiet import quietly
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_MAX_CAUSE_LINES = 6


def import_module(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    *,
    defaults: Mapping[str, int] = {},
    examples: Mapping[str, int] = {},
) -> Program:
    """The first four arguments are those of `torch.export.export`, the rest `import_exported`'s."""
    declared = signature.bind(module.forward, args, kwargs or {})
    # Given one tensor twice, the export would read only one of the two inputs.
    inputs = pytree.tree_map_only(torch.Tensor, torch.detach, (tuple(args), dict(kwargs or {})))
    shapes = [tuple(x.shape) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    try:
        with quietly(), _recording_helper_lines():
            exported = _export(module, *inputs, dynamic_shapes)
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(_explain(error)) from error
    return import_with(exported, Options(defaults, examples, shapes, declared))


def _export(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    if shapes:
        shapes = _with_torch_dims(shapes)
        args, kwargs = _without_small_sizes(module, args, kwargs, shapes)
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def _with_torch_dims(shapes: Any) -> Any:
    roots: dict[Dim, Any] = {}

    def convert(declared: Dim | DerivedDim) -> Any:
        dim = declared if isinstance(declared, DerivedDim) else DerivedDim(declared)
        name, low, high = dim.root.name, dim.root.min, dim.root.max
        root = roots.setdefault(dim.root, torch.export.Dim(name, min=low, max=high))
        scaled = root if dim.scale == 1 else root * dim.scale
        return scaled if dim.offset == 0 else scaled + dim.offset

    return pytree.tree_map_only((Dim, DerivedDim), convert, shapes)


def _without_small_sizes(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> Any:
    """The inputs, grown where a dynamic size is 0 or 1, which the export would freeze."""
    marked: list[tuple[torch.Tensor, int, Any]] = []

    def collect(_: object, leaf: object, axes: Any) -> None:
        if isinstance(leaf, torch.Tensor) and isinstance(axes, dict | tuple | list):
            pairs = axes.items() if isinstance(axes, dict) else enumerate(axes)
            marked.extend((leaf, axis, dim) for axis, dim in pairs if axis in range(leaf.dim()))

    combined = _combine_args(module, args, kwargs)
    if not isinstance(shapes, dict):
        combined = type(shapes)(combined.values())
    _tree_map_with_path(collect, combined, shapes, tree_name="inputs")

    growth: dict[str, int] = {}
    for tensor, axis, declared in marked:
        if dim := as_derived(declared):
            size = tensor.shape[axis]
            needed = max(2 - dim.solve(size, f"axis {axis} of an example input"), 2 - size, 0)
            growth[dim.root.name] = max(growth.get(dim.root.name, 0), needed)
    grown: dict[int, list[int]] = {}
    for tensor, axis, declared in marked:
        sizes = grown.setdefault(id(tensor), list(tensor.shape))
        if dim := as_derived(declared):
            sizes[axis] += dim.scale * growth[dim.root.name]
        elif getattr(declared, "type", None) in (_DimHintType.DYNAMIC, _DimHintType.AUTO):
            sizes[axis] = max(sizes[axis], 2)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        sizes = grown.get(id(tensor), list(tensor.shape))
        return tensor if sizes == list(tensor.shape) else tensor.new_zeros(sizes)

    return pytree.tree_map_only(torch.Tensor, resized, (args, kwargs))


def _model_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """The user's frames that the export has called, outermost first."""
    inner = itertools.takewhile(lambda frame: frame.filename != __file__, reversed(stack))
    return [frame for frame in inner if is_user_file(frame.filename)][::-1]


@contextlib.contextmanager
def _recording_helper_lines() -> Iterator[None]:
    """By default the export records only lines of `forward`, not of the functions that it calls."""

    def innermost(_: object, stack: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list(_model_frames(stack)[-1:])

    with mock.patch.object(TracerBase, "_filter_traceback_frames", innermost):
        yield


def _explain(error: Exception) -> str:
    own = _model_frames(traceback.extract_tb(error.__traceback__))
    where = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "its control flow or a size depends on the data; use torch.where"
    else:
        text = str(error).replace('For more information, run with TORCH_LOGS="+dynamic".', "")
        lines = text.strip().split("\n\n")[0].splitlines()[:_MAX_CAUSE_LINES]
        cause = "\n".join(map(str.rstrip, lines)) or type(error).__name__
    return f"PyTorch cannot export the model{where}: {cause}"
