from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.recipes import SCHEMES, Scheme
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.graph import layer_codes
from oarlock_compiler.passes.graph.layers import Layer, weight_of
from oarlock_compiler.passes.graph.linear_products import quantize_linear_ops
from oarlock_compiler.passes.graph.recipe_choice import LAYERS, RecipePass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import explain
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects.program import Program

__all__ = ["LAYERS", "Quantize"]


@dataclass(frozen=True)
class Quantize(RecipePass):
    """Turns each f32 matmul with a constant matrix into an `oar.scaled_matmul`, by a recipe.

    An embedding reads the codes of its table, which a tied head shares. An input that several
    layers read is quantized once. A weight that is `oar.dequantize` of codes in the recipe's format
    keeps those codes, and the layers that such a model holds wide stay wide.

    Where `mark-layers` has chosen the recipes, it turns each `oar.linear` instead, and no other op.
    """

    name = "quantize"

    def run(self, program: Program) -> None:
        if program.get(LAYERS) is None:
            for layer, name in self._assign(program).items():
                _quantize_layer(layer, SCHEMES[name])
        else:
            quantize_linear_ops(program)
        if Training.of(program) is None:
            cause = "takes its scales from the call itself: only a training step has a history"
            layers = (x for x in program.get(LAYERS) if x["recipe"] in SCHEMES)
            delayed = (x["name"] for x in layers if SCHEMES[x["recipe"]].is_delayed)
            explain(program, self.name, [(name, cause) for name in delayed])
        rewrite(program, *SIMPLIFICATIONS)


def _quantize_layer(layer: Layer, scheme: Scheme) -> None:
    # By the axis that a sum runs along. A table is read in whichever form its head needs.
    forms = {
        axis: layer_codes.constant_codes(layer.weight, layer.weight_name, scheme.weights, axis)
        for axis in dict.fromkeys([weight_of(op)[1] for op in layer.matmuls] or [1])
    }
    for op in layer.matmuls:
        value, axis = op.operands[0], weight_of(op)[1]
        with ir.InsertionPoint(op), op.location:
            weight = forms[axis].transposed([axis, 1 - axis])
            rows = scheme.activations and layer_codes.row_codes(value, scheme.activations)
            op.result.replace_all_uses_with(layer_codes.multiply(rows or value, weight))
    for op in layer.gathers:
        with ir.InsertionPoint(op), op.location:
            table = next(iter(forms.values()))
            op.result.replace_all_uses_with(layer_codes.table_rows(op, layer, table))
