from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.graph.layers import EMBEDDING, LINEAR, Layer, find_layers, weight_of
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import explain, remark
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_compiler.recipes import SCHEMES, WIDE, Recipe, Scheme, check_precision
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.dtypes import F4E2M1FN
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import WHOLE, Format, block_counts
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.ops.experts import ROUTED, has_factors
from oarlock_dialects.ops.quantizing import Scaled
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.program import Program

# On the module: each layer's name, kind and recipe.
LAYERS = "oar.layers"


@dataclass(frozen=True)
class Quantize(Pass):
    """Turns each f32 matmul with a constant matrix into an `oar.scaled_matmul`, by a recipe.

    An embedding reads the codes of its table, which a tied head shares. An input that several
    layers read is quantized once. A weight that is `oar.dequantize` of codes in the recipe's format
    keeps those codes, and the layers that such a model holds wide stay wide.
    """

    name = "quantize"
    rounds = True
    recipe: str = "fp8"
    # On a command line, `PATTERN:RECIPE,PATTERN:RECIPE`.
    overrides: Mapping[str, str] | str = ""

    def __post_init__(self) -> None:
        check_precision(Recipe(self.recipe, self._overrides()))

    def _overrides(self) -> Mapping[str, str]:
        if not isinstance(self.overrides, str):
            return self.overrides
        return dict(entry.rpartition(":")[::2] for entry in self.overrides.split(",") if entry)

    def run(self, program: Program) -> None:
        main = program.main()
        _put_weights_on_the_right(main)
        layers = find_layers(main, program)
        chosen = self._choose(layers)
        self._explain_the_rest(program, layers)
        reasons = ((x, self._reason(x, name)) for x, name in chosen.items())
        explain(program, self.name, [(_place_of(x), reason) for x, reason in reasons if reason])
        for layer, name in chosen.items():
            if name in SCHEMES:
                _quantize_layer(layer, SCHEMES[name])
        entries = [{"name": x.name, "kind": x.kind, "recipe": name} for x, name in chosen.items()]
        program.set(LAYERS, entries)
        rewrite(program, *SIMPLIFICATIONS)

    def _choose(self, layers: list[Layer]) -> dict[Layer, str]:
        chosen = dict.fromkeys(layers, WIDE)
        if scheme := SCHEMES.get(self.recipe):
            stored = [x for x in layers if _stored_codes(x.weight, scheme.weights, 1)]
            for layer in layers:
                if layer in stored or (layer.kind == LINEAR and not stored):
                    chosen[layer] = self.recipe
                elif layer.kind != LINEAR:
                    chosen[layer] = scheme.tables or WIDE
        for pattern, name in self._overrides().items():
            matched = [layer for layer in layers if layer.matches(pattern)]
            if not matched:
                raise CompileError(_matches_nothing(pattern, layers))
            chosen |= dict.fromkeys(matched, name if name in SCHEMES else WIDE)
        return chosen

    def _reason(self, layer: Layer, chosen: str) -> str | None:
        """Why a layer does not have the recipe."""
        outcome = "stays wide" if chosen == WIDE else f"is in {chosen}"
        for pattern, name in reversed(list(self._overrides().items())):
            if layer.matches(pattern):
                return f"{outcome}, by the override {pattern}={name}"
        if chosen == self.recipe or self.recipe not in SCHEMES:
            return None
        if layer.kind == LINEAR:
            return f"{outcome}: the checkpoint has other layers in {self.recipe}, and not this one"
        kind = "embeddings" if layer.kind == EMBEDDING else "heads"
        return f"{outcome}, as {kind} do under {self.recipe} unless an override names them"

    def _explain_the_rest(self, program: Program, layers: list[Layer]) -> None:
        main = program.main()
        constants = find_constants(main)
        taken = {op.result for layer in layers for op in layer.matmuls}
        left_out: dict[str, list[ir.Operation]] = {}
        for op in operations.ops_in(operations.body(main)):
            if not has_factors(op) or op.result in taken or op.result in constants:
                continue
            if op.name == "oar.conv":
                left_out.setdefault("the recipes are for matmuls, not convolutions", []).append(op)
            elif op.name == ROUTED:
                left_out.setdefault("no recipe covers a stack of experts", []).append(op)
            elif op.name == "oar.matmul" and tensors.shape(op.operands[0])[-1] != 1:
                left_out.setdefault("neither factor is one constant f32 matrix", []).append(op)
        for reason, (first, *others) in left_out.items():
            more = f", with {len(others)} more like it" if others else ""
            remark(program, self.name, first, f"stays wide{more}: {reason}")


def _place_of(layer: Layer) -> str:
    return operations.where([*layer.matmuls, *layer.gathers][0])


def _matches_nothing(pattern: str, layers: list[Layer]) -> str:
    names = [layer.name for layer in layers]
    nearest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
    hint = f"the nearest names are {nearest}" if names else "the model has none to quantize"
    return f"the override {pattern!r:.80} matches no layer; {hint}"


def _put_weights_on_the_right(function: ir.Operation) -> None:
    constants = find_constants(function)
    for op in operations.ops_in(operations.body(function)):
        if op.name != "oar.matmul" or op.operands[1] in constants:
            continue
        weight, other = op.operands
        *batch, last = range(tensors.rank(other))
        repeated = producer(weight, "oar.broadcast")
        if repeated and attribute(repeated, "axes") == (last - 1, last):
            weight = repeated.operands[0]
        if weight in constants and tensors.rank(weight) == 2 and tensors.shape(weight)[1] != 1:
            swap = [*batch[:-1], last, last - 1]
            with ir.InsertionPoint(op), op.location:
                product = ops.matmul(ops.transpose(other, swap), _transposed(weight))
                op.result.replace_all_uses_with(ops.transpose(product, swap))
            op.erase()


def _transposed(matrix: ir.Value) -> ir.Value:
    earlier = producer(matrix, "oar.transpose")
    return earlier.operands[0] if earlier else ops.transpose(matrix, [1, 0])


def _quantize_layer(layer: Layer, scheme: Scheme) -> None:
    # By the axis that a sum runs along. A table is read in whichever form its head needs.
    forms: dict[int, Scaled] = {}
    for axis in dict.fromkeys([weight_of(op)[1] for op in layer.matmuls] or [1]):
        origin = Source(operation=f"the weight {layer.weight_name}")
        with ir.InsertionPoint.after(layer.weight.owner.operation), origin.location():
            forms[axis] = _finite_codes(layer.weight, scheme.weights, axis)
    for op in layer.matmuls:
        axis = weight_of(op)[1]
        with ir.InsertionPoint(op), op.location:
            weight = forms[axis].transposed([axis, 1 - axis])
            op.result.replace_all_uses_with(_multiply(op.operands[0], scheme.activations, weight))
    for op in layer.gathers:
        with ir.InsertionPoint(op), op.location:
            table = next(iter(forms.values()))
            # The target packs the codes that a matmul reads.
            if scheme.weights.element == F4E2M1FN and not layer.matmuls:
                table = dataclasses.replace(table, codes=_in_pairs(table.codes))
            op.result.replace_all_uses_with(_gather(op, table))


def _in_pairs(codes: ir.Value) -> ir.Value:
    rows, columns = tensors.shape(codes)
    even = ops.pad(codes, [0, 0], [0, columns % 2])
    return ops.slice(ops.through_bytes(even), [0, 0], [rows, columns])


def _finite_codes(weight: ir.Value, form: Format, terms_axis: int) -> Scaled:
    if stored := _stored_codes(weight, form, terms_axis):
        codes, scales = (
            ops.elementwise("finite", x) if dtypes.is_float(tensors.dtype(x)) else x
            for x in (stored.codes, stored.scales)
        )
        return Scaled(codes, scales, stored.block)
    return ops.quantize_as(weight, form, terms_axis, must_be_finite=True)


def _stored_codes(weight: ir.Value, form: Format, terms_axis: int) -> Scaled | None:
    op = producer(weight, "oar.dequantize")
    if op is None:
        return None
    codes, scales = op.operands
    block = form.block_for(2, terms_axis)
    fits = (tensors.dtype(codes), tensors.dtype(scales)) == (form.element, form.scale)
    return Scaled(codes, scales, block) if fits and attribute(op, "block") == block else None


def _multiply(value: ir.Value, form: Format | None, weight: Scaled) -> ir.Value:
    if form is None:
        return weight.times_tensor_scale(ops.scaled_matmul(Factor(value), Factor.of(weight)))
    scaled = _quantize_activation(value, form)
    product = ops.scaled_matmul(Factor.of(scaled), Factor.of(weight))
    return weight.times_tensor_scale(scaled.times_tensor_scale(product))


def _quantize_activation(value: ir.Value, form: Format) -> Scaled:
    """Before any reshape of its rows, so that every layer that reads it finds the same codes."""
    source, shape = value, tensors.shape(value)
    reshape = producer(value, "oar.reshape")
    if reshape and tensors.shape(reshape.operands[0])[-1:] == shape[-1:]:
        source = reshape.operands[0] if form.block[0] in (1, WHOLE) else value
    scaled, block = ops.quantize_as(source, form), form.block_for(len(shape))
    scales = ops.reshape(scaled.scales, block_counts(shape, block))
    return Scaled(ops.reshape(scaled.codes, shape), scales, block, scaled.tensor_scale)


def _gather(op: ir.Operation, table: Scaled) -> ir.Value:
    (rows, _), (_, blocks) = tensors.shape(table.codes), tensors.shape(table.scales)
    by_row = Blocking((rows, blocks), (table.block[0], 1))
    *outer, _ = tensors.shape(op.result)
    spread = op.operands[1].owner.operation

    def rows_of(matrix: ir.Value) -> ir.Value:
        shape = [*outer, tensors.shape(matrix)[1]]
        indices = rebuild(spread, list(spread.operands), shape)
        return rebuild(op, [matrix, indices], shape, tensors.dtype(matrix))

    codes, scales = rows_of(table.codes), rows_of(by_row.join(by_row.repeat(table.scales)))
    return Scaled(codes, scales, (*[1] * len(outer), table.block[1]), table.tensor_scale).wide()
