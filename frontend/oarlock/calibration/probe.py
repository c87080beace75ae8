"""A model that computes each layer both wide and quantized, and is told at run time which to use.

One compilation thus serves every trial.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock.calibration.comparison import Run, relative_rms
from oarlock.calibration.running import Runner, compile_plain_call, graph_passes
from oarlock.files.npz import Arrays
from oarlock_compiler.features.recipes import SCHEMES, Recipe
from oarlock_compiler.passes.graph.derive_step import DeriveStep
from oarlock_compiler.passes.graph.layers import Layer, has_derivative
from oarlock_compiler.passes.graph.quantize import Quantize
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import (
    Program,
    finish_function,
    input_attributes,
    output_names,
    returned,
)
from oarlock_dialects.scopes import has_control_flow
from oarlock_dialects.sizes import Size

_PREFIX = "probe#"


@dataclass(frozen=True)
class _SwitchedQuantize(Quantize):
    """Lets `add_switches` see the layers and their recipes just before they are quantized."""

    add_switches: Callable[[dict[Layer, str]], None] = lambda chosen: None

    def _choose(self, layers: list[Layer]) -> dict[Layer, str]:
        chosen = super()._choose(layers)
        self.add_switches(chosen)
        return chosen


class Probe:
    def __init__(self, imported: Program, recipe: Recipe) -> None:
        if has_derivative(imported.main()):
            raise CompileError("calibrate measures a recipe's layers, but not in a derivative")
        if has_control_flow(imported.main()):
            raise CompileError("calibrate cannot measure a model that has cond or while_loop")
        # Of the layers that are quantized, by name.
        self.recipes: dict[str, str] = {}
        self.aliases: dict[str, set[str]] = {}
        # For each use of a layer, the outputs that sum its squared errors and values.
        self._meters: list[tuple[str, str, str]] = []
        self._products: Size = 0
        passes = [step for step in graph_passes(recipe) if not isinstance(step, DeriveStep)]
        place = next(n for n, step in enumerate(passes) if isinstance(step, Quantize))
        # The generation step is split off first, since it could not take the switches.
        switched = _SwitchedQuantize(recipe.name, recipe.overrides, self._add_switches)
        passes[place : place + 1] = [DeriveStep(), switched]
        self._runner = Runner(compile_plain_call(imported, passes))

    def quantizing(self, names: Collection[str]) -> Run:
        """The model with only these layers quantized."""
        return functools.partial(self._run, names, None)

    def metering(self, errors: dict[str, float]) -> Run:
        """The wide model. A run fills `errors` with that of each layer, were it quantized."""
        return functools.partial(self._run, (), errors)

    def products(self, dimensions: Mapping[str, int]) -> int:
        """The multiplications in the layers of one call."""
        return sizes.evaluate(self._products, dimensions)

    def _run(
        self, quantized: Collection[str], errors: dict[str, float] | None, calls: Iterable[Arrays]
    ) -> Iterator[Arrays]:
        switches = {_PREFIX + name: np.array(name in quantized) for name in self.recipes}
        sums = {name: np.zeros(2) for name in self.recipes}
        for outputs in self._runner(call | switches for call in calls):
            if errors is not None:
                for layer, *meters in self._meters:
                    sums[layer] += [outputs[name].sum(dtype=np.float64) for name in meters]
                errors |= {name: relative_rms(*pair.tolist()) for name, pair in sums.items()}
            yield {name: array for name, array in outputs.items() if not name.startswith(_PREFIX)}

    def _add_switches(self, chosen: dict[Layer, str]) -> None:
        switches: dict[str, ir.Value] = {}
        meters: dict[str, ir.Value] = {}
        if not (quantized := [layer for layer, name in chosen.items() if name in SCHEMES]):
            return
        main = quantized[0].weight.owner.operation.parent
        inputs, outputs = input_attributes(main), output_names(main)
        for layer in quantized:
            self.recipes[layer.name] = chosen[layer]
            self.aliases.setdefault(layer.name, set()).update(layer.aliases())
            if layer.name not in switches:
                flag = tensors.tensor_type((), dtypes.BOOL)
                switches[layer.name] = operations.body(main).add_argument(flag, main.location)
            for op in (*layer.matmuls, *layer.gathers):
                error, size = (f"{_PREFIX}{len(meters) + n}" for n in range(2))
                meters[error], meters[size] = _switch(op, switches[layer.name])
                self._meters.append((layer.name, error, size))
            for op in layer.matmuls:
                self._products += (
                    tensors.element_count(op.result) * tensors.shape(op.operands[1])[0]
                )

        results = [*returned(main), *meters.values()]
        operations.ops_in(operations.body(main))[-1].erase()
        finish_function(main, results)
        inputs += [{"oar.name": _PREFIX + name} for name in switches]
        main.attributes["arg_attrs"] = operations.to_attribute(inputs)
        main.attributes["res_attrs"] = operations.to_attribute(
            [{"oar.name": name} for name in (*outputs, *meters)]
        )


def _switch(op: ir.Operation, is_quantized: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Gives an op a twin that stays wide. Returns each row's squared error and squared size."""
    uses = [(use.owner, use.operand_number) for use in op.result.uses]
    shape = tensors.shape(op.result)
    with ir.InsertionPoint.after(op), op.location:
        wide = operations.rebuild(op, list(op.operands), shape)
        chosen = ops.select(ops.broadcast(is_quantized, shape, []), op.result, wide)
        error, size = (
            ops.reduce("sum", ops.elementwise("mul", value, value), [len(shape) - 1])
            for value in (ops.elementwise("sub", op.result, wide), wide)
        )
    for user, position in uses:
        user.operands[position] = chosen
    return error, size
