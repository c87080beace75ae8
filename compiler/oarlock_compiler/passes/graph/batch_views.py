"""The views that only move and repeat whole matrices, as grouped heads do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_dialects import ops
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.tensors import rank, shape


@dataclass(frozen=True)
class BatchViews:
    source: ir.Value
    # From the source on.
    views: Sequence[ir.Operation]

    @staticmethod
    def of(value: ir.Value) -> BatchViews:
        views: list[ir.Operation] = []
        while (op := producer(value)) and _keeps_matrices(op):
            views.insert(0, op)
            value = op.operands[0]
        return BatchViews(value, views)

    def over(self, value: ir.Value) -> ir.Value:
        """The same views of other matrices, of any size."""
        for view in self.views:
            wanted = [*shape(view.result)[:-2], *shape(value)[-2:]]
            if view.name == "oar.transpose":
                value = ops.transpose(value, attribute(view, "permutation"))
            elif view.name == "oar.broadcast":
                value = ops.broadcast(value, wanted, attribute(view, "axes"))
            else:
                value = ops.reshape(value, wanted)
        return value


def _keeps_matrices(op: ir.Operation) -> bool:
    if op.name == "oar.reshape":
        return shape(op.operands[0])[-2:] == shape(op.result)[-2:]
    if op.name in ("oar.transpose", "oar.broadcast"):
        axes = attribute(op, "permutation", attribute(op, "axes"))
        return bool(axes[-2:] == (rank(op.result) - 2, rank(op.result) - 1))
    return False
