from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import operations, ops, sizes
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program
from oarlock_dialects.tensors import dtype, rank, shape


@dataclass(frozen=True)
class RecognizeExperts(Pass):
    """Finds vectors that are each multiplied by a matrix gathered from a stack.

    They become an `oar.routed_matmul`, which copies no matrix. A bad index still fails the call.
    """

    name = "recognize-experts"

    def run(self, program: Program) -> None:
        bodies = (operations.ops_in(operations.body(f)) for f in program.functions().values())
        if any(_side_of_matrices(op) is not None for body in bodies for op in body):
            rewrite(program, _route, *SIMPLIFICATIONS)


def _route(op: ir.Operation) -> ir.Value | None:
    side = _side_of_matrices(op)
    if side is None:
        return None
    gather, is_transposed = _behind_transpose(op.operands[side])
    assert gather is not None
    stack, batch = gather.operands[0], shape(op.result)[:-2]
    if is_transposed == bool(side):
        stack = ops.transpose(stack, [0, 2, 1])
    count = sizes.product(batch)
    rows = ops.reshape(op.operands[1 - side], [count, shape(stack)[1]])
    spread = gather.operands[1].owner.operation
    with gather.location:
        indices = ops.broadcast(spread.operands[0], batch, attribute(spread, "axes"))
        numbers = ops.iota(shape(stack)[:1], 0)
        choices = ops.gather(numbers, [indices], bool(attribute(gather, "wrap")))
    product = ops.routed_matmul(rows, stack, ops.reshape(choices, [count]))
    return ops.reshape(product, shape(op.result))


def _side_of_matrices(op: ir.Operation) -> int | None:
    if op.name != "oar.matmul" or rank(op.operands[1]) < 3 or "tf32" in op.attributes:
        return None
    for side, vectors in ((1, shape(op.result)[-2]), (0, shape(op.result)[-1])):
        gather, _ = _behind_transpose(op.operands[side])
        keeps_type = dtype(op.operands[side]) == dtype(op.result)
        if vectors == 1 and keeps_type and gather and _takes_matrices(gather):
            return side
    return None


def _behind_transpose(matrices: ir.Value) -> tuple[ir.Operation | None, bool]:
    """The gather that gives them, and whether each is transposed on the way."""
    view = producer(matrices, "oar.transpose")
    *batch, rows, columns = range(rank(matrices))
    if view and attribute(view, "permutation") == (*batch, columns, rows):
        return producer(view.operands[0], "oar.gather"), True
    return producer(matrices, "oar.gather"), False


def _takes_matrices(gather: ir.Operation) -> bool:
    *batch, rows, columns = range(rank(gather.result))
    if attribute(gather, "axes") != (-1, rows, columns):
        return False
    spread = producer(gather.operands[1], "oar.broadcast")
    return spread is not None and set(attribute(spread, "axes")) <= set(batch)
