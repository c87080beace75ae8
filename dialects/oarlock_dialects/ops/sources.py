"""Stored tensors, and tensors made from nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import complexes, dtypes, operations, scalars, sizes, tensors
from oarlock_dialects.dtypes import Array, DType, Number
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.sizes import Size


def result_shape(op: ir.Operation, dimensions: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(extent, dimensions) for extent in tensors.shape(op.result))


def weight(name: str, shape: Sequence[Size], dtype: DType) -> ir.Value:
    return build("weight", [], shape, dtype, name=name)


def state(name: str, shape: Sequence[Size], dtype: DType, zeroed: bool = False) -> ir.Value:
    """It starts as zeros, or else as the weight of the same name."""
    return build("state", [], shape, dtype, name=name, zeroed=zeroed)


def is_zeroed(op: ir.Operation) -> bool:
    return "zeroed" in op.attributes


def update(target: ir.Value, value: ir.Value) -> None:
    operations.create("oar.update", [complexes.to_pairs(target), complexes.to_pairs(value)], [])


def append(cache: ir.Value, rows: ir.Value) -> ir.Value:
    return operations.create("oar.append", [cache, rows], [cache.type]).result


define("weight", Rules(Kind.STORED))
define("state", Rules(Kind.STORED))


def full(shape: Sequence[Size], value: Number | complex, dtype: DType) -> ir.Value:
    return build("full", [], shape, dtype, value=operations.scalar_attribute(value, dtype))


def full_like(like: ir.Value, value: Number) -> ir.Value:
    return full(tensors.shape(like), value, tensors.dtype(like))


def splat_value(value: ir.Value) -> Number | None:
    """The number that a tensor is filled with, if it is an `oar.full`."""
    op = operations.producer(value, "oar.full")
    return None if op is None else fill_value(op)


def fill_value(op: ir.Operation) -> Number:
    return dtypes.convert_number(attribute(op, "value"), tensors.dtype(op.result))


def _fill(op: ir.Operation, value: Number, dimensions: Mapping[str, int]) -> Array:
    return np.broadcast_to(
        np.asarray(value, tensors.dtype(op.result)), result_shape(op, dimensions)
    )


define(
    "full",
    Rules(
        Kind.GENERATED,
        reference=lambda op, _, dimensions: _fill(op, fill_value(op), dimensions),
        scalar=lambda op, _: scalars.constant(fill_value(op), tensors.dtype(op.result)),
    ),
)


def size(value: Size, shape: Sequence[Size] = ()) -> ir.Value:
    """The value of a size as int64 data."""
    if isinstance(value, int):
        return full(shape, value, dtypes.I64)
    return build("size", [], shape, dtypes.I64, value=tensors.sizes_attribute([value]))


def _size_reference(op: ir.Operation, _: Sequence[Array], dimensions: Mapping[str, int]) -> Array:
    return _fill(op, sizes.evaluate(attribute(op, "value")[0], dimensions), dimensions)


define(
    "size",
    Rules(Kind.GENERATED, _size_reference, position=lambda op, _: attribute(op, "value")[0]),
)


def iota(shape: Sequence[Size], axis: int) -> ir.Value:
    return build("iota", [], shape, dtypes.I64, axis=axis)


def positions_along(shape: Sequence[int], axis: int) -> Array:
    ramp = np.arange(shape[axis], dtype=np.int64).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(ramp, shape)


define(
    "iota",
    Rules(
        Kind.GENERATED,
        lambda op, _, dims: positions_along(result_shape(op, dims), attribute(op, "axis")),
        position=lambda op, index: index[attribute(op, "axis")],
    ),
)
