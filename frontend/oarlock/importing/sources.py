"""Turns each kind of model that `compile` accepts into a program."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock.files.safetensors_file import read_safetensors
from oarlock.importing.import_mode import Mode, importing
from oarlock.importing.request import Examples, Trust
from oarlock.importing.weight_origins import module_assets
from oarlock.importing.weights import Weights, checked_weights, choose_weights, require_data
from oarlock.refusals.extras import require_torch_extra
from oarlock_compiler.driver.edited_ir import blaming
from oarlock_compiler.features.parameters import CHECKPOINT, WEIGHTLESS
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.training.resuming import restore_weights
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Error

_KINDS = "a Hub id, a model folder, a .pt2 file or a .mlir file"


@dataclass(frozen=True)
class Source:
    program: Program
    # Files that travel in the artifact, by name.
    assets: Mapping[str, bytes] = field(default_factory=dict)


def import_model(
    model: object,
    examples: Examples,
    trust: Trust,
    weights: Weights = None,
    announce: Callable[[str], None] = lambda step: None,
    training: Training | None = None,
) -> Source:
    """`announce` is told of each slow step as it starts."""
    with _importing_for(training):
        if isinstance(model, str | os.PathLike):
            source = _import_named(model, examples, trust, weights, announce)
        else:
            assets = module_assets(model) if training else {}
            source = _with_weights(Source(_import_object(model, examples), assets), weights)
    if training is not None:
        if (stage := source.program.get("oar.stage", "import")) != "import":
            raise CompileError(
                f"a module at the stage {stage} cannot be given an optimizer; "
                "start from the stage import"
            )
        training.record(source.program)
    return source


def _importing_for(training: Training | None) -> contextlib.AbstractContextManager[None]:
    mode = Mode() if training is None else Mode(trains=True, keeps_dropout=training.dropout)
    return importing(mode)


def _import_object(model: object, examples: Examples) -> Program:
    # Only a process that has imported torch, or transformers, can hold one of its objects.
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram):
        from oarlock.torch_import import import_exported

        _refuse_examples(examples, "an ExportedProgram")
        return import_exported(model)
    arguments = (examples.args, examples.kwargs, examples.dynamic_shapes)
    if torch and isinstance(model, torch.nn.Module):
        if _has_transformers_part(model):
            from oarlock.hub.importer import import_users_module

            return import_users_module(model, examples)
        from oarlock.torch_import import import_module

        return import_module(model, *arguments)
    if callable(model) and not isinstance(model, type):
        from oarlock.importing.tracing import trace

        return trace(model, *arguments)
    raise CompileError(
        f"cannot compile {model!r:.80}: a model is a torch.nn.Module, an ExportedProgram, "
        f"a function of Oarlock tensors, {_KINDS}"
    )


def _has_transformers_part(module: Any) -> bool:
    """Before version 5 transformers had no conversions, and its models are plain modules here."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or "transformers.core_model_loading" not in sys.modules:
        return False
    return any(isinstance(part, modeling.PreTrainedModel) for part in module.modules())


def _with_weights(source: Source, weights: Weights) -> Source:
    if weights is None:
        require_data(source.program)
    else:
        choose_weights(source.program, weights)
    return source


def parse_ir(path: Path) -> Program:
    """The program in a `.mlir` file, without its weights."""
    return Program.parse_file(os.fspath(path))


def blaming_ir(model: object) -> contextlib.AbstractContextManager[None]:
    """Around all that is done with a model, in case it is a `.mlir` file."""
    name = os.fsdecode(model) if isinstance(model, str | os.PathLike) else ""
    return blaming(name, Error) if name.endswith(".mlir") else contextlib.nullcontext()


def _import_named(
    model: str | os.PathLike[Any],
    examples: Examples,
    trust: Trust,
    weights: Weights,
    announce: Callable[[str], None],
) -> Source:
    name = os.fsdecode(model)
    if not name or "\0" in name:
        raise CompileError(f"{name!r} names no model; give {_KINDS}")
    path = Path(name)
    if os.path.isdir(path):
        return _import_pretrained(os.path.abspath(path), examples, trust, weights, announce)
    if path.suffix == ".mlir":
        _refuse_examples(examples, "a .mlir file")
        announce("parsing")
        return _import_ir(path, trust, weights, announce)
    if path.suffix == ".pt2":
        _refuse_examples(examples, "a .pt2 file")
        announce("loading")
        return _with_weights(Source(_import_archive(path, trust)), weights)
    if os.path.exists(path):
        raise CompileError(f"cannot compile the file {name}: a model is {_KINDS}")
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CompileError(f"there is no model at {name}: no such file or folder")
    return _import_pretrained(name, examples, trust, weights, announce)


def _import_pretrained(
    origin: str, examples: Examples, trust: Trust, weights: Weights, announce: Callable[[str], None]
) -> Source:
    require_torch_extra(f"compiling {origin}", "torch", "transformers")
    from oarlock.hub.checkpoint import open_checkpoint

    announce("fetching")
    with open_checkpoint(origin, trust, with_weights=weights is None) as checkpoint:
        # torch is imported only now, so that a wrong name or a bad file is refused at once.
        announce("loading")
        from oarlock.hub.importer import import_checkpoint

        program, assets = import_checkpoint(checkpoint, examples, weights, announce)
    program.set("oar.weights", origin)
    return _with_weights(Source(program, assets), weights)


def _import_archive(path: Path, trust: Trust) -> Program:
    _check_readable(path)
    require_torch_extra(f"compiling {path}", "torch")
    from oarlock.torch_import import import_exported
    from oarlock.torch_import.pt2_archive import load_exported

    program = import_exported(load_exported(path, trust))
    program.set("oar.weights", os.path.abspath(path))
    return program


def _import_ir(
    path: Path, trust: Trust, weights: Weights, announce: Callable[[str], None]
) -> Source:
    program = parse_ir(path)
    if weights is None and (checkpoint := program.get(CHECKPOINT)):
        weights = checked_weights(path.parent / str(checkpoint))
    elif weights is None and program.get(WEIGHTLESS):
        weights = False
    source = _find_own_weights(program, path, trust, weights is None, announce)
    restore_weights(program)
    return source if weights is None else _with_weights(source, weights)


def _find_own_weights(
    program: Program, path: Path, trust: Trust, needs_all: bool, announce: Callable[[str], None]
) -> Source:
    """A program whose parameters come from elsewhere still needs its constants."""
    origin = program.weights_origin
    if origin is None:
        return Source(program)
    if not isinstance(origin, str) or origin.endswith(".mlir"):
        raise CompileError(f"{path}: oar.weights must name a safetensors file or a model")

    beside = path.parent / origin
    weights: Mapping[str, Array]
    assets: Mapping[str, bytes] = {}
    try:
        if origin.endswith(".safetensors"):
            weights = read_safetensors(beside)
        else:
            is_local = os.path.exists(beside) or origin.endswith(".pt2")
            model = beside if is_local else origin
            with _importing_for(Training.of(program)):
                original = _import_named(
                    model, Examples(), trust, None if needs_all else False, announce
                )
            weights, assets = original.program.weights, original.assets
    except CompileError as error:
        raise CompileError(f"cannot find the weights that {path} names: {error}") from None
    program.weights = weights
    return Source(program, assets)


def _refuse_examples(examples: Examples, kind: str) -> None:
    if examples:
        raise CompileError(
            f"the inputs of {kind} are already fixed; leave out args, kwargs and dynamic_shapes"
        )


def _check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
