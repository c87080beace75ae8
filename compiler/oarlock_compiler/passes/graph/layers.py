"""Finds the layers whose weights a recipe can hold narrow, and what a user may call them."""

from __future__ import annotations

import fnmatch
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.features.parameters import Naming
from oarlock_compiler.passes.constants import find_constants
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.attending import is_score_term
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.ops.tables import reads_exact_table
from oarlock_dialects.program import Program, input_entry, output_names, returned
from oarlock_dialects.rules import Kind, kind_of

LINEAR, EMBEDDING, HEAD = "linear", "embedding", "head"
# On a module whose backward sweeps have been built.
DIFFERENTIATED = "oar.differentiated"


@dataclass(eq=False)
class Layer:
    """A matrix of weights and its uses. A tied embedding and head are one layer, a head."""

    weight: ir.Value
    # The stored tensor that it comes from.
    weight_name: str
    kind: str = LINEAR
    matmuls: list[ir.Operation] = field(default_factory=list)
    gathers: list[ir.Operation] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.weight_name.removesuffix(".weight")

    def aliases(self) -> set[str]:
        """Its weight's name, the modules that use it, and the modules around either."""
        modules = (Source.of(op.location).layer for op in (*self.matmuls, *self.gathers))
        paths = [path.split(".") for path in (self.weight_name, *modules) if path]
        return {".".join(path[: n + 1]) for path in paths for n in range(len(path))}

    def matches(self, pattern: str) -> bool:
        return matches_any(pattern, self.aliases())


def matches_any(pattern: str, names: set[str]) -> bool:
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)


def has_derivative(function: ir.Operation) -> bool:
    return any(op.name == "oar.gradient" for op in operations.ops_in(operations.body(function)))


def find_weights(function: ir.Operation) -> set[ir.Value]:
    """The values that depend only on constants and on the states that are trained."""
    weights = find_constants(function)
    if not has_derivative(function):
        return weights
    trained: set[ir.Value] = set()
    for op in operations.ops_in(operations.body(function)):
        if kind_of(op) in (None, Kind.CUSTOM) or op.name == "oar.gradient":
            continue
        is_parameter = op.name == "oar.variable" and producer(op.operands[0], "oar.state")
        if is_parameter or (weights.issuperset(op.operands) and trained.intersection(op.operands)):
            weights.add(op.result)
            trained.add(op.result)
    return weights


def put_weights_on_the_right(function: ir.Operation) -> None:
    weights = find_weights(function)
    for op in operations.ops_in(operations.body(function)):
        if op.name != "oar.matmul" or op.operands[1] in weights:
            continue
        weight, other = op.operands
        *batch, last = range(tensors.rank(other))
        repeated = producer(weight, "oar.broadcast")
        if repeated and attribute(repeated, "axes") == (last - 1, last):
            weight = repeated.operands[0]
        if weight in weights and tensors.rank(weight) == 2 and tensors.shape(weight)[1] != 1:
            swap = [*batch[:-1], last, last - 1]
            with ir.InsertionPoint(op), op.location:
                product = ops.matmul(ops.transpose(other, swap), _transposed(weight))
                op.result.replace_all_uses_with(ops.transpose(product, swap))
            op.erase()


def _transposed(matrix: ir.Value) -> ir.Value:
    earlier = producer(matrix, "oar.transpose")
    return earlier.operands[0] if earlier else ops.transpose(matrix, [1, 0])


def find_layers(function: ir.Operation, program: Program) -> list[Layer]:
    """In the order of first use. The graph's narrow floats must have been widened."""
    weights, body = find_weights(function), operations.ops_in(operations.body(function))
    biases, fixed = _behind_attention_biases(body), set(Naming.of(program).fixed)
    layers: dict[ir.Value, Layer] = {}

    def layer_of(weight: ir.Value) -> Layer | None:
        if tensors.rank(weight) != 2 or tensors.dtype(weight) != F32:
            return None
        name = first_weight_behind(weight) if weight in weights else _varied_input(weight)
        return layers.setdefault(weight, Layer(weight, name)) if name else None

    for op in body:
        if not op.results or op.result in weights or reads_exact_table(op):
            continue
        # Models use an outer product for the angles of their positions.
        if op.name == "oar.matmul" and tensors.shape(op.operands[0])[-1] != 1:
            if layer := layer_of(weight_of(op)[0]):
                layer.matmuls.append(op)
        elif _takes_rows(op) and op.result not in biases:
            is_learned = first_weight_behind(op.operands[0]) not in fixed
            if is_learned and (layer := layer_of(op.operands[0])):
                layer.gathers.append(op)
                layer.kind = EMBEDDING
    _mark_heads(function, list(layers.values()))
    return list(layers.values())


def weight_of(matmul: ir.Operation) -> tuple[ir.Value, int]:
    """The right operand as it is stored, and the axis of that which the sum runs along."""
    transpose = producer(matmul.operands[1], "oar.transpose")
    return (transpose.operands[0], 1) if transpose else (matmul.operands[1], 0)


def _takes_rows(op: ir.Operation) -> bool:
    if op.name != "oar.gather":
        return False
    last, spread = tensors.rank(op.result) - 1, producer(op.operands[1], "oar.broadcast")
    is_whole = spread is not None and last not in attribute(spread, "axes")
    return is_whole and attribute(op, "axes") == (-1, last)


def first_weight_behind(value: ir.Value) -> str | None:
    pending, seen = [value], set()
    while pending:
        op = producer(pending.pop())
        if op is not None and op.name in ("oar.weight", "oar.state"):
            return str(attribute(op, "name"))
        if op is not None and op.result not in seen:
            seen.add(op.result)
            pending += reversed(list(op.operands))
    return None


def _varied_input(value: ir.Value) -> str | None:
    """The name of an input that a function is differentiated by, as it is by its parameters."""
    source = value
    while variable := producer(source, "oar.variable", "oar.cast"):
        source = variable.operands[0]
    is_varied = producer(value, "oar.variable") and producer(source) is None
    return str(input_entry(source)["oar.name"]) if is_varied else None


def _behind(values: set[ir.Value], body: list[ir.Operation]) -> set[ir.Value]:
    """With what they are computed from, as far back as a sum of products."""
    for op in reversed(body):
        is_product = has_factors(op) or op.name == "oar.attention"
        if op.results and op.result in values and not is_product:
            values.update(op.operands)
    return values


def _behind_attention_biases(body: list[ir.Operation]) -> set[ir.Value]:
    """A table of biases is small, and an error in it is an error in an exponent."""
    attentions = [op for op in body if op.name == "oar.attention"]
    terms = {v for op in attentions for n, v in enumerate(op.operands) if is_score_term(op, n)}
    return _behind(terms, body)


def _mark_heads(function: ir.Operation, layers: list[Layer]) -> None:
    """A head is tied to a table, or else is last, and maps the model's width to a table's rows."""
    body = operations.ops_in(operations.body(function))
    tables = {tensors.shape(layer.weight) for layer in layers if layer.gathers}
    outputs = dict(zip(output_names(function), returned(function), strict=True))
    last = _behind(set(outputs.values()), body)
    logits = _behind({value for name, value in outputs.items() if name == "logits"}, body)
    # A loss takes the place of the logits.
    final = [op.result for layer in layers for op in layer.matmuls if op.result in last]
    if len(final) == 1 and has_derivative(function):
        logits.update(final)
    for layer in layers:
        for op in layer.matmuls:
            terms, columns = tensors.shape(op.operands[1])
            # Any layer may be square, so that shape says nothing by itself.
            is_last = op.result in (last if terms != columns else logits)
            if layer.gathers or (is_last and (columns, terms) in tables):
                layer.kind = HEAD
