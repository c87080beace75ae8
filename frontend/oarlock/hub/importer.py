"""Imports a transformers model as a program: from a checkpoint, or as the user's own module."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from oarlock.files.assets import CONFIG
from oarlock.files.safetensors_file import read_checkpoint
from oarlock.hub import fp8_import
from oarlock.hub.capture import capture
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.companions import collect_assets, processor_settings
from oarlock.hub.experts import gathering_experts
from oarlock.hub.loader import load_model, load_skeleton, refuse_missing_weights
from oarlock.hub.quiet import quietly
from oarlock.hub.skeleton import lost_constants, optional_weights, twin_of
from oarlock.hub.spellings import record_spellings
from oarlock.hub.training import ready_to_train
from oarlock.importing import import_mode
from oarlock.importing.request import Examples
from oarlock.importing.weights import Weights, bind, checked_weights
from oarlock.torch_import import import_module
from oarlock.torch_import.stand_ins import replacing
from oarlock_compiler.features.parameters import Naming, find_parameters, stored_ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program


def import_checkpoint(
    checkpoint: Checkpoint, examples: Examples, weights: Weights, announce: Callable[[str], None]
) -> tuple[Program, dict[str, bytes]]:
    """The program, and the files that travel with it. The caller binds any other `weights`."""
    if checkpoint.quantization:
        program = _import_fp8(checkpoint, examples, weights, announce)
    elif checkpoint.has_weights:
        program = _import_loaded(checkpoint, examples, announce)
    else:
        program = import_skeleton(checkpoint, examples, announce)[1]
    return program, collect_assets(checkpoint)


def import_skeleton(
    checkpoint: Checkpoint,
    examples: Examples,
    announce: Callable[[str], None],
    stored: Collection[str] | None = None,
) -> tuple[Any, Program]:
    """The model and its program, without weights. `stored` names the checkpoint's own tensors."""
    with quietly():
        model = load_skeleton(checkpoint, stored).model
    program = _export(checkpoint, model, examples, announce)
    if stored and any(name in stored for name in find_parameters(program)[1]):
        _allow_more_layers(program)
    return model, program


def _import_loaded(
    checkpoint: Checkpoint, examples: Examples, announce: Callable[[str], None]
) -> Program:
    with quietly():
        loaded = load_model(checkpoint)
    program = _export(checkpoint, loaded.model, examples, announce)
    # Some checkpoints leave out weights that only training uses.
    refuse_missing_weights(checkpoint, loaded.missing & stored_ops(program.main()).keys())
    if loaded.has_more_layers:
        _allow_more_layers(program)
    return program


def _import_fp8(
    checkpoint: Checkpoint, examples: Examples, weights: Weights, announce: Callable[[str], None]
) -> Program:
    """transformers would widen the codes, so the runtime reads them, as it does at load."""
    if weights is False:
        model, program = import_skeleton(checkpoint, examples, announce)
        declared = fp8_import.declared_weights(model, checkpoint.quantization, program)
        fp8_import.read_as_codes(program, declared)
        return program

    path = weights or str(checkpoint.folder)
    checked_weights(path)
    stored = read_checkpoint(Path(path))
    _, program = import_skeleton(checkpoint, examples, announce, None if weights else stored)
    narrow = fp8_import.stored_weights(stored, program)
    if not narrow:
        raise CompileError(
            f"the {CONFIG} of {checkpoint.name} says FP8, but none of the model's weights is "
            f"float8_e4m3fn in {path}"
        )
    fp8_import.read_as_codes(program, narrow)
    if weights is None:
        bind(program, path)
    return program


def _export(
    checkpoint: Checkpoint, model: Any, examples: Examples, announce: Callable[[str], None]
) -> Program:
    announce("exporting")
    with quietly():
        program = capture(model, processor_settings(checkpoint), examples)
        record_spellings(model, program, _untouched_optional_weights(model))
    return program


def _allow_more_layers(program: Program) -> None:
    """The model's own checkpoint has layers that its configuration leaves out."""
    dataclasses.replace(Naming.of(program), surplus=()).record(program)


def import_users_module(module: torch.nn.Module, examples: Examples) -> Program:
    """The module may be a transformers model, or have some among its parts."""
    with quietly():
        constants = lost_constants(module)
    trains = import_mode.current().trains
    with (
        replacing(module, constants),
        gathering_experts(),
        ready_to_train(module) if trains else contextlib.nullcontext(),
    ):
        program = import_module(module, examples.args, examples.kwargs, examples.dynamic_shapes)
        if isinstance(module, transformers.PreTrainedModel):
            with quietly():
                record_spellings(module, program, _untouched_optional_weights(module))
    return program


def _untouched_optional_weights(model: Any) -> list[str]:
    """A checkpoint that leaves one out means the value that a new model has, and no other."""
    weights = {name: t for name, t in optional_weights(model).items() if not t.is_meta}
    try:
        fresh = twin_of(model).state_dict() if weights else {}
    except CompileError:  # A checkpoint must then give them all.
        return []
    return [
        name
        for name, tensor in weights.items()
        if name in fresh and not fresh[name].is_meta
        if torch.equal(tensor.cpu(), fresh[name].to(tensor.dtype))
    ]
