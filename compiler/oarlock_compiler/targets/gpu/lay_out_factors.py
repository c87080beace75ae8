from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of


@dataclass(frozen=True)
class LayOutFactors(Pass):
    """Stores each contraction's factors with the terms of the sum adjacent, where that is free.

    Every tier copies that layout in whole vectors, and a tensor map can describe it. A constant
    right operand is rearranged ahead of time; a linear layer's weight, and so an embedding tied to
    one, stays as it is. A left operand whose heads are merged is written that way by its producer.
    """

    name = "lay-out-factors"

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            _lay_out_factors(function)
        clean_up(program)


def _lay_out_factors(function: ir.Operation) -> None:
    constants = find_constants(function)
    for op in operations.ops_in(operations.body(function)):
        if kind_of(op) != Kind.CONTRACTION or op.result in constants:
            continue
        with ir.InsertionPoint(op), op.location:
            if op.operands[1] in constants and not producer(op.operands[1], "oar.broadcast"):
                _lay_out_constant(op)
        if op.operands[0] not in constants:
            _store_merged_axes(op.operands[0])


def _store_merged_axes(factor: ir.Value) -> None:
    reshape = producer(factor, "oar.reshape")
    transpose = reshape and producer(reshape.operands[0], "oar.transpose")
    if reshape is None or transpose is None:
        return
    source, order = transpose.operands[0], attribute(transpose, "permutation")
    is_computed = kind_of(producer(source)) in (Kind.ELEMENTWISE, Kind.CONTRACTION)
    if is_computed and len(operations.users(source)) == 1 and order[-1] == len(order) - 1:
        with ir.InsertionPoint(reshape), reshape.location:
            reshape.operands[0] = ops.materialize(transpose.result)


def _lay_out_constant(op: ir.Operation) -> None:
    *outer, columns = range(tensors.rank(op.operands[1]))
    batch = len(outer) - 1 if op.name == "oar.matmul" else 0
    order = [*outer[:batch], columns, *outer[batch:]]
    view = producer(op.operands[1], "oar.transpose")
    is_laid_out = view and list(attribute(view, "permutation")) == list(inverse(order))
    if view and is_laid_out and kind_of(producer(view.operands[0])) != Kind.VIEW:
        return
    stored = ops.materialize(ops.transpose(op.operands[1], order))
    op.operands[1] = ops.transpose(stored, inverse(order))
