"""Imports a transformers model as a program: from a checkpoint, or as the user's own module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers

from oarlock.hub.capture import capture
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.companions import collect_assets, processor_settings
from oarlock.hub.loader import load_model, load_skeleton, refuse_missing_weights
from oarlock.hub.quiet import quietly
from oarlock.hub.skeleton import lost_constants, optional_weights, twin_of
from oarlock.hub.spellings import record_spellings
from oarlock.request import Examples
from oarlock.torch_import import import_module
from oarlock.torch_import.stand_ins import replacing
from oarlock_compiler.parameters import Naming, stored_ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program


def import_checkpoint(
    checkpoint: Checkpoint, examples: Examples, announce: Callable[[str], None]
) -> tuple[Program, dict[str, bytes]]:
    """The program, and the files that travel with it."""
    with quietly():
        loaded = load_model(checkpoint) if checkpoint.has_weights else load_skeleton(checkpoint)
        announce("exporting")
        program = capture(loaded.model, processor_settings(checkpoint), examples)
        record_spellings(loaded.model, program, _untouched_optional_weights(loaded.model))
    # Some checkpoints leave out weights that only training uses.
    refuse_missing_weights(checkpoint, loaded.missing & stored_ops(program.main()).keys())
    if loaded.has_more_layers:
        dataclasses.replace(Naming.of(program), surplus=()).record(program)
    return program, collect_assets(checkpoint)


def import_users_module(module: torch.nn.Module, examples: Examples) -> Program:
    """The module may be a transformers model, or have some among its parts."""
    with quietly():
        constants = lost_constants(module)
    with replacing(module, constants):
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
