"""One device's part of attention, whose keys may be on other devices, and of its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from mlir import ir

from oarlock_compiler.passes.sharding import shares
from oarlock_compiler.passes.sharding.local_ops import Split
from oarlock_compiler.passes.sharding.resharding import with_lags
from oarlock_dialects import layouts, ops, tensors
from oarlock_dialects.layouts import Layout, axes_of
from oarlock_dialects.mesh import Axes, Axis, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending, collectives


def local_attention(split: Split) -> ir.Value:
    """Keys that are split like the queries go round a ring. Others stay, and results travel."""
    assert split.signature.ring is not None
    queries, keys = (split.assignment.get(factor, ()) for factor in split.signature.ring)
    op, axes = split.op, axes_of(keys)
    if not keys:
        return _attend(split, queries, keys, keys, attribute(op, "partial", False))
    if axes != axes_of(queries):
        parts = collectives.all_gather(_attend(split, queries, keys, keys, True), axes)
    else:
        parts = _go_round(split, queries, keys)
    weighted, peak, total = attending.merge_parts(parts)
    if attribute(op, "partial"):
        return attending.join_partial(weighted, peak, total)
    result = attending.normalize(weighted, total, attribute(op, "empty_is_nan", False))
    return ops.cast(result, tensors.dtype(op.result))


def local_attention_gradient(split: Split) -> ir.Value:
    """Each device has all of the keys."""
    op = split.op
    given = dict(zip(attending.operand_names(op), split.operands(), strict=True))
    is_causal = _hide_by_position(op, given, split.sharding(0).dimensions[-2], ())
    settings, element = attending.settings_of(op, "by"), tensors.dtype(op.result)
    return attending.build_named(
        "attention_gradient", given, split.shape, element, causal=is_causal, **settings
    )


def _go_round(split: Split, queries: Layout, keys: Layout) -> ir.Value:
    parts: list[ir.Value] = []
    for lags in _turns(axes_of(keys)):
        # A lag of a whole turn tells a mask's keys from its queries, and changes no position.
        apart = {axis: lag or axis.size for axis, lag in lags.items()}
        held, seen = (with_lags(keys, each.__getitem__) for each in (lags, apart))
        if len(parts) == 2:
            parts = [attending.join_partial(*attending.merge_parts(_stacked(parts)))]
        parts.append(_attend(split, queries, held, seen, True))
    return _stacked(parts)


def _stacked(parts: list[ir.Value]) -> ir.Value:
    return ops.concat([ops.reshape(part, [1, *tensors.shape(part)]) for part in parts], 0)


def _turns(axes: Axes) -> Iterator[dict[Axis, int]]:
    """Every combination of lags, each one step along one axis from the last."""
    lags = dict.fromkeys(axes, 0)
    for turn in range(1, device_count(axes) + 1):
        yield dict(lags)
        moved = next(
            n for n in reversed(range(len(axes))) if n == 0 or turn % device_count(axes[n:])
        )
        lags[axes[moved]] = (lags[axes[moved]] + 1) % axes[moved].size


def _attend(split: Split, queries: Layout, keys: Layout, seen: Layout, partial: bool) -> ir.Value:
    """`keys` is their layout in the keys and the values, and `seen` in the scores."""
    op, last = split.op, tensors.rank(split.op.result) - 1
    is_padded, given = layouts.is_padded(keys), {}
    for number, (name, value) in enumerate(attending.named_operands(op).items()):
        sharding = split.sharding(number)
        if number > 0:
            sharding = (
                sharding.with_layout(last - 1, keys)
                if number < 3
                else sharding.with_layout(last, seen)
            )
        fill = 0 if name == "value" and is_padded else None
        given[name] = split.supplier.local(value, sharding, fill)
    is_causal = _hide_by_position(op, given, queries, seen)
    return attending.attention_like(op, given, causal=is_causal, partial=partial)


def _hide_by_position(
    op: ir.Operation, given: dict[str, ir.Value], queries: Layout, seen: Layout
) -> bool:
    """Masks padded keys, and later ones if either side is split. Returns if it stays causal."""
    scores = [*tensors.shape(given["query"])[:-1], tensors.shape(given["key"])[-2]]
    last, is_padded = len(scores) - 1, layouts.is_padded(seen)
    conditions = [ops.broadcast(shares.is_real(seen), scores[-2:], [1])] if is_padded else []
    is_causal: bool = attribute(op, "causal", False)
    if is_causal and (queries or seen):
        rows, columns = (
            ops.broadcast(shares.positions(layout, scores[axis - 2]), scores[-2:], [axis])
            for axis, layout in enumerate((queries, seen))
        )
        conditions.append(ops.compare("le", columns, rows))
        is_causal = False
    if conditions:
        both = functools.partial(ops.elementwise, "and")
        visible = ops.broadcast(functools.reduce(both, conditions), scores, [last - 1, last])
        if "fill" in given:
            given["fill"] = ops.select(
                visible, given["fill"], ops.full_like(given["fill"], -math.inf)
            )
        given["mask"] = both(given["mask"], visible) if "mask" in given else visible
    return is_causal
