"""Attention, under a dense mask or under ranges of hidden queries."""

from __future__ import annotations

import functools
import math

from mlir import ir

from oarlock.masks import HIDDEN_RANGES
from oarlock.op_builders import scope, views
from oarlock.op_builders.arithmetic import add, div, mul
from oarlock.op_builders.promotion import Computed, Scalar, convert, widen
from oarlock.op_builders.randomness import keep_mask
from oarlock.op_builders.transcendental import log, sqrt
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import BOOL, F64, I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops import attending
from oarlock_dialects.sizes import Size, format_shape
from oarlock_dialects.tensors import dtype, rank, shape

_SWAP_HEADS = (0, 2, 1, 3)


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None = None,
    causal: bool = False,
    scale: Scalar | None = None,
    grouped: bool = False,
    partial: bool = False,
    dropout: float = 0,
) -> ir.Value:
    """Batch axes broadcast. With `grouped`, a run of query heads shares each key head."""
    if min(map(rank, (query, key, value))) < 2 + grouped:
        listed = ", ".join(format_shape(shape(operand)) for operand in (query, key, value))
        raise CompileError(f"the shapes {listed} have too few axes for attention")
    if mask is not None and dtype(mask) != BOOL and not dtypes.is_float(dtype(mask)):
        raise CompileError(f"an attention mask must hold bools or floats, not {dtype(mask)}")
    if grouped:
        heads = shape(query)[-3]
        key, value = (
            views.repeat_each(x, scope.quotient(heads, shape(x)[-3]), -3) for x in (key, value)
        )
    (queries, depth), keys = shape(query)[-2:], shape(key)[-2]
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(depth or 1)
    elif scale is None:
        scale = Computed(div(1, sqrt(convert(depth, F64))))
    if not isinstance(scale, int | float):
        query, scale = ops.cast(mul(widen(query), scale), dtype(query)), 1
    batch = views.broadcast_shapes(*(shape(operand)[:-2] for operand in (query, key, value)))
    mask = None if mask is None else views.broadcast_to(mask, [*batch, queries, keys])
    is_boolean = mask is not None and dtype(mask) == BOOL
    return ops.attention(
        views.broadcast_to(query, [*batch, queries, depth]),
        views.broadcast_to(key, [*batch, keys, depth]),
        views.broadcast_to(value, [*batch, keys, shape(value)[-1]]),
        scale,
        bias=None if is_boolean else mask,
        mask=mask if is_boolean else None,
        keep=keep_mask([*batch, queries, keys], dropout) if dropout else None,
        gain=1 / (1 - dropout) if 0 < dropout < 1 else None,
        causal=causal,
        partial=partial,
    )


def with_log_sum(partial: ir.Value, like: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The result and each query's log-sum-exp, from a partial result."""
    weighted, peak, total = attending.split_partial(partial)
    return ops.cast(attending.normalize(weighted, total, False), dtype(like)), add(peak, log(total))


def flashmask_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    ranges: ir.Value | None,
    causal: bool,
    scale: float | None,
    wants_log_sum: bool,
) -> list[ir.Value]:
    """On `[batch, positions, heads, depth]`. The log-sum-exp is `[batch, heads, queries]`."""
    if any(rank(operand) != 4 for operand in (query, key, value)):
        listed = ", ".join(format_shape(shape(operand)) for operand in (query, key, value))
        raise CompileError(f"expected [batch, positions, heads, depth], but got {listed}")
    query, key, value = (ops.transpose(operand, _SWAP_HEADS) for operand in (query, key, value))
    heads, queries, keys = shape(query)[1], shape(query)[2], shape(key)[2]
    if heads % shape(key)[1] != 0:
        raise CompileError(f"{heads} query heads cannot share {shape(key)[1]} key heads")
    visible = None
    if ranges is not None:
        _check_ranges(ranges, causal, shape(query), shape(key))
        visible = views.repeat_each(_visible(ranges, causal, queries), heads // shape(ranges)[1], 1)
    if causal:
        rows, columns = (ops.iota([queries, keys], axis) for axis in (0, 1))
        below = ops.compare("le", add(columns, queries - keys), rows)
        visible = (
            below
            if visible is None
            else ops.elementwise("and", visible, views.broadcast_to(below, shape(visible)))
        )
    result = attention(query, key, value, visible, False, scale, True, wants_log_sum)
    result, *rest = with_log_sum(result, query) if wants_log_sum else [result]
    return [ops.transpose(result, _SWAP_HEADS), *rest]


def _check_ranges(
    ranges: ir.Value, causal: bool, query: tuple[Size, ...], key: tuple[Size, ...]
) -> None:
    name, given = "startend_row_indices", shape(ranges)
    if not dtypes.is_signed_integer(dtype(ranges)):
        raise CompileError(f"{name} must hold int32, not {dtype(ranges)}")
    if (
        len(given) != 4
        or given[0] not in (1, query[0])
        or given[1] not in (1, key[1], query[1])
        or given[2] != key[2]
    ):
        heads = " or ".join(map(str, dict.fromkeys((1, key[1], query[1]))))
        raise CompileError(
            f"{name} must be [{query[0]}, {heads}, {key[2]}, n], not {format_shape(given)}"
        )
    if (causal, given[3]) not in HIDDEN_RANGES:
        allowed = "1 or 2" if causal else "2 or 4"
        raise CompileError(f"with causal={causal}, {name} has {allowed} columns, not {given[3]}")


def _visible(ranges: ir.Value, causal: bool, queries: Size) -> ir.Value:
    batch, heads, keys, count = shape(ranges)
    scores = [batch, heads, queries, keys]
    rows = ops.broadcast(ops.iota([queries], 0), scores, [2])

    def compare(predicate: str, column: int) -> ir.Value:
        limits = ops.slice(ranges, [0, 0, 0, column], [batch, heads, keys, 1])
        limits = ops.cast(ops.reshape(limits, [batch, heads, keys]), I64)
        return ops.compare(predicate, rows, ops.broadcast(limits, scores, [0, 1, 3]))

    def outside(start: int | None, end: int | None) -> ir.Value:
        sides = [
            compare(p, column) for p, column in (("lt", start), ("ge", end)) if column is not None
        ]
        return functools.reduce(functools.partial(ops.elementwise, "or"), sides)

    each = [outside(*hidden) for hidden in HIDDEN_RANGES[causal, scope.static(count, "n")]]
    return functools.reduce(functools.partial(ops.elementwise, "and"), each)
