"""Gives a layer's weight and input as codes, and builds what reads them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from mlir import ir

from oarlock_compiler.passes.graph.layers import Layer
from oarlock_dialects import dtypes, ops, tensors
from oarlock_dialects.dtypes import F4E2M1FN
from oarlock_dialects.formats import WHOLE, Format, block_counts
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.ops.quantizing import Scaled, quantize_within
from oarlock_dialects.ops.scaled_products import Factor


def constant_codes(weight: ir.Value, name: str, form: Format, terms_axis: int) -> Scaled:
    """Compiling or binding refuses the weight, by this name, unless it is finite."""
    origin = Source(operation=f"the weight {name}")
    with ir.InsertionPoint.after(weight.owner.operation), origin.location():
        if stored := stored_codes(weight, form, terms_axis):
            codes, scales = (
                ops.elementwise("finite", x) if dtypes.is_float(tensors.dtype(x)) else x
                for x in (stored.codes, stored.scales)
            )
            return Scaled(codes, scales, stored.block)
        return ops.quantize_as(weight, form, terms_axis, must_be_finite=True)


def stored_codes(weight: ir.Value, form: Format, terms_axis: int) -> Scaled | None:
    op = producer(weight, "oar.dequantize")
    if op is None:
        return None
    codes, scales = op.operands
    block = form.block_for(2, terms_axis)
    fits = (tensors.dtype(codes), tensors.dtype(scales)) == (form.element, form.scale)
    return Scaled(codes, scales, block) if fits and attribute(op, "block") == block else None


def strict_codes(
    value: ir.Value, form: Format, terms_axis: int = -1, noise: ir.Value | None = None
) -> Scaled:
    """A value that is not finite makes NaN of every product that it is part of."""
    block = form.block_for(tensors.rank(value), terms_axis)
    return quantize_within(value, ops.amax(value, block), form, block, strict=True, noise=noise)


def row_codes(
    value: ir.Value, form: Format, quantize: Callable[[ir.Value, Format], Scaled] = ops.quantize_as
) -> Scaled:
    """Before any reshape of its rows, so that every layer that reads it finds the same codes."""
    source = before_reshape(value) if form.block[0] in (1, WHOLE) else value
    return reshaped(quantize(source, form), form, value)


def before_reshape(rows: ir.Value) -> ir.Value:
    reshape = producer(rows, "oar.reshape")
    keeps_terms = reshape and tensors.shape(reshape.operands[0])[-1:] == tensors.shape(rows)[-1:]
    return reshape.operands[0] if reshape and keeps_terms else rows


def reshaped(rows: Scaled, form: Format, like: ir.Value) -> Scaled:
    shape, block = tensors.shape(like), form.block_for(tensors.rank(like))
    scales = ops.reshape(rows.scales, block_counts(shape, block))
    return Scaled(ops.reshape(rows.codes, shape), scales, block, rows.tensor_scale)


def multiply(left: Scaled | ir.Value, right: Scaled) -> ir.Value:
    if not isinstance(left, Scaled):
        return right.times_tensor_scale(ops.scaled_matmul(Factor(left), Factor.of(right)))
    product = ops.scaled_matmul(Factor.of(left), Factor.of(right))
    return right.times_tensor_scale(left.times_tensor_scale(product))


def table_rows(gather: ir.Operation, layer: Layer, table: Scaled) -> ir.Value:
    """What a gather gives, from the codes of its table."""
    # The target packs the codes that a matmul reads.
    if tensors.dtype(table.codes) == F4E2M1FN and not layer.matmuls:
        table = dataclasses.replace(table, codes=_in_pairs(table.codes))
    return _gather(gather, table)


def _in_pairs(codes: ir.Value) -> ir.Value:
    rows, columns = tensors.shape(codes)
    even = ops.pad(codes, [0, 0], [0, columns % 2])
    return ops.slice(ops.through_bytes(even), [0, 0], [rows, columns])


def _gather(op: ir.Operation, table: Scaled) -> ir.Value:
    (rows, _), (_, blocks) = tensors.shape(table.codes), tensors.shape(table.scales)
    by_row = Blocking((rows, blocks), (table.block[0], 1))
    *outer, _ = tensors.shape(op.result)
    spread = op.operands[1].owner.operation

    def rows_of(matrix: ir.Value) -> ir.Value:
        shape = [*outer, tensors.shape(matrix)[1]]
        indices = rebuild(spread, list(spread.operands), shape)
        return rebuild(op, [matrix, indices], shape, tensors.dtype(matrix))

    codes, scales = rows_of(table.codes), rows_of(by_row.join(by_row.repeat(table.scales)))
    return Scaled(codes, scales, (*[1] * len(outer), table.block[1]), table.tensor_scale).wide()
