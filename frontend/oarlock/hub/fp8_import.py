"""Makes the weights of a model's program those of its checkpoint in blockwise FP8."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mlir import ir
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from oarlock.files.assets import CONFIG
from oarlock.hub import fp8_layout
from oarlock.hub.fp8_layout import NARROW_MODULES, SCALES_SUFFIX, WIDE_MODULES
from oarlock_compiler.artifact.binding import Parameter
from oarlock_compiler.features.parameters import Naming, Spelling, find_parameters, parameter_ops
from oarlock_compiler.features.recipes import DEFAULT_PRECISION
from oarlock_dialects import ops
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import F8E4M3FN, F32, Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program


def is_narrow_by_default(name: str, module: torch.nn.Module) -> bool:
    """Whether transformers expects codes for a module, unless the settings exclude it."""
    return isinstance(module, torch.nn.Linear) or name.endswith(".experts")


def declared_weights(model: Any, settings: Mapping[str, Any], program: Program) -> list[Parameter]:
    """The weights that are FP8 by the settings alone."""
    listed = (settings[key] for key in WIDE_MODULES if settings.get(key) is not None)
    wide = next(listed, None)
    wide = get_keys_to_not_convert(model) if wide is None else wide
    others = tuple(settings.get(NARROW_MODULES) or ())

    def is_narrow(weight: str) -> bool:
        name = weight.rpartition(".")[0]
        is_eligible = name.endswith(others) or is_narrow_by_default(name, model.get_submodule(name))
        return is_eligible and not weight.endswith("bias") and should_convert_module(name, wide)

    try:
        return [p for p in find_parameters(program)[0] if len(p.shape) > 1 and is_narrow(p.name)]
    except re.error as error:
        raise CompileError(
            f"{WIDE_MODULES[0]} in {CONFIG} has a bad pattern, {error.pattern!r:.80}: {error.msg}"
        ) from None


def stored_weights(stored: Mapping[str, Array], program: Program) -> list[Parameter]:
    """The weights for which a checkpoint has codes or scales. Binding then asks for both."""

    def is_narrow(name: str) -> bool:
        return stored[name].dtype == F8E4M3FN or name + SCALES_SUFFIX in stored

    return [
        parameter
        for parameter in find_parameters(program)[0]
        if len(parameter.shape) > 1
        if any(map(is_narrow, fp8_layout.stored_pieces(parameter.forms, stored)))
    ]


def read_as_codes(program: Program, weights: Sequence[Parameter]) -> None:
    """Each weight becomes `oar.dequantize` of two parameters, which have no data yet."""
    naming, stored = Naming.of(program), parameter_ops(program)
    spellings = dict(naming.spellings)
    for weight in weights:
        name, shape, op = weight.name, weight.shape, stored[weight.name]
        spellings[name + SCALES_SUFFIX] = [
            _spell_scales(weight, s) for s in spellings.get(name, [name])
        ]
        with CONTEXT, ir.InsertionPoint(op), op.location:
            codes = _checked_weight(name, shape, F8E4M3FN)
            scales = _checked_weight(name + SCALES_SUFFIX, fp8_layout.scales_shape(shape), F32)
            op.result.replace_all_uses_with(
                ops.dequantize(codes, scales, fp8_layout.block_of(shape))
            )
        op.erase()
    dataclasses.replace(naming, spellings=spellings).record(program)
    program.set(DEFAULT_PRECISION, "fp8")


def _checked_weight(name: str, shape: Sequence[int], dtype: DType) -> ir.Value:
    with Source(operation=f"the weight {name}").location():
        return ops.elementwise("finite", ops.weight(name, shape, dtype))


def _spell_scales(weight: Parameter, spelling: Spelling) -> Spelling:
    if scales := fp8_layout.spell_scales(spelling, weight.shape):
        return scales
    raise CompileError(
        f"cannot read {weight.name} in FP8: checkpoints hold it in parts that cut through its "
        f"blocks of {fp8_layout.BLOCK_SIZE}"
    )
