"""Writes a copy of a checkpoint whose linear layers are in blockwise FP8."""

from __future__ import annotations

import json
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from oarlock.files.assets import CONFIG
from oarlock.files.safetensors_file import (
    INDEX,
    checkpoint_files,
    read_checkpoint,
    read_safetensors,
)
from oarlock.functions.quantizers import quantize
from oarlock.hub import fp8_layout
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.fp8_import import is_narrow_by_default
from oarlock.hub.fp8_layout import BLOCK_SIZE, SCALES_SUFFIX
from oarlock.hub.importer import import_skeleton
from oarlock.hub.loader import refuse_misshapen_weight, refuse_missing_weights
from oarlock.importing.request import Examples
from oarlock.importing.weights import checked_weights
from oarlock_compiler.artifact.binding import Parameter
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.parameters import Naming, find_parameters
from oarlock_compiler.passes.graph.layers import LINEAR, find_layers
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import F8E4M3FN, F32, Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import producer
from oarlock_dialects.program import Program
from oarlock_runtime._safetensors import Entry, write_safetensors


class Converted(NamedTuple):
    tensor_count: int
    wide_modules: list[str]


def write_fp8(checkpoint: Checkpoint, folder: Path, announce: Callable[[str], None]) -> Converted:
    """Fills an empty folder. The layers and their codes are those that `fp8` would compile."""
    checked_weights(checkpoint.folder)
    stored = read_checkpoint(checkpoint.folder)
    model, program = import_skeleton(checkpoint, Examples(), announce, stored)
    parameters, naming = find_parameters(program)[0], Naming.of(program)
    _check_fit(checkpoint, parameters, stored)
    linear = _linear_weights(program)
    weights = [p for p in parameters if p.name in linear and _keeps_its_blocks(p, naming)]
    if not weights:
        raise CompileError(f"{checkpoint.name} has no linear layer to convert")
    narrow = {name for p in weights for name in fp8_layout.stored_pieces(p.forms, stored)}
    _warn_of_partial_blocks({name: stored[name].shape for name in sorted(narrow)})

    announce("converting")
    _copy_companions(checkpoint, folder)
    _write_shards(checkpoint.folder, folder, narrow)
    wide, others = _exceptions(model, {p.name.rpartition(".")[0] for p in weights})
    settings = {**fp8_layout.LAYOUT, fp8_layout.WIDE_MODULES[0]: wide}
    if others:
        settings[fp8_layout.NARROW_MODULES] = others
        warnings.warn(
            f"{others[0]} is no torch.nn.Linear, so transformers reads this checkpoint rightly "
            "only if it dequantizes",
            stacklevel=1,
        )
    _write_json(folder / CONFIG, {**checkpoint.settings(CONFIG), fp8_layout.SETTINGS: settings})
    return Converted(len(narrow), wide)


def _check_fit(
    checkpoint: Checkpoint, parameters: Sequence[Parameter], stored: Mapping[str, Array]
) -> None:
    found = {p.name: fp8_layout.stored_pieces(p.forms, stored) for p in parameters}
    missing = [p.name for p in parameters if not (found[p.name] or p.optional)]
    refuse_missing_weights(checkpoint, missing)
    for pieces in found.values():
        for name, piece in pieces.items():
            shape, kind = stored[name].shape, stored[name].dtype
            if shape != tuple(piece.stored_shape):
                refuse_misshapen_weight(checkpoint, name, shape, piece.stored_shape)
            if kind.itemsize == 1 and len(shape) > 1 and dtypes.is_float(kind):
                raise CompileError(f"the weight {name} is {kind}; give the unquantized model")


def _linear_weights(program: Program) -> set[str]:
    """The compiler says which, so that the copy and the original compile to the same model."""
    pipeline.emit(program, "cpu", "graph", precision="f32")
    layers = (layer for layer in find_layers(program.main(), program) if layer.kind == LINEAR)
    return {layer.weight_name for layer in layers if producer(layer.weight, "oar.weight")}


def _keeps_its_blocks(weight: Parameter, naming: Naming) -> bool:
    spellings = naming.spellings.get(weight.name, ())
    if all(fp8_layout.spell_scales(spelling, weight.shape) for spelling in spellings):
        return True
    warnings.warn(
        f"{weight.name} stays wide: checkpoints hold it in parts that cut through its blocks",
        stacklevel=1,
    )
    return False


def _warn_of_partial_blocks(shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if any(size > BLOCK_SIZE and size % BLOCK_SIZE for size in shape):
            warnings.warn(
                f"{name} is {list(shape)}, so its last blocks are partial. When transformers "
                "dequantizes, it takes all blocks to be equal, and misreads or refuses these",
                stacklevel=1,
            )
            return


def _exceptions(model: Any, narrow: Collection[str]) -> tuple[list[str], list[str]]:
    """The modules that a reader might expect to be narrow and are not, and the reverse."""
    wide, others = [], []
    for name, module in model.named_modules():
        is_expected = is_narrow_by_default(name, module)
        if name not in narrow and (is_expected or isinstance(module, torch.nn.Embedding)):
            wide.append(name)
        elif name in narrow and not is_expected:
            others.append(name)
    return wide, others


def _copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    for path in checkpoint.folder.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors" and path.name != INDEX:
            copy = folder / path.relative_to(checkpoint.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _write_shards(source: Path, folder: Path, narrow: Collection[str]) -> None:
    homes: dict[str, str] = {}
    total = 0
    for path in checkpoint_files(source):
        stored = read_safetensors(path)
        entries = [e for name, x in stored.items() for e in _entries(name, x, name in narrow)]
        write_safetensors(folder / path.name, entries, _converted(stored, narrow))
        homes |= {entry.name: path.name for entry in entries}
        total += sum(entry.byte_count for entry in entries)
    if (source / INDEX).exists():
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def _entries(name: str, data: Array, is_narrow: bool) -> list[Entry]:
    if not is_narrow:
        return [Entry(name, data.dtype, data.shape)]
    scales = Entry(name + SCALES_SUFFIX, F32, fp8_layout.scales_shape(data.shape))
    return [Entry(name, F8E4M3FN, data.shape), scales]


def _converted(stored: Mapping[str, Array], narrow: Collection[str]) -> Iterator[tuple[str, Array]]:
    for name, data in stored.items():
        if name not in narrow:
            yield name, data
            continue
        if not np.isfinite(data).all():
            raise CompileError(f"the weight {name} holds NaN or infinity")
        yield from zip((name, name + SCALES_SUFFIX), quantize(data, "fp8-weights"), strict=True)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
