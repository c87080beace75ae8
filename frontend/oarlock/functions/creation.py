"""Tensors from numbers and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from oarlock.op_builders import creation, indexing, views
from oarlock.op_builders.promotion import Operand, convert, dtype_of
from oarlock.tensors import recording, trees
from oarlock.tensors.tensor import Data, Length, Tensor, TensorLike, apply, apply_all
from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import C64, C128, F32, F64, DType
from oarlock_dialects.errors import CompileError

Shape = Length | Sequence[Length]


def _dtype(kind: DTypeLike | None) -> DType | None:
    return None if kind is None else np.dtype(kind)


def as_shape(shape: Shape) -> Sequence[Length]:
    return shape if isinstance(shape, Sequence) else [shape]


def _converted(item: Operand, kind: DType | None) -> ir.Value:
    return convert(item, dtype_of(item) if kind is None else kind)


def asarray(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from an array, a DLPack tensor, a number, a size or nested lists.

    Python's floats become float32. It shares no memory with anything but a tensor that it is given.
    """
    if isinstance(x, Tensor):
        if dtype is None or x.dtype == dtype:
            return x
    elif isinstance(x, np.generic):
        dtype = x.__class__ if dtype is None else dtype
        x = x if isinstance(x, np.integer | np.floating) else np.asarray(x)
    elif isinstance(x, list | tuple | range):
        if any(isinstance(leaf, Tensor) for leaf in trees.leaves(x)):
            pieces = [asarray(item, dtype) for item in x]
            return apply("asarray", creation.stack, pieces, tensor_count=0)
        x = _from_lists(x, dtype)
    elif hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray):
        try:
            x = np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            recording.refuse("asarray", f"cannot read the {type(x).__name__}: {error}")
    return apply("asarray", _converted, x, _dtype(dtype), tensor_count=0, numbers_as_data=True)


def _from_lists(items: Sequence[Any], dtype: DTypeLike | None) -> np.ndarray[Any, Any]:
    try:
        data = np.array(items, dtype)
    except (ValueError, OverflowError) as error:
        recording.refuse("asarray", str(error))
    has_types = any(isinstance(leaf, np.ndarray) for leaf in trees.leaves(items))
    narrower = {F64: F32, C128: C64}.get(data.dtype)
    return data if dtype is not None or has_types or narrower is None else data.astype(narrower)


def array(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """As `asarray`, but always a new tensor."""
    tensor = asarray(x, dtype)
    return tensor.copy() if tensor is x else tensor


def full(shape: Shape, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    settings = (as_shape(shape), fill_value, _dtype(dtype))
    return apply("full", creation.full, *settings, tensor_count=0, numbers_as_data=True)


def zeros(shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    return full(shape, 0.0, dtype)


def ones(shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    return full(shape, 1.0, dtype)


def as_data(x: Any) -> Data:
    """Something with a shape and a dtype. An array is not copied."""
    return x if isinstance(x, np.ndarray) else asarray(x)


def full_like(x: Data, /, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    x = as_data(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Data, /, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Data, /, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 1, dtype)


def arange(
    start: Length | float,
    stop: Length | float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    bounds = (0, start) if stop is None else (start, stop)
    return apply("arange", creation.arange, *bounds, step, _dtype(dtype), tensor_count=0)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: Length = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    count = num if endpoint else num + 1
    points = apply("linspace", creation.linspace, start, stop, count, _dtype(dtype), tensor_count=0)
    return points if endpoint else points[:-1]


def eye(n: Length, m: Length | None = None, /, *, dtype: DTypeLike | None = None) -> Tensor:
    return apply("eye", creation.eye, n, n if m is None else m, _dtype(dtype), tensor_count=0)


def _grids(vectors: Sequence[ir.Value], order: str) -> list[ir.Value]:
    if order not in ("xy", "ij"):
        raise CompileError(f"indexing must be 'xy' or 'ij', not {order!r}")
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if order == "xy" else axes[:2]
    shape = [tensors.element_count(vectors[axis]) for axis in axes]
    return [ops.broadcast(views.flatten(x), shape, [n]) for x, n in zip(vectors, axes, strict=True)]


def meshgrid(*vectors: Data, indexing: str = "xy") -> tuple[Tensor, ...]:
    """With "xy", as in NumPy, the first vector runs along the second axis."""
    listed = list(map(as_data, vectors))
    return tuple(apply_all("meshgrid", _grids, listed, indexing, tensor_count=0))


def tril(x: Data, /, k: int = 0) -> Tensor:
    return apply("tril", creation.tril, x, k)


def triu(x: Data, /, k: int = 0) -> Tensor:
    return apply("triu", creation.triu, x, k)


def one_hot(indices: Data, /, num_classes: Length) -> Tensor:
    """Ones and zeros of int64, along a new last axis."""
    return apply("one_hot", indexing.one_hot, indices, num_classes)
