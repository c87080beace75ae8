"""Tensor types with named sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from mlir import ir

from oarlock_dialects import _native, dtypes, sizes
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Shape, Size


def sizes_attribute(values: Iterable[Size]) -> ir.Attribute:
    return ir.Attribute._CAPICreate(_native.make_sizes(CONTEXT, values))


@functools.lru_cache(maxsize=1 << 14)
def tensor_type(shape: Shape, dtype: DType) -> ir.Type:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise CompileError(f"the shape {sizes.format_shape(shape)} has a negative size")
    dynamic = ir.ShapedType.get_dynamic_size()
    extents = [size if isinstance(size, int) else dynamic for size in shape]
    encoding = sizes_attribute(shape) if dynamic in extents else None
    location = ir.Location.unknown(CONTEXT)
    return ir.RankedTensorType.get(extents, dtypes.to_mlir(dtype), encoding, location)


@functools.lru_cache(maxsize=1 << 14)
def describe_type(tensor: ir.Type) -> tuple[Shape, DType]:
    if isinstance(tensor, ir.RankedTensorType):
        named = None if tensor.encoding is None else _native.read_sizes(tensor.encoding)
        if named is not None or tensor.has_static_shape:
            found = tuple(named or tensor.shape), dtypes.from_mlir(tensor.element_type)
            if tensor_type(*found) == tensor:
                return found
    raise CompileError(f"{tensor} is not a tensor with static or named sizes")


def shape(value: ir.Value) -> Shape:
    return describe_type(value.type)[0]


def dtype(value: ir.Value) -> DType:
    return describe_type(value.type)[1]


def rank(value: ir.Value) -> int:
    return len(shape(value))


def element_count(value: ir.Value) -> Size:
    return _count_elements(value.type)


@functools.lru_cache(maxsize=1 << 14)
def _count_elements(tensor: ir.Type) -> Size:
    return sizes.product(describe_type(tensor)[0])


def byte_count(value: ir.Value) -> Size:
    return element_count(value) * dtype(value).itemsize
