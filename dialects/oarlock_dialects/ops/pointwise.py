"""The rules that all elementwise ops share, and the ops that test, choose or convert."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, operations, scalars
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.operations import attribute, build, producer
from oarlock_dialects.ops.sources import full_like, splat_value
from oarlock_dialects.ops.views import transpose
from oarlock_dialects.rules import Index, InvalidValueError, Kind, Loops, Read, Rules, define
from oarlock_dialects.tensors import dtype, shape


def elementwise(name: str, *operands: ir.Value) -> ir.Value:
    """An op of ElementwiseOps.td whose operands and result have one type, such as "add"."""
    return build(name, operands, shape(operands[0]), dtype(operands[0]))


def same_position(op: ir.Operation, index: Index, _: Loops) -> list[Read]:
    return [Read(index)] * len(op.operands)


def permuted_elementwise(
    op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]
) -> ir.Value:
    return transpose(operations.rebuild(op, values, shape(values[0])), order)


def widen_operands(op: ir.Operation, values: Sequence[ir.Value]) -> tuple[DType, list[ir.Value]]:
    narrow = dtype(op.operands[0])
    wide = dtypes.widened(narrow)
    return wide, [scalars.convert(value, narrow, wide) for value in values]


def _finite_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    if not np.isfinite(operands[0]).all():
        raise InvalidValueError("a value is NaN or infinite")
    return operands[0]


define(
    "finite",
    Rules(
        Kind.ELEMENTWISE,
        _finite_reference,
        same_position,
        lambda op, values: values[0],
        permuted=permuted_elementwise,
        gradient=lambda op, cotangent, _: cotangent,
        check=lambda op: "finite",
    ),
)


def compare(predicate: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """`predicate` is eq, ne, lt, le, gt or ge."""
    return build("compare", [left, right], shape(left), dtypes.BOOL, predicate=predicate)


def _compare_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    left, right = (
        operand.astype(dtypes.widened(operand.dtype), copy=False) for operand in operands
    )
    return np.asarray(getattr(left, f"__{attribute(op, 'predicate')}__")(right))


def _compare_scalar(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    wide, (left, right) = widen_operands(op, values)
    return scalars.compare(attribute(op, "predicate"), left, right, wide)


define(
    "compare",
    Rules(
        Kind.ELEMENTWISE,
        _compare_reference,
        same_position,
        _compare_scalar,
        permuted=permuted_elementwise,
    ),
)


def select(condition: ir.Value, on_true: ir.Value, on_false: ir.Value) -> ir.Value:
    return build("select", [condition, on_true, on_false], shape(on_true), dtype(on_true))


def _simplify_select(op: ir.Operation) -> ir.Value | None:
    condition = splat_value(op.operands[0])
    return None if condition is None else op.operands[1 if condition else 2]


def _select_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    choices = [cotangent, full_like(cotangent, 0)]
    return select(op.operands[0], *(choices if position == 1 else choices[::-1]))


define(
    "select",
    Rules(
        Kind.ELEMENTWISE,
        lambda op, operands, _: np.where(operands[0], operands[1], operands[2]),
        same_position,
        lambda op, values: scalars.select(*values),
        simplify=_simplify_select,
        gradient=_select_gradient,
        permuted=permuted_elementwise,
    ),
)


def cast(value: ir.Value, new_dtype: DType) -> ir.Value:
    return value if dtype(value) == new_dtype else build("cast", [value], shape(value), new_dtype)


def _simplify_cast(op: ir.Operation) -> ir.Value | None:
    source, target = op.operands[0], dtype(op.result)
    if dtype(source) == target:
        return source
    earlier = producer(source, "oar.cast")
    if earlier is None or dtype(earlier.operands[0]) != target:
        return None
    # Only a round trip through a type that holds every value is no rounding.
    between = dtype(source)
    if dtypes.is_float(target):
        exact = between in (dtypes.F32, dtypes.F64) and between.itemsize > target.itemsize
    else:
        exact = target == dtypes.BOOL or (
            between.kind in "iu" and between.itemsize >= target.itemsize
        )
    return earlier.operands[0] if exact else None


define(
    "cast",
    Rules(
        Kind.ELEMENTWISE,
        lambda op, operands, _: dtypes.convert(operands[0], dtype(op.result)),
        same_position,
        lambda op, values: scalars.convert(values[0], dtype(op.operands[0]), dtype(op.result)),
        simplify=_simplify_cast,
        gradient=lambda op, cotangent, _: cast(cotangent, dtype(op.operands[0])),
        permuted=permuted_elementwise,
    ),
)
