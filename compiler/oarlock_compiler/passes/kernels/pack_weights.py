from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of


@dataclass(frozen=True)
class PackWeights(Pass):
    """Stores the constant right operand of each contraction as panels of whole columns.

    `[k, n]` is held as `[n / width, k, width]`, the order in which a register tile reads it. The
    contraction sees its old operand, as views of the panels. So does a gather from the same weight,
    which keeps a tied embedding from being stored twice.
    """

    name = "pack-weights"
    # The width of a panel, in bytes of the type in which the contraction accumulates.
    panel_bytes: int = 64

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            constants = find_constants(function)
            for op in operations.ops_in(operations.body(function)):
                if kind_of(op) != Kind.CONTRACTION or op.result in constants:
                    continue
                if op.operands[1] in constants and not producer(op.operands[1], "oar.broadcast"):
                    self._pack_operand(op, constants)
        clean_up(program)

    def _pack_operand(self, op: ir.Operation, constants: set[ir.Value]) -> None:
        operand = op.operands[1]
        transpose = producer(operand, "oar.transpose")
        order = attribute(transpose, "permutation") if transpose else range(tensors.rank(operand))
        stored = transpose.operands[0] if transpose else operand
        gathers = [
            user
            for user in operations.users(stored)
            if user.name == "oar.gather" and user.operands[0] == stored
            if user.result not in constants
        ]
        first = op
        for gather in gathers:
            first = gather if gather.is_before_in_block(first) else first
        with ir.InsertionPoint(first), op.location:
            operand = ops.transpose(stored, order)
            op.operands[1] = packed = self._through_panels(operand, attribute(op, "groups"))
            for gather in gathers:
                gather.operands[0] = ops.transpose(packed, inverse(order))

    def _through_panels(self, operand: ir.Value, groups: int | None) -> ir.Value:
        if groups is not None:
            *depth, features = tensors.shape(operand)
            matrices = ops.reshape(operand, [sizes.product(depth), groups, features // groups])
            matrices = self._through_panels(ops.transpose(matrices, [1, 0, 2]), None)
            return ops.reshape(ops.transpose(matrices, [1, 0, 2]), tensors.shape(operand))

        *outer, columns = shape = tensors.shape(operand)
        width = max(1, self.panel_bytes // dtypes.widened(tensors.dtype(operand)).itemsize)
        panels, origin = sizes.ceil_div(columns, width), [0] * len(shape)
        swap = [*range(len(outer) - 1), len(outer), len(outer) - 1, len(shape)]
        spare = panels * width - columns
        padded = ops.pad(operand, origin, [*origin[1:], spare]) if spare else operand
        packed = ops.materialize(ops.transpose(ops.reshape(padded, [*outer, panels, width]), swap))
        padded = ops.reshape(ops.transpose(packed, swap), tensors.shape(padded))
        return ops.slice(padded, origin, shape) if spare else padded
