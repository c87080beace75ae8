from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of


@dataclass(frozen=True)
class SinkTransposes(Pass):
    """Moves each transpose that changes the innermost axis past its users.

    Work then runs in the order in which its operands lie in memory. Between two convolutions the
    transposes meet and cancel, so a convolutional network stays channels-last throughout.
    """

    name = "sink-transposes"

    def run(self, program: Program) -> None:
        rewrite(program, *SIMPLIFICATIONS, _sink)


def _sink(op: ir.Operation) -> ir.Value | None:
    permuted = RULES[op.name].permuted
    if permuted is None:
        return None
    orders = set()
    for operand in op.operands:
        if transpose := producer(operand, "oar.transpose"):
            orders.add(attribute(transpose, "permutation"))
        elif not producer(operand, "oar.broadcast", "oar.full", "oar.size", "oar.weight"):
            return None
    if len(orders) != 1 or len(set(map(tensors.rank, op.operands))) != 1:
        return None
    (order,) = orders
    # A reduction may drop the innermost axis, as pooling does.
    if order[-1] == len(order) - 1 and kind_of(op) != Kind.REDUCTION:
        return None
    return permuted(op, [_untransposed(operand, order) for operand in op.operands], order)


def _untransposed(value: ir.Value, order: tuple[int, ...]) -> ir.Value:
    transpose = producer(value, "oar.transpose")
    return transpose.operands[0] if transpose else ops.transpose(value, inverse(order))
