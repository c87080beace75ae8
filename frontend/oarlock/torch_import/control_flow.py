"""`torch.cond` and `torch.while_loop`, whose parts are graphs of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from mlir import ir
from torch import fx

from oarlock.op_builders import views
from oarlock.op_builders.promotion import convert, dtype_of
from oarlock.torch_import.symbols import SYMBOLIC, Symbols
from oarlock_dialects import control_flow
from oarlock_dialects.dtypes import BOOL

# Imports a graph on some operands, and gives its outputs.
Run = Callable[[fx.GraphModule, Sequence[Any]], Sequence[Any]]


def _cond(run: Run, symbols: Symbols, traced: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    predicate, on_true, on_false, operands = args
    merged = control_flow.cond(
        _predicate(predicate),
        lambda: _tensors(run(on_true, operands)),
        lambda: _tensors(run(on_false, operands)),
    )
    return _as_traced(merged, traced, symbols)


def _while_loop(
    run: Run, symbols: Symbols, traced: Sequence[Any], args: Sequence[Any]
) -> list[Any]:
    goes_on, body, start, fixed = args

    def call(graph: fx.GraphModule, variables: Sequence[ir.Value]) -> Sequence[Any]:
        expected = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        return run(graph, [*_as_traced(variables, expected[: len(variables)], symbols), *fixed])

    ends = control_flow.while_loop(
        lambda variables: _predicate(*call(goes_on, variables)),
        lambda variables: _tensors(call(body, variables)),
        _tensors(start),
    )
    return _as_traced(ends, traced, symbols)


def _predicate(given: Any) -> ir.Value:
    return views.reshape(convert(given, BOOL), [])


def _tensors(items: Sequence[Any]) -> list[ir.Value]:
    return [
        x if isinstance(x, ir.Value) else convert(x, dtype_of(x)) for x in items if x is not None
    ]


def _as_traced(values: Sequence[ir.Value], traced: Sequence[Any], symbols: Symbols) -> list[Any]:
    """Where PyTorch has a number, that is read from the tensor."""
    rest = iter(values)

    def like(example: Any) -> Any:
        value = None if example is None else next(rest)
        if isinstance(example, SYMBOLIC) and value is not None:
            return symbols.read(example, value)
        return value if isinstance(example, torch.Tensor) else example

    return list(map(like, traced))


# By the name of PyTorch's higher-order op.
CONTROL_FLOW: Mapping[str, Callable[[Run, Symbols, Sequence[Any], Sequence[Any]], list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
}
