from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops import control
from oarlock_dialects.program import Program
from oarlock_dialects.scopes import Scopes, can_fail, has_control_flow


@dataclass(frozen=True)
class FlattenBranches(Pass):
    """On a mesh, where every rank takes every step, computes both sides of a branch and selects.

    It refuses where that could show: for a loop, and for a branch that holds an op that can fail.
    """

    name = "flatten-branches"

    def run(self, program: Program) -> None:
        if not program.mesh():
            return
        for function in filter(has_control_flow, program.entry_points()):
            body = operations.ops_in(operations.body(function))
            _refuse_what_would_show(body, Scopes(function))
            merges = [op for op in body if op.name == control.MERGE]
            for op in {op.operands[2]: op for op in merges}.values():
                remark(program, self.name, op, "on a mesh, both sides of this branch are computed")
            for op in merges:
                *sides, predicate = op.operands
                with ir.InsertionPoint(op), op.location:
                    spread = ops.broadcast(predicate, tensors.shape(op.result), [])
                    op.result.replace_all_uses_with(ops.select(spread, *sides))
            for op in body:
                if op.name == control.ENTER:
                    op.result.replace_all_uses_with(op.operands[0])
            rewrite(program, *SIMPLIFICATIONS)


def _refuse_what_would_show(body: list[ir.Operation], scopes: Scopes) -> None:
    for op in body:
        if op.name == control.REPEAT:
            raise CompileError(
                f"{operations.where(op)} is a loop, which cannot run on a mesh; compile for one "
                "device, or use a Python loop of a fixed length"
            )
    for op in body:
        if can_fail(op) and scopes.of(op):
            raise CompileError(
                f"{operations.where(op)} can fail and is inside a branch, but on a mesh both sides "
                "of a branch are computed; move it out of the branch, or compile for one device"
            )
