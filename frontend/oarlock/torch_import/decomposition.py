"""Traces PyTorch's decomposition of one op, for the ops that have no lowering of their own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mlir import ir
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from oarlock.op_builders import scope
from oarlock.op_builders.promotion import Computed
from oarlock.torch_import import mutation
from oarlock.torch_import.arrays import TORCH_DTYPES
from oarlock.torch_import.lowerings import LOWERINGS
from oarlock.torch_import.quiet import quietly
from oarlock.torch_import.symbols import Symbols
from oarlock_dialects import sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, Symbolic

_OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


@dataclass(frozen=True)
class Decomposition:
    """A graph whose inputs are the op's `variables`, and whose outputs are its results."""

    module: fx.GraphModule
    symbols: Symbols


def variables(arguments: object) -> list[Any]:
    """The tensors and dynamic sizes among an op's arguments."""
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, ir.Value | Symbolic)]


def cache_key(op: OpOverload, arguments: object) -> tuple[OpOverload, str]:
    return op, repr(pytree.tree_map_only(ir.Value, lambda value: value.type, arguments))


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, OpOverload) and str(op) not in LOWERINGS and not op._schema.is_mutable
    }


class _FakeValues:
    """Stand-ins in a shape environment of their own, so that the user's program is untouched."""

    def __init__(self) -> None:
        self.environment = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)
        self.names: dict[Any, str] = {}
        self._numbers: dict[str, torch.SymInt | int] = {}

    def fake(self, variable: ir.Value | Symbolic) -> Any:
        if isinstance(variable, Symbolic):
            return self._size(variable)
        shape, dtype = tensors.describe_type(variable.type)
        with self.mode:
            return torch.empty([self._size(size) for size in shape], dtype=TORCH_DTYPES[dtype])

    def _size(self, size: Size) -> Any:
        return sizes.fold(size, self._leaf, lambda name, left, right: _OPERATORS[name](left, right))

    def _leaf(self, leaf: int | str) -> Any:
        if isinstance(leaf, int):
            return leaf
        if leaf not in self._numbers:
            hint = max(scope.builder().ranges.dimensions[leaf].example, 2)
            symbol = self.environment.create_symbol(hint, ConstantSource(leaf), DimDynamic.DYNAMIC)
            self.names[symbol] = leaf
            self._numbers[leaf] = self.environment.create_symintnode(symbol, hint=hint)
        return self._numbers[leaf]


def trace(op: OpOverload, args: object, kwargs: object) -> Decomposition:
    if op not in decomposition_table and not op._can_decompose():
        raise CompileError("is not supported")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if any(isinstance(leaf, Computed) for leaf in leaves):
        raise CompileError("is not supported with a number that is computed at run time")

    def call(*fakes: object) -> object:
        remaining = iter(fakes)
        filled = [next(remaining) if isinstance(x, ir.Value | Symbolic) else x for x in leaves]
        positional, keywords = pytree.tree_unflatten(filled, structure)
        return pytree.tree_leaves(op(*positional, **keywords))

    values = _FakeValues()
    try:
        fakes = [values.fake(variable) for variable in variables(leaves)]
        # With oneDNN on, a recurrent layer would decompose into one of that library's own ops.
        portable = torch.backends.mkldnn.flags(enabled=False)
        with quietly(), portable, values.mode, enable_python_dispatcher():
            module = make_fx(call, _table())(*fakes)
            if mutation.needs_functionalizing(module):
                module = make_fx(torch.func.functionalize(module), _table())(*fakes)
    except Exception as error:
        raise CompileError("is not supported") from error
    symbols = Symbols(values.names)
    for guard in values.environment.guards:
        symbols.require(guard.expr, "is not supported at every size: its decomposition fails")
    return Decomposition(module, symbols)
