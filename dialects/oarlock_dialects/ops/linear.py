"""The three matmuls of a layer, as ops that no simplification can confuse with each other."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import sizes
from oarlock_dialects.dtypes import F32
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.views import reshape, transpose
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, signature
from oarlock_dialects.tensors import shape

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input_gradient", "weight_gradient"


def linear(
    product: str, left: ir.Value, right: ir.Value, transposed: bool, layer: str, recipe: str
) -> ir.Value:
    if product == WEIGHT_GRADIENT:
        result = [shape(left)[-1], shape(right)[-1]][:: -1 if transposed else 1]
    else:
        result = [*shape(left)[:-1], shape(right)[int((product == FORWARD) != transposed)]]
    settings = {"product": product, "transposed": transposed, "layer": layer, "recipe": recipe}
    return build("linear", [left, right], result, F32, **settings)


def inputs_axis(op: ir.Operation) -> int:
    """The axis of the weight that the forward product sums along."""
    return int(attribute(op, "transposed", False))


def terms_axis(op: ir.Operation) -> int:
    """The axis of the right operand, a weight, that this product sums along."""
    return inputs_axis(op) ^ int(attribute(op, "product") == INPUT_GRADIENT)


def by_token(value: ir.Value) -> ir.Value:
    """A matrix with a row for each token."""
    *tokens, width = shape(value)
    return reshape(value, [sizes.product(tokens), width])


def wide_product(op: ir.Operation, left: ir.Value, right: ir.Value) -> ir.Value:
    """The op on other operands, as a plain matmul."""
    if attribute(op, "product") != WEIGHT_GRADIENT:
        return matmul(left, transpose(right, [1, 0]) if terms_axis(op) else right)
    rows, columns = (right, left) if inputs_axis(op) else (left, right)
    return matmul(transpose(by_token(rows), [1, 0]), by_token(columns))


def _gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    left, right = op.operands
    product, first, second = {
        FORWARD: [(INPUT_GRADIENT, cotangent, right), (WEIGHT_GRADIENT, left, cotangent)],
        INPUT_GRADIENT: [(FORWARD, cotangent, right), (WEIGHT_GRADIENT, cotangent, left)],
        WEIGHT_GRADIENT: [(INPUT_GRADIENT, right, cotangent), (FORWARD, left, cotangent)],
    }[attribute(op, "product")][position]
    layer, recipe = attribute(op, "layer"), attribute(op, "recipe")
    return linear(product, first, second, bool(inputs_axis(op)), layer, recipe)


def _signature(op: ir.Operation) -> Signature:
    *tokens, width = shape(op.operands[0])
    if attribute(op, "product") == WEIGHT_GRADIENT:
        summed = [Factor(size, Role.REDUCED) for size in tokens]
        weight = [Factor(width), Factor(shape(op.operands[1])[-1])]
        result = weight[:: -1 if inputs_axis(op) else 1]
        return signature([*summed, weight[0]], [*summed, weight[1]], result)
    rows = [Factor(size) for size in tokens]
    weight = [Factor(width, Role.REDUCED), Factor(shape(op.result)[-1])]
    return signature([*rows, weight[0]], weight[:: -1 if terms_axis(op) else 1], [*rows, weight[1]])


define(
    "linear",
    Rules(
        Kind.FUSED,
        decompose=lambda op: wide_product(op, *op.operands),
        gradient=_gradient,
        signature=_signature,
    ),
)
