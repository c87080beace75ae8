"""The table from ATen overloads to the functions that build them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from mlir import ir
from torch._ops import OpOverload

from oarlock.importing import import_mode
from oarlock.op_builders.promotion import Computed
from oarlock.torch_import.arrays import to_dtype
from oarlock_dialects.complexes import is_complex
from oarlock_dialects.errors import CompileError

Lowering = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
# These take their place in a model that is differentiated.
TRACKED: dict[str, Lowering] = {}
# The ops whose lowerings are right for complex numbers too, in all their overloads.
TAKING_COMPLEX: set[str] = set()

# These arguments say where or how a result is stored or computed, and never what it is.
_IGNORED = frozenset(
    {"layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "requires_grad"}
    | {"implicit", "sparse_grad", "cudnn_enable", "cudnn_enabled", "stable", "sorted", "path"}
)


def lower(overloads: str, function: Lowering, table: dict[str, Lowering] = LOWERINGS) -> None:
    """`overloads` is a list such as "relu add.Tensor prims::iota".

    The function gets every argument of the schema that is not ignored, with defaults filled in and
    dtypes as NumPy's. Keyword-only arguments are passed by name, the others by position.
    """
    for overload in overloads.split():
        namespace, _, name = overload.rpartition("::")
        key = f"{namespace or 'aten'}.{name if '.' in name else f'{name}.default'}"
        assert key not in table, f"{key} has two lowerings"
        table[key] = function


def lowers(overloads: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        lower(overloads, function)
        return function

    return register


def take_complex(names: str) -> None:
    """A view's name stands for its `_copy` too."""
    TAKING_COMPLEX.update(name + suffix for name in names.split() for suffix in ("", "_copy"))


def _is_complex(item: object) -> bool:
    if isinstance(item, torch.dtype):
        return item.is_complex
    return isinstance(item, complex) or (isinstance(item, ir.Value) and is_complex(item))


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, bool, Any, bool]]:
    """Each argument's name, whether it is keyword-only, its default, and whether it is a size."""
    return [
        (
            item.name,
            item.kwarg_only,
            item.default_value,
            "int" in str(item.type) and item.name != "index",
        )
        for item in op._schema.arguments
    ]


def bind(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = [], {}
    for position, (name, is_keyword, default, is_size) in enumerate(_parameters(op)):
        if name in _IGNORED:
            continue
        value = args[position] if position < len(args) else kwargs.get(name, default)
        items = value if isinstance(value, list | tuple) else [value]
        if is_size and any(isinstance(item, Computed) for item in items):
            raise CompileError(f"its {name} depends on the data, or on a float")
        if op._opname not in TAKING_COMPLEX and any(map(_is_complex, items)):
            raise CompileError("is not supported for complex numbers")
        value = to_dtype(value) if isinstance(value, torch.dtype) else value
        if is_keyword:
            keywords[name] = value
        else:
            positional.append(value)
    return positional, keywords


def call_lowering(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    positional, keywords = bind(op, args, kwargs)
    table = TRACKED if str(op) in TRACKED and import_mode.current().trains else LOWERINGS
    return table[str(op)](*positional, **keywords)
