"""ATen's ops that make a tensor from numbers."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import creation
from oarlock.op_builders.promotion import Operand
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import tensors
from oarlock_dialects.dtypes import F32, DType
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import shape


@lowers("new_full")
def _new_full(like: ir.Value, size: Sequence[Size], fill: Operand, dtype: DType | None) -> ir.Value:
    return creation.full(size, fill, tensors.dtype(like) if dtype is None else dtype)


@lowers("full_like fill.Scalar fill.Tensor")
def _full_like(like: ir.Value, fill: Operand, dtype: DType | None = None) -> ir.Value:
    return _new_full(like, shape(like), fill, dtype)


def _filled(plain: str, like: str, new: str, fill: float) -> None:
    lower(plain, lambda size, dtype: creation.full(size, fill, dtype))
    lower(like, lambda other, dtype=None: _full_like(other, fill, dtype))
    lower(new, lambda other, size, dtype: _new_full(other, size, fill, dtype))


_filled("ones", "ones_like", "new_ones", 1.0)
_filled("zeros empty.memory_format", "zeros_like empty_like zero", "new_zeros new_empty", 0.0)
lower("empty_strided empty_permuted", lambda size, _, dtype: creation.full(size, 0.0, dtype))
lower("new_empty_strided", lambda like, size, _, dtype: _new_full(like, size, 0, dtype))
lower("full", lambda size, fill, dtype: creation.full(size, fill, dtype))
lower("scalar_tensor", lambda x, dtype: creation.full([], x, F32 if dtype is None else dtype))

lower("arange", lambda stop, dtype: creation.arange(0, stop, 1, dtype))
lower("arange.start", lambda start, stop, dtype: creation.arange(start, stop, 1, dtype))
lower(
    "arange.start_step", lambda start, stop, step, dtype: creation.arange(start, stop, step, dtype)
)
lower(
    "prims::iota",
    lambda count, start, step, dtype: creation.arange(start, start + count * step, step, dtype),
)
lower(
    "linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor",
    lambda start, stop, count, dtype: creation.linspace(start, stop, count, dtype),
)
lower("eye", lambda rows, dtype: creation.eye(rows, rows, dtype))
lower("eye.m", lambda rows, columns, dtype: creation.eye(rows, columns, dtype))
