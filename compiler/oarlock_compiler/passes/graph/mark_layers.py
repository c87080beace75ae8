from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.recipes import SCHEMES
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.graph import layer_codes
from oarlock_compiler.passes.graph.layers import Layer, has_derivative, weight_of
from oarlock_compiler.passes.graph.recipe_choice import RecipePass
from oarlock_compiler.passes.graph.set_precision import SetPrecision
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import tensors
from oarlock_dialects.operations import rebuild
from oarlock_dialects.ops.linear import FORWARD, linear
from oarlock_dialects.ops.quantizing import straight_through
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class MarkLayers(RecipePass):
    """In a function with a derivative, makes each matmul that a recipe takes an `oar.linear`.

    Its gradients are then such ops too, which tell `quantize` the role of each factor. A layer's
    weight is a constant, a trained state, or an input that the function is differentiated by.
    An embedding reads codes at once, and its gradient passes straight through to the table.
    """

    name = "mark-layers"

    def run(self, program: Program) -> None:
        if not has_derivative(program.main()):
            return
        SetPrecision("f32").run(program)
        chosen, constants = self._assign(program), find_constants(program.main())
        for layer, recipe in chosen.items():
            _round_table(layer, recipe, layer.weight in constants)
            for op in layer.matmuls:
                weight, axis = weight_of(op)
                with ir.InsertionPoint(op), op.location:
                    marked = linear(FORWARD, op.operands[0], weight, bool(axis), layer.name, recipe)
                    op.result.replace_all_uses_with(marked)
        clean_up(program)


def _round_table(layer: Layer, recipe: str, is_constant: bool) -> None:
    form = SCHEMES[recipe].square_weights or SCHEMES[recipe].weights
    # A table is read in whichever form its head needs.
    axis = weight_of(layer.matmuls[0])[1] if layer.matmuls else 1
    for op in layer.gathers:
        with ir.InsertionPoint(op), op.location:
            if is_constant:
                table = layer_codes.constant_codes(layer.weight, layer.weight_name, form, axis)
            else:
                table = layer_codes.strict_codes(layer.weight, form, axis)
            rounded = layer_codes.table_rows(op, layer, table)
            wide = rebuild(op, list(op.operands), tensors.shape(op.result))
            op.result.replace_all_uses_with(straight_through(rounded, wide))
