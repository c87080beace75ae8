from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import DevicePass, clean_up, find_constants
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_dialects import operations, ops, sizes, tensors
from oarlock_dialects.dtypes import F4E2M1FN
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class LayOutFactors(DevicePass):
    """Stores each contraction's factors with the terms of the sum adjacent, where that is free.

    Every tier copies that layout in whole vectors, and a tensor map can describe it. A constant
    right operand is rearranged ahead of time; a linear layer's weight, and so an embedding tied to
    one, stays as it is. A left operand whose heads are merged is written that way by its producer.

    Codes of 4 bits go two to a byte, and each line of constant codes starts on 16 bytes. All that
    read a table of codes read that one copy. Tensor cores cannot transpose codes, so a sum along
    their other axis, as in a gradient, gets a copy of its own.
    """

    name = "lay-out-factors"

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            _lay_out_factors(function, self.own_ops(function))
        clean_up(program)


def _lay_out_factors(function: ir.Operation, body: list[ir.Operation]) -> None:
    constants = find_constants(function)
    for matrix, terms_axis in _constant_codes(body, constants).items():
        _lay_out_codes(matrix, terms_axis)
    constants = find_constants(function)
    for op in body:
        if not has_factors(op) or op.result in constants:
            continue
        with ir.InsertionPoint(op), op.location:
            if op.name == "oar.scaled_matmul":
                _lay_out_scaled(op, constants)
            elif op.operands[1] in constants and not producer(op.operands[1], "oar.broadcast"):
                _lay_out_constant(op, 1)
        if op.operands[0] not in constants:
            _store_merged_axes(op.operands[0])


def _constant_codes(body: list[ir.Operation], constants: set[ir.Value]) -> dict[ir.Value, int]:
    """Each matrix of them, and the axis that should run along memory."""
    found: dict[ir.Value, int] = {}
    tables = {}
    for op in body:
        if op.name == "oar.scaled_matmul" and op.operands[1] in constants:
            view = producer(op.operands[1], "oar.transpose")
            found.setdefault(view.operands[0] if view else op.operands[1], int(view is not None))
        elif op.name == "oar.gather" and op.operands[0] in constants:
            table = op.operands[0]
            if tensors.dtype(table) == F4E2M1FN and tensors.rank(table) == 2:
                tables[table] = 1
    return tables | found


def _lay_out_codes(matrix: ir.Value, terms_axis: int) -> None:
    origin, is_packed = matrix.owner.operation, tensors.dtype(matrix) == F4E2M1FN
    if terms_axis == 1 and _spare(matrix) == 0 and not is_packed and kind_of(origin) != Kind.VIEW:
        return
    uses = [(use.owner, use.operand_number) for use in matrix.uses]
    with ir.InsertionPoint.after(origin), origin.location:
        lines = _stored_lines(matrix if terms_axis else ops.transpose(matrix, [1, 0]))
        laid_out = lines if terms_axis else ops.transpose(lines, [1, 0])
    for user, position in uses:
        user.operands[position] = laid_out


def _spare(lines: ir.Value) -> Size:
    """The codes that each line lacks to end on 16 bytes."""
    dtype, length = tensors.dtype(lines), tensors.shape(lines)[1]
    unit = WIDEST_ACCESS // dtype.itemsize * (1 + (dtype == F4E2M1FN))
    return sizes.ceil_div(length, unit) * unit - length


def _stored_lines(lines: ir.Value) -> ir.Value:
    spare, is_packed = _spare(lines), tensors.dtype(lines) == F4E2M1FN
    padded = lines if spare == 0 else ops.pad(lines, [0, 0], [0, spare])
    stored = ops.through_bytes(padded) if is_packed else ops.materialize(padded)
    return stored if spare == 0 else ops.slice(stored, [0, 0], tensors.shape(lines))


def _is_transposed(matrix: ir.Value) -> bool:
    view = producer(matrix, "oar.transpose", "oar.slice")
    if view is None or tensors.rank(matrix) != 2:
        return False
    return _is_transposed(view.operands[0]) != bool(view.name == "oar.transpose")


def _along_terms(codes: ir.Value, terms_axis: int, is_constant: bool) -> ir.Value:
    """The copy is made as soon as the codes are, so that they need not both wait in memory."""
    view = producer(codes, "oar.transpose")
    source = view.operands[0] if view else codes
    origin = producer(source)
    with ir.InsertionPoint.after(origin) if origin else ir.InsertionPoint.current:
        # A kernel that both quantized and transposed would find its maxima in scattered reads.
        stored = source if is_constant else _stored_behind_views(source)
        matrix = ops.transpose(stored, [1, 0]) if bool(view) == bool(terms_axis) else stored
        lines = _stored_lines(matrix)
        return lines if terms_axis else ops.transpose(lines, [1, 0])


def _stored_behind_views(codes: ir.Value) -> ir.Value:
    op = producer(codes)
    if op is not None and kind_of(op) == Kind.VIEW:
        return operations.rebuild(op, [_stored_behind_views(op.operands[0])], tensors.shape(codes))
    is_fused = kind_of(op) == Kind.ELEMENTWISE and len(operations.users(codes)) == 1
    return ops.materialize(codes) if is_fused else codes


def _lay_out_scaled(op: ir.Operation, constants: set[ir.Value]) -> None:
    scales = len(op.operands) - 1
    if "rhs_block" in op.attributes and op.operands[scales] in constants:
        _lay_out_constant(op, scales)
    for position, terms_axis in enumerate((1, 0)):
        codes = op.operands[position]
        if tensors.dtype(codes).itemsize == 1 and _is_transposed(codes) == bool(terms_axis):
            op.operands[position] = _along_terms(codes, terms_axis, codes in constants)
        elif tensors.dtype(codes) == F4E2M1FN:
            op.operands[position] = _packed_by_producer(codes)


def _packed_by_producer(codes: ir.Value) -> ir.Value:
    """Behind any views, where the kernel that quantizes still sees whole blocks."""
    op, shape = producer(codes), tensors.shape(codes)
    if op is None or op.name == "oar.unpack":
        return codes
    if kind_of(op) == Kind.VIEW:
        return operations.rebuild(op, [_packed_by_producer(op.operands[0])], shape)
    return ops.through_bytes(codes) if shape and shape[-1] % 2 == 0 else codes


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


def _lay_out_constant(op: ir.Operation, position: int) -> None:
    constant = op.operands[position]
    *outer, columns = range(tensors.rank(constant))
    batch = 0 if op.name == "oar.conv" else len(outer) - 1
    order = [*outer[:batch], columns, *outer[batch:]]
    view = producer(constant, "oar.transpose")
    is_laid_out = view and list(attribute(view, "permutation")) == list(inverse(order))
    if view and is_laid_out and kind_of(producer(view.operands[0])) != Kind.VIEW:
        return
    stored = ops.materialize(ops.transpose(constant, order))
    op.operands[position] = ops.transpose(stored, inverse(order))
