"""The dtype of a result, as `torch.result_type` finds it, and operands converted to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeAlias

import numpy as np
from mlir import ir

from oarlock.op_builders import views
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import BOOL, C64, F32, I64, DType, Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, Symbolic
from oarlock_dialects.tensors import dtype, rank, shape

P = ParamSpec("P")


@dataclass(frozen=True)
class Computed:
    """A Python number that is known only at run time, such as `1 / seq`, as a 0-d tensor."""

    value: ir.Value


Scalar = Number | complex | Symbolic | Computed
Operand: TypeAlias = ir.Value | Scalar


def category(kind: DType) -> int:
    """Bools rank below integers, those below floats, and those below complex numbers."""
    if dtypes.is_inexact(kind):
        return 3 if dtypes.is_complex(kind) else 2
    return 0 if kind == BOOL else 1


def promote_types(left: DType, right: DType) -> DType:
    if left == right:
        return left
    if dtypes.is_complex(left) or dtypes.is_complex(right):
        return max(map(dtypes.complex_type, (left, right)), key=lambda kind: kind.itemsize)
    if category(left) != category(right):
        return max(left, right, key=category)
    if not dtypes.is_float(left):
        common: DType = np.promote_types(left, right)
        if not dtypes.is_float(common):
            return common
    elif min(left.itemsize, right.itemsize) > 1:
        return (
            F32 if left.itemsize == right.itemsize else max(left, right, key=lambda t: t.itemsize)
        )
    raise CompileError(f"{left} and {right} have no common dtype; cast one of them")


def dtype_of(operand: Operand) -> DType:
    if isinstance(operand, ir.Value):
        return dtype(operand)
    if isinstance(operand, Computed):
        return (BOOL, I64, F32)[category(dtype(operand.value))]
    if isinstance(operand, int | float | Symbolic):
        return BOOL if isinstance(operand, bool) else F32 if isinstance(operand, float) else I64
    if isinstance(operand, complex):
        return C64
    raise CompileError(f"expected a tensor or a number, but got {operand!r}")


def result_type(*operands: Operand) -> DType:
    """Tensors outrank 0-d tensors, and those numbers, except in a higher category."""
    tiers: dict[int, DType] = {}
    for operand in operands:
        tier = (0 if rank(operand) else 1) if isinstance(operand, ir.Value) else 2
        kind = dtype_of(operand)
        tiers[tier] = promote_types(tiers.get(tier, kind), kind)
    return functools.reduce(_outranking, (tiers[tier] for tier in sorted(tiers)))


def _outranking(higher: DType, lower: DType) -> DType:
    if category(lower) <= category(higher):
        return higher
    return dtypes.complex_type(higher) if dtypes.is_float(higher) else lower


def float_type(*operands: Operand) -> DType:
    """The result type of a function that makes floats of integers."""
    kind = result_type(*operands)
    return kind if dtypes.is_inexact(kind) else F32


def shape_of(operand: Operand) -> tuple[Size, ...]:
    return shape(operand) if isinstance(operand, ir.Value) else ()


def convert(operand: Operand, kind: DType, new_shape: Sequence[Size] | None = None) -> ir.Value:
    """An operand as a tensor of this dtype, broadcast to a shape if one is given."""
    new_shape = shape_of(operand) if new_shape is None else new_shape
    if isinstance(operand, int | float | complex):
        return ops.full(new_shape, operand, kind)
    if isinstance(operand, Symbolic):
        return ops.cast(ops.size(operand, new_shape), kind)
    value = operand.value if isinstance(operand, Computed) else operand
    return views.broadcast_to(ops.cast(value, kind), new_shape)


def unify(*operands: Operand, kind: DType | None = None) -> list[ir.Value]:
    """The operands in one shape and one dtype, by default their result type."""
    kind = result_type(*operands) if kind is None else kind
    common = views.broadcast_shapes(*map(shape_of, operands))
    return [convert(operand, kind, common) for operand in operands]


def widen(value: ir.Value) -> ir.Value:
    return ops.cast(value, dtypes.widened(dtype(value)))


def float_function(
    function: Callable[Concatenate[ir.Value, P], ir.Value],
) -> Callable[Concatenate[ir.Value, P], ir.Value]:
    """Gives a function a wide float as its first argument, and rounds its result once."""

    @functools.wraps(function)
    def rounded_once(value: ir.Value, /, *args: P.args, **kwargs: P.kwargs) -> ir.Value:
        kind = float_type(value)
        return ops.cast(function(ops.cast(value, dtypes.widened(kind)), *args, **kwargs), kind)

    return rounded_once


def real_function(
    function: Callable[Concatenate[ir.Value, P], ir.Value],
) -> Callable[Concatenate[ir.Value, P], ir.Value]:
    """As `float_function`, for one whose result is real even if its argument is complex."""
    on_floats = float_function(function)

    @functools.wraps(function)
    def measured(value: ir.Value, /, *args: P.args, **kwargs: P.kwargs) -> ir.Value:
        return (function if dtypes.is_complex(dtype(value)) else on_floats)(value, *args, **kwargs)

    return measured
