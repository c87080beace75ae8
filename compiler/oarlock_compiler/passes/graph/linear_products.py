"""Replaces each `oar.linear` by a product of codes, as its recipe says for that role."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter

from mlir import ir

from oarlock_compiler.features.recipes import SCHEMES, Scheme
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.graph import layer_codes
from oarlock_compiler.passes.graph.delayed_scaling import delayed_codes
from oarlock_compiler.passes.graph.hadamard import mix_tokens
from oarlock_compiler.passes.graph.layers import first_weight_behind
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import F4E2M1FN, F8E4M3FN
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import WHOLE, Format
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import linear, randomness
from oarlock_dialects.ops.quantizing import Scaled
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.program import Program

_INPUT, _WEIGHT, _GRADIENT = "input", "weight", "gradient"


def quantize_linear_ops(program: Program) -> None:
    main = program.main()
    products = [op for op in operations.ops_in(operations.body(main)) if op.name == "oar.linear"]
    builder = _Products(find_constants(main), Training.of(program) is not None, products)
    replacements = []
    for op in products:
        with ir.InsertionPoint(op), op.location:
            replacements.append(builder.build(op))
    for op, replacement in zip(products, replacements, strict=True):
        op.result.replace_all_uses_with(replacement)


def _scheme(op: ir.Operation) -> Scheme:
    if (name := attribute(op, "recipe")) not in SCHEMES:
        raise CompileError(f"{operations.where(op)} names an unknown recipe, {name!r:.80}")
    return SCHEMES[name]


class _Products:
    def __init__(
        self, constants: set[ir.Value], is_training_step: bool, products: list[ir.Operation]
    ) -> None:
        self._constants, self._is_training_step = constants, is_training_step
        self._first_reader = {op.operands[0]: op for op in reversed(products)}
        # Codes that come with a state or a draw, and so cannot be merged with their equals later.
        self._made: dict[tuple[ir.Value, Format, str], Scaled] = {}
        self._state_names: Counter[str] = Counter()

    def build(self, op: ir.Operation) -> ir.Value:
        scheme, product, (left, right) = _scheme(op), attribute(op, "product"), op.operands
        if product == linear.WEIGHT_GRADIENT:
            return self._weight_gradient(op)
        if product == linear.INPUT_GRADIENT and scheme.gradients is None:
            return self._through_weight(op)
        axis = linear.terms_axis(op)
        rows = self._rows(op, left, _INPUT if product == linear.FORWARD else _GRADIENT)
        weight = self._weight(op, right, axis).transposed([axis, 1 - axis])
        return layer_codes.multiply(rows or left, weight)

    def _weight_gradient(self, op: ir.Operation) -> ir.Value:
        inputs, gradients = op.operands
        if _scheme(op).gradients is None:
            rounded = self._rows(op, inputs, _INPUT)
            return linear.wide_product(op, rounded.wide() if rounded else inputs, gradients)
        factors = [self._columns(op, inputs, _INPUT), self._columns(op, gradients, _GRADIENT)]
        rows, columns = factors[:: -1 if linear.inputs_axis(op) else 1]
        return layer_codes.multiply(rows.transposed([1, 0]), columns)

    def _through_weight(self, op: ir.Operation) -> ir.Value:
        """A wide gradient, times the weight as the forward product rounded it."""
        (gradient, source), axis = op.operands, linear.terms_axis(op)
        weight = self._weight(op, source, 1 - axis)
        if source not in self._constants:
            return linear.wide_product(op, gradient, weight.wide())
        # Work on a constant is done ahead of time, and would leave a wide copy of it.
        weight = weight.transposed([axis, 1 - axis])
        if weight.block == (1, WHOLE):
            shape = tensors.shape(gradient)
            scales = ops.broadcast(ops.reshape(weight.scales, shape[-1:]), shape, [len(shape) - 1])
            scaled = ops.elementwise("mul", gradient, scales)
            return ops.scaled_matmul(Factor(scaled), Factor(weight.codes))
        if tensors.dtype(weight.codes) == F4E2M1FN:
            # Codes that share a byte would need one scale.
            weight = dataclasses.replace(weight, codes=ops.cast(weight.codes, F8E4M3FN))
        return layer_codes.multiply(gradient, weight)

    def _weight(self, op: ir.Operation, weight: ir.Value, terms_axis: int) -> Scaled:
        form = _scheme(op).square_weights or _scheme(op).weights
        if weight in self._constants:
            name = first_weight_behind(weight) or attribute(op, "layer")
            return layer_codes.constant_codes(weight, name, form, terms_axis)
        if self._is_delayed(op):
            return self._along_rows(op, _WEIGHT, weight, form)
        return layer_codes.strict_codes(weight, form, terms_axis)

    def _rows(self, op: ir.Operation, value: ir.Value, role: str) -> Scaled | None:
        """In blocks along the last axis, unless the recipe leaves it wide."""
        form = _format(op, role)
        quantize = functools.partial(self._along_rows, op, role)
        return None if form is None else layer_codes.row_codes(value, form, quantize)

    def _along_rows(self, op: ir.Operation, role: str, value: ir.Value, form: Format) -> Scaled:
        is_delayed, key = self._is_delayed(op), (value, form, f"rows in {attribute(op, 'recipe')}")
        if not is_delayed and not _is_random(op, role):
            return layer_codes.strict_codes(value, form)
        if key not in self._made:
            self._made[key] = (
                delayed_codes(value, form, self._state_name(op, role))
                if is_delayed
                else layer_codes.strict_codes(value, form, noise=_noise(value))
            )
        return self._made[key]

    def _columns(self, op: ir.Operation, value: ir.Value, role: str) -> Scaled:
        """A matrix with a row for each token, in blocks along the tokens."""
        form = _format(op, role)
        assert form is not None
        if form.block == (WHOLE, WHOLE):
            rows = self._rows(op, value, role)
            assert rows is not None
            return layer_codes.reshaped(rows, form, linear.by_token(value))
        # An input's are made beside the forward product, so that only codes wait in memory.
        with ir.InsertionPoint(self._first_reader[value] if role == _INPUT else op):
            matrix = linear.by_token(value)
            if _scheme(op).mixes_tokens:
                matrix = mix_tokens(matrix)
            noise = _noise(matrix) if _is_random(op, role) else None
            return layer_codes.strict_codes(matrix, form, 0, noise)

    def _is_delayed(self, op: ir.Operation) -> bool:
        return self._is_training_step and _scheme(op).is_delayed

    def _state_name(self, op: ir.Operation, role: str) -> str:
        """A layer that is used again has further inputs and gradients."""
        name = f"{attribute(op, 'layer')}#{role}"
        self._state_names[name] += 1
        return name + str(self._state_names[name]) * (self._state_names[name] > 1)


def _format(op: ir.Operation, role: str) -> Format | None:
    return _scheme(op).gradients if role == _GRADIENT else _scheme(op).activations


def _is_random(op: ir.Operation, role: str) -> bool:
    return role == _GRADIENT and _scheme(op).rounds_gradients_randomly


def _noise(like: ir.Value) -> ir.Value:
    return randomness.uniform(tensors.shape(like))
