"""For training: the ops whose plain lowering has PyTorch's value, but not its gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlir import ir

from oarlock.op_builders import arithmetic, indexing, pooling, reductions, views
from oarlock.op_builders.arithmetic import eq, isnan, logical_or, where
from oarlock.op_builders.promotion import Operand, result_type, unify
from oarlock.torch_import.lowerings.table import TRACKED, lower
from oarlock_dialects import dtypes, ops
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

_lower = functools.partial(lower, table=TRACKED)


def _clamp(value: ir.Value, low: Operand | None, high: Operand | None = None) -> ir.Value:
    """A value that lies on a bound keeps its gradient, so one that starts at 0 can move."""
    kind = result_type(value, *(bound for bound in (low, high) if bound is not None))
    for is_beyond, limit in ((arithmetic.lt, low), (arithmetic.gt, high)):
        if limit is not None:
            value, bound = unify(value, limit, kind=kind)
            value = where(logical_or(is_beyond(value, bound), isnan(bound)), bound, value)
    return value


_lower("clamp clamp.Tensor clip clip.Tensor clamp_min clamp_min.Tensor", _clamp)
_lower("clamp_max clamp_max.Tensor", lambda value, high: _clamp(value, None, high))


def _untracked(value: ir.Value) -> ir.Value:
    return ops.stop_gradient(value) if dtypes.is_float(dtype(value)) else value


def _sharing(choose: arithmetic.Binary, left: ir.Value, right: ir.Value) -> ir.Value:
    """A constant takes only half of a tie too, once it no longer looks like ReLU's zero."""
    return choose(*(x if ops.splat_value(x) is None else _untracked(x) for x in unify(left, right)))


_lower("maximum max.other", functools.partial(_sharing, arithmetic.maximum))
_lower("minimum min.other", functools.partial(_sharing, arithmetic.minimum))


def _only(combiner: str, value: ir.Value, is_chosen: ir.Value, *along: Any) -> ir.Value:
    """The extreme, whose gradient goes to one of the elements that attain it."""
    neutral = dtypes.value_range(dtype(value))[combiner == "min"]
    return reductions.extreme(combiner, where(is_chosen, value, neutral), *along)


def _extreme(combiner: str, value: ir.Value, axis: int, keep: bool) -> tuple[ir.Value, ir.Value]:
    position = reductions.arg_extreme(combiner, value, axis, keepdims=True)
    found = value
    if rank(value):
        places = ops.iota(shape(value), views.resolve_axis(axis, rank(value)))
        found = _only(combiner, value, eq(places, position), axis, keep)
    return found, ops.reshape(position, shape(found))


_lower("max.dim", functools.partial(_extreme, "max"))
_lower("min.dim", functools.partial(_extreme, "min"))


def _max_pool(count: int, value: ir.Value, *settings: Any) -> tuple[ir.Value, ir.Value]:
    geometry = pooling.windows(count, *settings)
    first = pooling.max_pool_offsets(value, geometry)
    patches = pooling.slide(value, geometry, dtypes.value_range(dtype(value))[0])
    offsets = pooling.slide(indexing.flat_positions(shape(value)[-count:]), geometry, -1)
    is_first = eq(offsets, views.align(first, 0, rank(patches)))
    return _only("max", patches, is_first, range(-count, 0)), first


def _adaptive_max_pool(value: ir.Value, counts: Sequence[Size]) -> tuple[ir.Value, ir.Value]:
    first = pooling.adaptive_max_pool(value, counts)[1]
    image, offsets = (views.flatten(x, -len(counts)) for x in (value, first))
    return ops.reshape(indexing.take_along_axis(image, offsets, -1), shape(first)), first


def _pooling(count: int) -> None:
    _lower(f"max_pool{count}d", lambda *arguments: _max_pool(count, *arguments)[0])
    _lower(f"max_pool{count}d_with_indices", functools.partial(_max_pool, count))
    _lower(f"adaptive_max_pool{count}d", _adaptive_max_pool)


for axis_count in (1, 2, 3):
    _pooling(axis_count)
