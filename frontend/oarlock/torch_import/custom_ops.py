"""Imports a `torch.library` op as `oar.custom`, for a kernel to be bound to."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mlir import ir
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from oarlock.op_builders.promotion import Computed
from oarlock.torch_import.arrays import to_dtype
from oarlock.torch_import.lowerings import LOWERINGS
from oarlock.torch_import.symbols import Symbols
from oarlock_dialects import tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.custom import custom
from oarlock_dialects.sizes import Symbolic

_PYTORCHS_OWN = ("aten", "prim", "prims")


def is_custom(op: OpOverload) -> bool:
    """An op that says how others compute it needs no kernel."""
    is_known = str(op) in LOWERINGS or op in decomposition_table or op._can_decompose()
    return op.namespace not in _PYTORCHS_OWN and not is_known


def refuse_writing(target: object, args: Sequence[Any]) -> None:
    """PyTorch wraps a custom op that writes to its arguments."""
    if str(target).startswith("auto_functionalized"):
        raise CompileError(f"the custom op {args[0].name()} must write to none of its arguments")


def import_custom(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any, symbols: Symbols
) -> Any:
    """The results have the types that the op's fake kernel gave."""
    results, structure = pytree.tree_flatten(traced)
    if op._schema.is_mutable or not all(isinstance(x, torch.Tensor) for x in results):
        raise CompileError("is a custom op, so it must return only tensors and write to none")
    inputs: list[ir.Value] = []
    dynamic: list[Symbolic] = []

    def encode(item: object) -> object:
        if isinstance(item, ir.Value):
            inputs.append(item)
            return {"tensor": len(inputs) - 1}
        if isinstance(item, Symbolic):
            dynamic.append(item)
            return {"size": len(dynamic) - 1}
        if isinstance(item, torch.dtype):
            return {"dtype": to_dtype(item).name}
        if isinstance(item, Computed):
            raise CompileError("is a custom op, so a number computed at run time must be a tensor")
        return str(item)

    positional, named = [], []
    for position, parameter in enumerate(op._schema.arguments):
        default = kwargs.get(parameter.name, parameter.default_value)
        value = args[position] if position < len(args) else default
        if "Tensor" in str(parameter.type):
            positional.append(value)
        else:
            named.append([parameter.name, value])
    settings = json.dumps([positional, named], default=encode)
    types = [tensors.tensor_type(tuple(symbols.shape(x)), to_dtype(x.dtype)) for x in results]
    sizes = tensors.sizes_attribute(dynamic) if dynamic else None
    values = custom(op._name, inputs, types, settings=settings, sizes=sizes)
    return pytree.tree_unflatten(values, structure)
