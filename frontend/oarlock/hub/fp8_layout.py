"""How Hub checkpoints hold blockwise FP8: the settings, and where each weight's scales lie."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.files.assets import CONFIG
from oarlock_compiler.artifact.binding import Form, Piece, View
from oarlock_compiler.features.parameters import Spelling
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import Block

SETTINGS = "quantization_config"
SCALES_SUFFIX = "_scale_inv"
BLOCK_SIZE = 128
LAYOUT = {
    "quant_method": "fp8",
    "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE],
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
}
# Patterns for modules: linear ones that stay wide, and others that do not.
WIDE_MODULES = ("modules_to_not_convert", "ignored_layers")
NARROW_MODULES = "modules_to_convert"


def check_settings(name: str, settings: Any) -> None:
    if not isinstance(settings, dict):
        raise CompileError(f"{name}: {SETTINGS} in its {CONFIG} must be a JSON object")
    given = {**LAYOUT, "quant_method": None, **settings}
    for key, wanted in LAYOUT.items():
        if given[key] != wanted:
            raise CompileError(
                f"{name} is quantized with the {key} {given[key]!r:.80}, not {wanted!r}.\n"
                "Only blockwise FP8 can be read; give the unquantized model."
            )
    for key in (*WIDE_MODULES, NARROW_MODULES):
        names = settings.get(key) or []
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            raise CompileError(f"{name}: {key} in its {CONFIG} must be a list of names")


def block_of(shape: Sequence[int]) -> Block:
    """A stack of experts has leading axes."""
    return (1,) * (len(shape) - 2) + (BLOCK_SIZE, BLOCK_SIZE)


def scales_shape(shape: Sequence[int]) -> list[int]:
    return [-(-size // extent) for size, extent in zip(shape, block_of(shape), strict=True)]


def stored_pieces(forms: Sequence[Form], stored: Mapping[str, object]) -> dict[str, Piece]:
    """The tensors of a checkpoint that make up a parameter; none if it lacks any of them."""
    for form in forms:
        found = [next((name for name in piece.names if name in stored), "") for piece in form]
        if all(found):
            return dict(zip(found, form, strict=True))
    return {}


def spell_scales(weight: Spelling, shape: Sequence[int]) -> Spelling | None:
    """Where a weight's scales lie, unless it is in pieces that cut through its blocks."""
    if isinstance(weight, str):
        return weight + SCALES_SUFFIX
    pieces = []
    for piece in weight:
        source = _in_blocks(piece.source, piece.extents, piece.stored_shape)
        destination = _in_blocks(piece.destination, piece.extents, shape)
        if source is None or destination is None or source[0] != destination[0]:
            return None
        names = [name + SCALES_SUFFIX for name in piece.names]
        counts = source[0] or [1]
        views = (View(v.offset, v.strides or [1]) for v in (source[1], destination[1]))
        pieces.append(Piece(names, scales_shape(piece.stored_shape), counts, *views))
    return pieces


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _in_blocks(
    view: View, extents: Sequence[int], shape: Sequence[int]
) -> tuple[list[int], View] | None:
    """A box of a tensor as extents and a view of its scales, if it starts where a block does."""
    if len(shape) < 2:
        return None
    block, strides = block_of(shape), _dense_strides(scales_shape(shape))
    axes = {stride: axis for axis, stride in enumerate(_dense_strides(shape)) if shape[axis] > 1}
    start = [int(index) for index in np.unravel_index(view.offset, shape)]
    if any(index % extent for index, extent in zip(start, block, strict=True)):
        return None
    counts, steps = [], []
    for extent, stride in zip(extents, view.strides, strict=True):
        if extent > 1:
            axis = axes.get(stride)
            if axis is None or start[axis] + extent > shape[axis]:
                return None
            counts.append(-(-extent // block[axis]))
            steps.append(strides[axis])
    offset = sum(i // extent * step for i, extent, step in zip(start, block, strides, strict=True))
    return counts, View(offset, steps)
