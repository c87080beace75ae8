"""Exports a module, and shortens a failure to its cause."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import UserError
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree

from oarlock.importing import import_mode, signature
from oarlock.importing.dimensions import UNBOUNDED, Dim, as_derived
from oarlock.importing.import_mode import Mode, importing
from oarlock.torch_import import example_growth
from oarlock.torch_import.differentiating import UntrackedError, recording_derivatives
from oarlock.torch_import.failures import is_user_file
from oarlock.torch_import.importing import Options, import_with
from oarlock.torch_import.quiet import quietly
from oarlock.torch_import.stand_ins import example_on_cpu, standing_in
from oarlock.torch_import.training import refuse_untracked_writes, tracking_gradients
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

_MAX_CAUSE_LINES = 6
_OWN_FILES = (__file__, example_growth.__file__)
_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


def import_module(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    *,
    defaults: Mapping[str, int] = {},
    examples: Mapping[str, int] = {},
    slacks: Sequence[Size] = (),
) -> Program:
    """The first four arguments are those of `torch.export.export`, the rest those of `Options`."""
    declared = signature.bind(module.forward, args, kwargs or {})
    inputs: tuple[Any, Any] = pytree.tree_map_only(
        torch.Tensor, example_on_cpu, (tuple(args), dict(kwargs or {}))
    )
    shapes = example_growth.shapes_of(inputs)
    try:
        with (
            quietly(),
            _recording_helper_lines(),
            standing_in(module),
            tracking_gradients(),
            recording_derivatives(),
        ):
            exported = _export(module, *inputs, dynamic_shapes, defers_guards=bool(slacks))
    except UntrackedError:
        with importing(Mode(trains=True)):
            settings: dict[str, Any] = {"defaults": defaults, "examples": examples}
            return import_module(module, args, kwargs, dynamic_shapes, slacks=slacks, **settings)
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(_explain(error)) from error
    if import_mode.current().trains:
        refuse_untracked_writes(exported.graph_module)
    return import_with(exported, Options(defaults, examples, shapes, declared, slacks))


def _export(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, defers_guards: bool
) -> ExportedProgram:
    """PyTorch knows no bound on several sizes together, so with one the importer judges guards."""
    export = functools.partial(
        torch.export.export, module, prefer_deferred_runtime_asserts_over_guards=defers_guards
    )
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    shapes = _with_torch_dims(shapes)
    *guesses, certain = example_growth.candidates(module, args, kwargs, shapes)
    for guess in guesses:
        with contextlib.suppress(Exception):
            exported = export(*guess, dynamic_shapes=shapes)
            if example_growth.admits(exported, (args, kwargs)):
                return exported
    try:
        return export(*certain, dynamic_shapes=shapes)
    except UserError as error:
        if not re.search(r"guard .* != 1\.", str(error)):
            raise
    # By default the export rejects a range in which a size such as `n - 1` can be 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return export(*certain, dynamic_shapes=_with_torch_dims(shapes, 2))


def _with_torch_dims(shapes: Any, least: int = 0) -> Any:
    """The same declarations in PyTorch's own `Dim`, with minima of at least `least`."""
    roots: dict[Dim, Any] = {}

    def convert(declared: object) -> object:
        if (dim := as_derived(declared)) is None:
            return declared
        name, low, high = dim.root.name, max(dim.root.min, least), dim.root.max
        new = torch.export.Dim(name, min=low, max=None if high == UNBOUNDED else high)
        root = roots.setdefault(dim.root, new)
        scaled = root if dim.scale == 1 else root * dim.scale
        return scaled if dim.offset == 0 else scaled + dim.offset

    return pytree.tree_map(convert, shapes)


def _model_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """The user's frames that the export has called, outermost first."""
    inner = itertools.takewhile(lambda frame: frame.filename not in _OWN_FILES, reversed(stack))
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
    if isinstance(error, _DATA_DEPENDENT):
        cause = "its control flow or a size depends on the data; use torch.where or torch.cond"
    else:
        text = str(error).replace('For more information, run with TORCH_LOGS="+dynamic".', "")
        lines = text.strip().split("\n\n")[0].splitlines()[:_MAX_CAUSE_LINES]
        cause = "\n".join(map(str.rstrip, lines)) or type(error).__name__
    return f"PyTorch cannot export the model{where}: {cause}"
