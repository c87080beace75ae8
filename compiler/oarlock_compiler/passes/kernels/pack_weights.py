from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.placement import DevicePass
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.dtypes import F4E2M1FN, I32, DType
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.ops.scaled_products import factors_of
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class PackWeights(DevicePass):
    """Stores the constant right operand of each contraction as panels of whole columns.

    `[k, n]` is held as `[n / width, k, width]`, the order in which a register tile reads it. The
    contraction sees its old operand, as views of the panels. So does a gather from the same weight,
    which keeps a tied embedding from being stored twice.

    Where an instruction or a byte takes several terms at once, a column's group of them lies side
    by side: `[n / width, k / group, width, group]`. Scales that differ by column are packed too.
    """

    name = "pack-weights"
    # The width of a panel, in bytes of the type in which the contraction accumulates.
    panel_bytes: int = 64

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            constants = find_constants(function)
            for op in self.own_ops(function):
                if not has_factors(op) or op.result in constants:
                    continue
                if op.name == "oar.scaled_matmul":
                    self._pack_codes(op, constants)
                elif op.operands[1] in constants and not producer(op.operands[1], "oar.broadcast"):
                    groups = attribute(op, "groups")
                    _replace(
                        op, 1, constants, functools.partial(self._through_groups, groups=groups)
                    )
        clean_up(program)

    def _pack_codes(self, op: ir.Operation, constants: set[ir.Value]) -> None:
        left, right = factors_of(op)
        group = terms_in_a_group(*map(tensors.dtype, (left.values, right.values, op.result)))
        width = self.panel_bytes // tensors.dtype(op.result).itemsize
        spare = -tensors.shape(right.values)[0] % group
        if right.block and right.block[1] == 1:
            _replace(op, len(op.operands) - 1, constants, lambda v: _through_panels(v, width))
        _replace(op, 1, constants, lambda codes: _through_panels(codes, width, group), spare)
        with ir.InsertionPoint(op), op.location:
            origin = [0] * tensors.rank(left.values)
            rows = ops.pad(left.values, origin, [*origin[1:], spare]) if spare else left.values
            op.operands[0] = rows if _is_run_of_terms(rows) else ops.materialize(rows)

    def _through_groups(self, operand: ir.Value, groups: int | None) -> ir.Value:
        width = max(1, self.panel_bytes // dtypes.widened(tensors.dtype(operand)).itemsize)
        if groups is None:
            return _through_panels(operand, width)
        *depth, features = tensors.shape(operand)
        matrices = ops.reshape(operand, [sizes.product(depth), groups, features // groups])
        matrices = _through_panels(ops.transpose(matrices, [1, 0, 2]), width)
        return ops.reshape(ops.transpose(matrices, [1, 0, 2]), tensors.shape(operand))


def terms_in_a_group(left: DType, right: DType, sums: DType) -> int:
    """Of a scaled matmul: the integers in 32 bits of the left factor, or the codes in a byte."""
    return 4 // left.itemsize if sums == I32 else 2 if right == F4E2M1FN else 1


def _is_run_of_terms(rows: ir.Value) -> bool:
    """Whether no view scatters the last axis."""
    view = producer(rows)
    if view is None or kind_of(view) != Kind.VIEW:
        return True
    keeps_order = view.name == "oar.reshape" or (
        view.name == "oar.slice" and attribute(view, "steps")[-1] == 1
    )
    source = view.operands[0]
    is_plain = kind_of(producer(source)) != Kind.VIEW
    keeps_axis = view.name == "oar.slice" or tensors.shape(source)[-1:] == tensors.shape(rows)[-1:]
    return keeps_order and (is_plain or (keeps_axis and _is_run_of_terms(source)))


def _replace(
    op: ir.Operation,
    position: int,
    constants: set[ir.Value],
    pack: Callable[[ir.Value], ir.Value],
    spare_terms: Size = 0,
) -> None:
    """Has the op, and each gather from the same weight, read the packed form of an operand."""
    operand = op.operands[position]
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
        padded = ops.pad(operand, [0, 0], [spare_terms, 0]) if spare_terms else operand
        op.operands[position] = packed = pack(padded)
        if spare_terms:
            packed = ops.slice(packed, [0, 0], tensors.shape(operand))
        for gather in gathers:
            gather.operands[0] = ops.transpose(packed, inverse(order))


def _through_panels(operand: ir.Value, width: int, group: int = 1) -> ir.Value:
    *batch, terms, columns = shape = tensors.shape(operand)
    panels, origin, axis = sizes.ceil_div(columns, width), [0] * len(shape), len(batch)
    spare = panels * width - columns
    padded = ops.pad(operand, origin, [*origin[1:], spare]) if spare else operand
    if group == 1:
        split, order = [terms, panels, width], [axis + 1, axis, axis + 2]
    else:
        split, order = [terms // group, group, panels, width], [axis + 2, axis, axis + 3, axis + 1]
    order = [*range(axis), *order]
    laid_out = ops.transpose(ops.reshape(padded, [*batch, *split]), order)
    is_paired = tensors.dtype(operand) == F4E2M1FN and group == 2
    packed = ops.through_bytes(laid_out) if is_paired else ops.materialize(laid_out)
    padded = ops.reshape(ops.transpose(packed, inverse(order)), tensors.shape(padded))
    return ops.slice(padded, origin, shape) if spare else padded
