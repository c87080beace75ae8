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
    """Stores the constant right operand of each contraction with its sum's terms adjacent.

    Every tier copies that layout in whole vectors, whatever the number of columns. A linear layer's
    weight, and so an embedding that is tied to one, has it already and stays as it is.
    """

    name = "lay-out-factors"

    def run(self, program: Program) -> None:
        constants = find_constants(program.main())
        for op in operations.ops_in(operations.body(program.main())):
            if kind_of(op) != Kind.CONTRACTION or op.result in constants:
                continue
            if op.operands[1] in constants and not producer(op.operands[1], "oar.broadcast"):
                with ir.InsertionPoint(op), op.location:
                    _lay_out(op)
        clean_up(program)


def _lay_out(op: ir.Operation) -> None:
    *outer, columns = range(tensors.rank(op.operands[1]))
    batch = len(outer) - 1 if op.name == "oar.matmul" else 0
    order = [*outer[:batch], columns, *outer[batch:]]
    view = producer(op.operands[1], "oar.transpose")
    is_laid_out = view and list(attribute(view, "permutation")) == list(inverse(order))
    if view and is_laid_out and kind_of(producer(view.operands[0])) != Kind.VIEW:
        return
    stored = ops.materialize(ops.transpose(op.operands[1], order))
    op.operands[1] = ops.transpose(stored, inverse(order))
