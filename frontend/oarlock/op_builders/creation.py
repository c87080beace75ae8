"""Tensors made from numbers, and from other tensors side by side."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import scope, views
from oarlock.op_builders.arithmetic import add, div, eq, ge, le, lt, masked_fill, mul, sub, where
from oarlock.op_builders.promotion import (
    Computed,
    Operand,
    Scalar,
    convert,
    dtype_of,
    promote_types,
    result_type,
)
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import F32, F64, I64, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, Symbolic
from oarlock_dialects.tensors import dtype, rank, shape


def full(new_shape: Sequence[Size], fill: Operand, kind: DType | None = None) -> ir.Value:
    for size in new_shape:
        scope.require_at_most(0, size, f"the size {size} is negative")
    return convert(fill, dtype_of(fill) if kind is None else kind, new_shape)


def positions(count: Size) -> ir.Value:
    return ops.iota([count], 0)


def _step_count(start: Scalar, stop: Scalar, step: Scalar) -> Size:
    if step == 0:
        raise CompileError("the step of a range is zero")
    if isinstance(start, int | float) and isinstance(stop, int | float) and isinstance(step, float):
        return max(math.ceil((stop - start) / step), 0)
    whole: list[Size] = []
    for bound in (start, stop, step):
        if isinstance(bound, complex):
            raise CompileError(f"a range takes real numbers, but got {bound}")
        if isinstance(bound, Computed):
            raise CompileError("the bounds of a dynamic range must be whole numbers")
        if isinstance(bound, float) and not bound.is_integer():
            if any(isinstance(other, Symbolic) for other in (start, stop, step)):
                raise CompileError("the bounds of a dynamic range must be whole numbers")
            return _step_count(start, stop, float(step))  # type: ignore[arg-type]
        whole.append(int(bound) if isinstance(bound, float) else bound)
    first, end, stride = whole
    span, stride = (first - end, -stride) if scope.is_negative(stride) else (end - first, stride)
    return scope.larger(scope.quotient(span + stride - 1, stride), 0)


def arange(start: Scalar, stop: Scalar, step: Scalar = 1, kind: DType | None = None) -> ir.Value:
    kind = promote_types(result_type(start, stop, step), I64) if kind is None else kind
    values = positions(_step_count(start, stop, step))
    if dtypes.is_float(result_type(start, step)):
        exact = F64 if dtypes.is_float(kind) else I64
        values, start, step = (convert(item, exact) for item in (values, start, step))
    values = values if step == 1 else mul(values, step)
    return ops.cast(values if start == 0 else add(values, start), kind)


def linspace(start: Operand, stop: Operand, count: Size, kind: DType | None = None) -> ir.Value:
    kind = F32 if kind is None else kind
    wide = dtypes.widened(kind) if dtypes.is_float(kind) else F64
    start, stop = (ops.cast(convert(end, kind), wide) for end in (start, stop))
    step, index = div(sub(stop, start), scope.larger(count - 1, 1)), positions(count)
    # Each half counts from its own end, so that both ends are exact.
    rising, falling = add(start, mul(step, index)), sub(stop, mul(step, sub(count - 1, index)))
    return ops.cast(where(lt(index, scope.larger(count // 2, 1)), rising, falling), kind)


def eye(rows: Size, columns: Size, kind: DType | None = None) -> ir.Value:
    on_diagonal = eq(ops.iota([rows, columns], 0), ops.iota([rows, columns], 1))
    return ops.cast(on_diagonal, F32 if kind is None else kind)


def _diagonal_numbers(value: ir.Value) -> ir.Value:
    if rank(value) < 2:
        raise CompileError(f"a triangle needs a matrix, but got a tensor of rank {rank(value)}")
    return sub(ops.iota(shape(value)[-2:], 1), ops.iota(shape(value)[-2:], 0))


def tril(value: ir.Value, diagonal: Size = 0) -> ir.Value:
    return masked_fill(value, ge(_diagonal_numbers(value), diagonal + 1), 0)


def triu(value: ir.Value, diagonal: Size = 0) -> ir.Value:
    return masked_fill(value, le(_diagonal_numbers(value), diagonal - 1), 0)


def concatenate(values: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    if not values or any(rank(value) == 0 for value in values):
        raise CompileError("concatenation needs one or more tensors, and none that is 0-d")
    kind = functools.reduce(promote_types, map(dtype, values))
    # Eager lets the empty vector join tensors of any rank.
    kept = [value for value in values if shape(value) != (0,)]
    if not kept:
        return ops.cast(values[0], kind)
    axis = views.resolve_axis(axis, rank(kept[0]))
    pieces = [
        views.respell(value, views.replaced(shape(kept[0]), axis, *shape(value)[axis : axis + 1]))
        for value in kept
    ]
    pieces = [ops.cast(piece, kind) for piece in pieces]
    return pieces[0] if len(pieces) == 1 else ops.concat(pieces, axis)


def stack(values: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    return concatenate([views.unsqueeze(value, axis) for value in values], axis)


def roll(value: ir.Value, shifts: Sequence[Size], axes: Sequence[int] = ()) -> ir.Value:
    """Without axes, the flattened tensor rolls."""
    if not axes:
        return ops.reshape(roll(views.flatten(value), shifts, [0]), shape(value))
    if len(shifts) != len(axes):
        raise CompileError(f"got {len(shifts)} shift(s) for {len(axes)} axes")
    for shift, axis in zip(shifts, axes, strict=True):
        extent = views.length(value, axis)
        moved = scope.modulo(shift, scope.larger(extent, 1))
        if moved != 0:
            head, tail = views.split(value, [extent - moved, moved], axis)
            value = concatenate([tail, head], axis)
    return value
