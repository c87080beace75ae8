"""What crosses between PyTorch and a graph: tensors with their strides and aliases, and sizes."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload

from oarlock.torch_import.symbols import SYMBOLIC, expression
from oarlock_dialects.errors import CompileError

# The value of each symbol in one call.
Numbers = Mapping[sympy.Symbol, int]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes of a traced tensor, from the longest stride to the shortest."""
    strides: Any = tensor.stride()
    hints = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in strides]
    moving = [
        axis for axis, size in enumerate(tensor.shape) if expression(size) != 1 and hints[axis]
    ]
    ordered = iter(sorted(moving, key=lambda axis: -hints[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(tensor.ndim)]


def _viewed(node: fx.Node) -> fx.Node | None:
    """The tensor of which a node is a view, or a list of views."""
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):
        return None
    if node.target is operator.getitem:
        return source if _viewed(source) else None
    return source if isinstance(node.target, OpOverload) and node.target.is_view else None


def _root(node: fx.Node) -> fx.Node:
    while source := _viewed(node):
        node = source
    return node


class Boundary:
    """It leaves the graph with only the results that have to be computed.

    A result that is a view of an input, or shares memory with another, stays a view in PyTorch.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.inputs: list[fx.Node] = list(module.graph.find_nodes(op="placeholder"))
        for node in module.graph.nodes:
            traced = node.meta.get("val")
            if isinstance(traced, torch.Tensor) and traced.device.type != "cpu":
                raise CompileError(
                    f"the backend oarlock takes tensors on the CPU, but one is on {traced.device}; "
                    "use oarlock.compile for a GPU"
                )
        # For each symbol: PyTorch's number that holds it, and how a call's arguments give it.
        self.symbols: dict[sympy.Symbol, tuple[torch.SymInt, Callable[[Sequence[Any]], int]]] = {}
        for position, node in enumerate(self.inputs):
            traced = node.meta.get("val")
            if isinstance(traced, torch.SymInt):
                self._find_symbol(traced, operator.itemgetter(position))
            for axis, size in enumerate(traced.shape if isinstance(traced, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    self._find_symbol(size, _axis_of(position, axis))

        (output,) = module.graph.find_nodes(op="output")
        self._results: Sequence[Any] = output.args[0]
        nodes = {node for node in self._results if isinstance(node, fx.Node)}
        self._shares = Counter(map(_root, nodes))
        self.computed: list[fx.Node] = []
        self._views: dict[fx.Node, None] = {}
        self._formulas: dict[fx.Node, sympy.Basic] = {}
        fx.node.map_arg(self._results, self._classify)
        output.args = (tuple(self.computed),)
        has_effects = any(
            node.op == "call_function" and node.is_impure() for node in module.graph.nodes
        )
        self.needs_program = bool(self.computed) or has_effects

    def _find_symbol(self, number: torch.SymInt, read: Callable[[Sequence[Any]], int]) -> None:
        offset, term = expression(number).as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self.symbols:
            first, step = int(offset), int(scale)
            self.symbols[symbol] = number, lambda args: (read(args) - first) // step

    def _classify(self, node: fx.Node) -> fx.Node:
        traced, root = node.meta.get("val"), _root(node)
        if node.op == "placeholder" or node in self._views or node in self.computed:
            return node
        is_number = isinstance(traced, (*SYMBOLIC, int, float))
        if is_number and expression(traced).free_symbols <= self.symbols.keys():
            self._formulas[node] = expression(traced)
        elif node is not root and (root.op == "placeholder" or self._shares[root] > 1):
            fx.node.map_arg((node.args, node.kwargs), self._classify)
            self._views[node] = None
        else:
            self.computed.append(node)
        return node

    def numbers(self, args: Sequence[Any]) -> Numbers:
        return {symbol: read(args) for symbol, (_, read) in self.symbols.items()}

    def results(self, args: Sequence[Any], numbers: Numbers, computed: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, args, strict=True))
        values.update(zip(self.computed, computed, strict=True))
        for node, formula in self._formulas.items():
            values[node] = _evaluate(formula, numbers)
        for node in self._views:
            operands, settings = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*operands, **settings)  # type: ignore[operator]
        return [values[x] if isinstance(x, fx.Node) else x for x in self._results]


def _axis_of(position: int, axis: int) -> Callable[[Sequence[Any]], int]:
    return lambda args: args[position].shape[axis]


def _evaluate(formula: sympy.Basic, numbers: Numbers) -> bool | int | float:
    if formula in numbers:
        return numbers[formula]
    value = formula.xreplace({symbol: sympy.Integer(x) for symbol, x in numbers.items()})
    return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)
