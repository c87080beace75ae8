"""Turns each kind of model that `compile` accepts into a program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock.extras import require_torch_extra
from oarlock.request import Examples, Trust
from oarlock.safetensors_file import read_safetensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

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
    announce: Callable[[str], None] = lambda step: None,
) -> Source:
    """`announce` is told of each slow step as it starts."""
    if isinstance(model, str | os.PathLike):
        return _import_named(model, examples, trust, announce)

    # Only a process that has imported torch can hold one of its objects.
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram):
        from oarlock.torch_import import import_exported

        _refuse_examples(examples, "an ExportedProgram")
        return Source(import_exported(model))
    arguments = (examples.args, examples.kwargs, examples.dynamic_shapes)
    if torch and isinstance(model, torch.nn.Module):
        from oarlock.torch_import import import_module

        return Source(import_module(model, *arguments))
    if callable(model) and not isinstance(model, type):
        from oarlock.tracing import trace

        return Source(trace(model, *arguments))
    raise CompileError(
        f"cannot compile {model!r:.80}: a model is a torch.nn.Module, an ExportedProgram, "
        f"a function of Oarlock tensors, {_KINDS}"
    )


def parse_ir(path: Path) -> Program:
    """The program in a `.mlir` file, without its weights."""
    _check_readable(path)
    return Program.parse_file(os.fspath(path))


def _import_named(
    model: str | os.PathLike[Any], examples: Examples, trust: Trust, announce: Callable[[str], None]
) -> Source:
    name = os.fsdecode(model)
    if not name or "\0" in name:
        raise CompileError(f"{name!r} names no model; give {_KINDS}")
    path = Path(name)
    if os.path.isdir(path):
        return _import_pretrained(os.path.abspath(path), examples, trust, announce)
    if path.suffix == ".mlir":
        _refuse_examples(examples, "a .mlir file")
        announce("parsing")
        return _import_ir(path, trust, announce)
    if path.suffix == ".pt2":
        _refuse_examples(examples, "a .pt2 file")
        announce("loading")
        return Source(_import_archive(path, trust))
    if os.path.exists(path):
        raise CompileError(f"cannot compile the file {name}: a model is {_KINDS}")
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CompileError(f"there is no model at {name}: no such file or folder")
    return _import_pretrained(name, examples, trust, announce)


def _import_pretrained(
    origin: str, examples: Examples, trust: Trust, announce: Callable[[str], None]
) -> Source:
    require_torch_extra(f"compiling {origin}", "torch", "transformers")
    from oarlock.hub.checkpoint import open_checkpoint

    announce("fetching")
    with open_checkpoint(origin, trust) as checkpoint:
        # torch is imported only now, so that a wrong name or a bad file is refused at once.
        announce("loading")
        from oarlock.hub.importer import import_checkpoint

        program, assets = import_checkpoint(checkpoint, examples, announce)
    program.set("oar.weights", origin)
    return Source(program, assets)


def _import_archive(path: Path, trust: Trust) -> Program:
    _check_readable(path)
    require_torch_extra(f"compiling {path}", "torch")
    from oarlock.pt2_archive import load_exported
    from oarlock.torch_import import import_exported

    program = import_exported(load_exported(path, trust))
    program.set("oar.weights", os.path.abspath(path))
    return program


def _import_ir(path: Path, trust: Trust, announce: Callable[[str], None]) -> Source:
    program = parse_ir(path)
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
            original = _import_named(beside if is_local else origin, Examples(), trust, announce)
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
