"""Compiles one of AOTAutograd's graphs. Parameters are inputs, since they change between calls."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from mlir import ir

from oarlock.importing import import_mode
from oarlock.importing.dimensions import UNBOUNDED
from oarlock.in_process.executables import load_program
from oarlock.op_builders import scope, views
from oarlock.op_builders.promotion import Computed, convert, dtype_of
from oarlock.torch_import import failures
from oarlock.torch_import.arrays import to_array, to_dtype, to_tensor
from oarlock.torch_import.dynamo.boundary import Boundary, Numbers, memory_order
from oarlock.torch_import.graph import Deferred, GraphImporter
from oarlock.torch_import.symbols import SYMBOLIC, Symbols
from oarlock_dialects import operations, ops
from oarlock_dialects.dtypes import I64, U8
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.randomness import keyed
from oarlock_dialects.ops.views import inverse

# The least and the greatest value of each symbol.
_Bounds = Mapping[sympy.Symbol, tuple[int, int]]
_NO_KEY = np.zeros((), I64)


def compile_for_range(boundary: Boundary, numbers: Numbers) -> Compiled:
    """For all the sizes that PyTorch's guards let through, and perhaps more."""
    bounds = {}
    for symbol, (number, _) in boundary.symbols.items():
        known = number.node.shape_env.var_to_range[symbol]
        low, high = bounds[symbol] = int(max(known.lower, 0)), int(min(known.upper, UNBOUNDED))
        if not low <= numbers[symbol] <= high:
            raise CompileError(f"the integer {numbers[symbol]} cannot be a size")
    return Compiled(boundary, numbers, bounds, Symbols({symbol: str(symbol) for symbol in bounds}))


def compile_for_sizes(boundary: Boundary, numbers: Numbers) -> Compiled:
    bounds = {symbol: (value, value) for symbol, value in numbers.items()}
    return Compiled(boundary, {}, bounds, _FixedSymbols(numbers))


class _FixedSymbols(Symbols):
    def __init__(self, numbers: Numbers) -> None:
        super().__init__({symbol: str(symbol) for symbol in numbers})
        self._sizes.update(numbers)
        self._numbers = {symbol: sympy.Integer(value) for symbol, value in numbers.items()}

    def require(self, condition: Any, problem: str) -> None:
        if not self._evaluate(self._known(condition), {}):
            raise CompileError(problem)

    def _evaluate(self, formula: sympy.Basic, _: Mapping[str, int]) -> Any:
        return formula.xreplace(self._numbers)


class Compiled:
    def __init__(
        self, boundary: Boundary, dimensions: Numbers, bounds: _Bounds, symbols: Symbols
    ) -> None:
        """`dimensions` has the example of each symbol that stays dynamic."""
        self._bounds, self._dimensions = bounds, list(dimensions)
        # Of each tensor that is read: its position, and the order of its axes in memory.
        self._inputs: list[tuple[int, list[int]]] = []
        # Of each result: the way back from that order, or None for a number.
        self._outputs: list[list[int] | None] = []
        importer = GraphImporter()
        with scope.building() as builder, import_mode.importing(import_mode.Mode(trains=True)):
            for symbol, example in dimensions.items():
                size = builder.dimension(str(symbol), *bounds[symbol], example)
                # No tensor need have this size alone, so an empty one carries it.
                builder.input(str(symbol), [size, 0], U8)
            key = builder.input("key", [], I64)
            operands = [
                self._operand(position, node.meta.get("val"), symbols)
                for position, node in enumerate(boundary.inputs)
            ]
            with keyed(key):
                results = importer.run(boundary.module, operands, symbols)
            if importer.failures:
                raise CompileError(failures.report(importer.failures))
            self._draws = operations.is_used(key)
            pairs = zip(results, boundary.computed, strict=True)
            outputs = [self._output(result, node.meta["val"]) for result, node in pairs]
            named = {f"output{n}": x for n, x in enumerate([*outputs, *importer.checks])}
            program = builder.finish(named)
        self._run = load_program(program)

    def _operand(self, position: int, traced: Any, symbols: Symbols) -> Any:
        if isinstance(traced, torch.Tensor):
            return Deferred(functools.partial(self._input, position, traced, symbols))
        return Deferred(lambda: symbols.scalar(traced)) if isinstance(traced, SYMBOLIC) else traced

    def _input(self, position: int, traced: torch.Tensor, symbols: Symbols) -> ir.Value:
        order, shape = memory_order(traced), symbols.shape(traced)
        stored = [shape[axis] for axis in order]
        value = scope.builder().input(f"input{position}", stored, to_dtype(traced.dtype))
        self._inputs.append((position, order))
        return ops.transpose(value, inverse(order))

    def _output(self, result: Any, traced: Any) -> ir.Value:
        if isinstance(traced, torch.Tensor):
            order = memory_order(traced)
            self._outputs.append(inverse(order))
            return views.permute(result, order)
        self._outputs.append(None)
        return result.value if isinstance(result, Computed) else convert(result, dtype_of(result))

    def serves(self, numbers: Numbers) -> bool:
        return all(low <= numbers[symbol] <= high for symbol, (low, high) in self._bounds.items())

    def __call__(self, args: Sequence[Any], numbers: Numbers) -> list[Any]:
        sizes = [np.empty((numbers[symbol], 0), U8) for symbol in self._dimensions]
        # From PyTorch's generator, so that `torch.manual_seed` makes the draws repeatable.
        key = torch.randint(2**63 - 1, (), device="cpu").numpy() if self._draws else _NO_KEY
        arrays = [to_array(args[position]).transpose(order) for position, order in self._inputs]
        return [
            data.item() if order is None else to_tensor(data.transpose(order))
            for data, order in zip(self._run(*sizes, key, *arrays), self._outputs, strict=False)
        ]
