"""The codes and scales behind attention in FP8, laid out for the kernel that multiplies them."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.graph.batch_views import BatchViews
from oarlock_compiler.passes.graph.quantize_attention import ROWS
from oarlock_dialects import ops, sizes
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

# The codes in 16 bytes, which is what rows are aligned to, and the keys that are shuffled together.
RUN = 16
# Wider sums leave no registers for a step's own.
_WIDEST_VALUES = 128


def slot_of_key(key: int) -> int:
    """Where a value lies in its run. A thread's scores then are its weights, in the same order."""
    return key % 8 // 2 * 4 + key // 8 * 2 + key % 2


def padded_keys(keys: Size) -> Size:
    return sizes.ceil_div(keys, RUN) * RUN


def why_not_codes(attention: ir.Operation) -> str | None:
    depth, width = (shape(attention.operands[position])[-1] for position in (0, 2))
    assert isinstance(width, int)
    if depth % RUN != 0:
        return f"the head size of its keys, {depth}, is no multiple of {RUN}"
    if width > _WIDEST_VALUES:
        return f"the head size of its values, {width}, is above {_WIDEST_VALUES}"
    if "keep" in attending.operand_names(attention):
        return "it has dropout"
    if not all(_dequantizer(BatchViews.of(x).source) for x in list(attention.operands)[:3]):
        return "not all of its operands come as codes"
    return None


def codes_and_scales(attention: ir.Operation) -> list[tuple[ir.Value, ir.Value]]:
    """For each factor. Its matrices of codes lie one after the other, with no gaps."""
    pairs = []
    for position, store in enumerate((ops.materialize, ops.materialize, _stored_by_columns)):
        views = BatchViews.of(attention.operands[position])
        dequantizer = _dequantizer(views.source)
        assert dequantizer is not None
        codes, scales = dequantizer.operands
        pairs.append((views.over(store(codes)), views.over(scales)))
    return pairs


def _dequantizer(value: ir.Value) -> ir.Operation | None:
    cast = producer(value, "oar.cast")
    op = producer(cast.operands[0] if cast else value, "oar.dequantize")
    if op is None or tuple(map(dtype, op.operands)) != (ROWS.element, ROWS.scale):
        return None
    return op if attribute(op, "block") == ROWS.block_for(rank(value)) else None


def _stored_by_columns(values: ir.Value) -> ir.Value:
    """Tensor cores cannot transpose 8-bit factors. Each column's keys go by `slot_of_key`."""
    *batch, keys, width = shape(values)
    padded, first = padded_keys(keys), len(batch)
    zeros: list[Size] = [0] * rank(values)
    whole = ops.pad(values, zeros, [*zeros[:-2], padded - keys, 0])
    runs = ops.reshape(whole, [*batch, padded // RUN, 2, 4, 2, width])
    order = [*range(first), *(first + axis for axis in (4, 0, 2, 1, 3))]
    columns = ops.transpose(runs, order)
    # As one long axis, so that it is written in whole vectors.
    stored = ops.materialize(ops.reshape(columns, [*batch, width, padded]))
    runs = ops.transpose(ops.reshape(stored, shape(columns)), inverse(order))
    return ops.slice(ops.reshape(runs, shape(whole)), zeros, shape(values))
