"""Captures a transformers model as a function from named tensors to a dict of tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import UserErrorType
from torch.fx.experimental import _config as shapes_config

from oarlock.hub import caching, training
from oarlock.hub.inputs import Dimension, Input, derive_inputs
from oarlock.importing import import_mode
from oarlock.importing.request import Examples
from oarlock.torch_import import import_module
from oarlock_compiler.features.generation import PAST, PAST_MASK, POSITIONS, Generation
from oarlock_dialects import sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

# A size of 1 would be frozen, and sizes that are equal might be taken for one another.
_TRACED_SIZES = (2, 7, 5, 3)


def capture(model: Any, processor: Mapping[str, Any], examples: Examples) -> Program:
    """The user's examples, if any, choose the sizes; with dynamic shapes they choose everything."""
    given = _by_name(model, examples)
    trains = import_mode.current().trains
    with training.ready_to_train(model.train()) if trains else torch.no_grad():
        if examples.dynamic_shapes is None:
            inputs = derive_inputs(model, processor)
            if trains:
                return _capture_derived(model, _resized(training.with_labels(model, inputs), given))
            inputs = _resized(inputs, given)
            if caching.is_causal_language_model(model):
                return _capture_language_model(model, inputs)
            return _capture_derived(model, inputs)
        _narrow_forward(model, list(given))
        return import_module(model, tuple(given.values()), {}, examples.dynamic_shapes or None)


def _capture_language_model(model: Any, inputs: dict[str, Input]) -> Program:
    """With its cache if that can be done, and otherwise with the reason why not."""
    original = model.forward
    try:
        if list(inputs) != ["input_ids", "attention_mask"]:
            raise CompileError(f"its inputs are {', '.join(inputs)}, not only tokens and a mask")
        tokens = inputs["input_ids"]
        batch, sequence = tokens.shape
        assert isinstance(sequence, Dimension)
        # A text's last token is never read, so neither of its last two is ever in the past.
        most = max(sequence.maximum - 2, 1)
        past = Dimension(PAST, most, max(0, min(sequence.example, most - sequence.example)), 0)
        extended = {**inputs, POSITIONS: tokens, PAST_MASK: Input((batch, past), tokens.dtype)}
        model.forward = caching.forward_with_past(model)
        _narrow_forward(model, list(extended))
        program = _export_with_past(model, extended, sequence)
        caching.record_generation(model, program, sequence.maximum)
        return program
    except CompileError as error:
        obstacle = " ".join(str(error).splitlines()[:2])
    model.forward = original
    program = _capture_derived(model, inputs)
    Generation(obstacle=obstacle).record(program)
    return program


def _export_with_past(model: Any, inputs: Mapping[str, Input], sequence: Dimension) -> Program:
    with contextlib.suppress(CompileError):
        return _export(model, inputs, smallest=1)
    # A model that slices a table by the whole length needs that length to be bounded too.
    slack = sequence.maximum - sizes.dimension(PAST) - sizes.dimension(sequence.name)
    with shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return _export(model, inputs, smallest=2, slacks=[slack])


def _capture_derived(model: Any, inputs: dict[str, Input]) -> Program:
    _narrow_forward(model, list(inputs))
    try:
        return _export(model, inputs, smallest=1)
    except CompileError as error:
        if getattr(error.__cause__, "error_type", None) != UserErrorType.CONSTRAINT_VIOLATION:
            raise
    # To learn whether a slice is contiguous, PyTorch may rule out a size such as the largest. In
    # this mode it assumes the general case, but cannot be told that sizes start at 1.
    with shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        try:
            return _export(model, inputs, smallest=2)
        except CompileError as error:
            if not (fixed := re.search(r"You marked (\w+) as dynamic but", str(error))):
                raise
    raise CompileError(
        f"{type(model).__name__} cannot be exported for every {fixed[1]}: its code loops over that "
        "size, or fixes it.\nTo compile it for one size, pass example inputs and dynamic_shapes={} "
        "to oarlock.compile."
    )


def _export(
    model: Any, inputs: Mapping[str, Input], smallest: int, slacks: Sequence[sizes.Size] = ()
) -> Program:
    dimensions = dict.fromkeys(
        size for spec in inputs.values() for size in spec.shape if isinstance(size, Dimension)
    )
    traced = {
        dimension: min(dimension.minimum - 1 + size, dimension.maximum)
        for dimension, size in zip(dimensions, _TRACED_SIZES, strict=False)
    }
    dims = {
        d: torch.export.Dim(d.name, min=d.minimum and max(smallest, d.minimum), max=d.maximum)
        for d in dimensions
    }
    dynamic_shapes = {
        name: {axis: dims[s] for axis, s in enumerate(spec.shape) if isinstance(s, Dimension)}
        for name, spec in inputs.items()
    }
    return import_module(
        model,
        tuple(_example(spec, traced) for spec in inputs.values()),
        {},
        dynamic_shapes,
        defaults={name: spec.default for name, spec in inputs.items() if spec.default is not None},
        examples={dimension.name: dimension.example for dimension in dimensions},
        slacks=slacks,
    )


def _example(spec: Input, traced: Mapping[Dimension, int]) -> torch.Tensor:
    shape = [traced[size] if isinstance(size, Dimension) else size for size in spec.shape]
    return torch.full(shape, 1 if spec.default is None else spec.default, dtype=spec.dtype)


def _by_name(model: Any, examples: Examples) -> dict[str, Any]:
    if examples.dynamic_shapes is not None and not (examples.args or examples.kwargs):
        raise CompileError("dynamic_shapes needs the example inputs that it describes")
    try:
        positional = inspect.signature(model.forward).bind_partial(*examples.args).arguments
    except TypeError as error:
        raise CompileError(f"the examples do not fit {type(model).__name__}: {error}") from None
    given = {**positional, **examples.kwargs}
    return {
        name: torch.as_tensor(value) if hasattr(value, "__dlpack__") else value
        for name, value in given.items()
        if value is not None
    }


def _resized(inputs: dict[str, Input], given: Mapping[str, Any]) -> dict[str, Input]:
    """Takes fixed sizes, and the dimensions' example values, from the user's examples."""
    inputs = dict(inputs)
    values: dict[Dimension, int] = {}
    for name, tensor in given.items():
        spec = inputs.get(name)
        if spec is None or not torch.is_tensor(tensor) or tensor.ndim != len(spec.shape):
            known = ", ".join(f"{key} of rank {len(each.shape)}" for key, each in inputs.items())
            raise CompileError(
                f"the example {name} is none of the model's usual inputs ({known}).\n"
                "To compile for other inputs, pass dynamic_shapes too; {} fixes every size."
            )
        pairs = list(zip(spec.shape, tensor.shape, strict=True))
        values |= {size: extent for size, extent in pairs if isinstance(size, Dimension)}
        shape = tuple(size if isinstance(size, Dimension) else extent for size, extent in pairs)
        inputs[name] = dataclasses.replace(spec, shape=shape)

    def with_example(size: int | Dimension) -> int | Dimension:
        if not isinstance(size, Dimension) or size not in values:
            return size
        if not size.minimum <= values[size] <= size.maximum:
            raise CompileError(
                f"the examples' {size.name} is {values[size]}, "
                f"but the model takes {size.minimum} to {size.maximum}"
            )
        return dataclasses.replace(size, example=values[size])

    return {
        name: dataclasses.replace(spec, shape=tuple(map(with_example, spec.shape)))
        for name, spec in inputs.items()
    }


def _narrow_forward(model: Any, names: Sequence[str]) -> None:
    """Replaces `forward` in place, since a wrapper module would prefix every weight's name."""
    original, trains = model.forward, import_mode.current().trains
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = _plain(original(**signature.bind(*args, **kwargs).arguments))
        return {"loss": output["loss"]} if trains and "loss" in output else output

    forward.__signature__ = signature  # type: ignore[attr-defined]
    model.forward = forward


def _plain(output: Any) -> Any:
    """transformers' output classes as dicts, without their empty fields and caches."""
    if isinstance(output, Mapping):
        kept = (torch.Tensor, Mapping, tuple, list)
        return {key: _plain(value) for key, value in output.items() if isinstance(value, kept)}
    if isinstance(output, tuple | list):
        return tuple(map(_plain, output))
    return output
