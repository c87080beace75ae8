"""Complex values, which exist only while a program is being built.

A complex value is a marker that joins two real tensors. `ops.complex_forms` builds each op on it
from ops on those, so no pass and no target sees one. In memory, as an input, an output or a weight,
it is a real tensor with a last axis of 2, which has the bytes of NumPy's and PyTorch's layout.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, operations, tensors
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import build
from oarlock_dialects.sizes import Shape, Size
from oarlock_dialects.tensors import dtype, shape

_MARKER = "builtin.unrealized_conversion_cast"


def is_complex(value: ir.Value) -> bool:
    return dtypes.is_complex(dtype(value))


def join(real: ir.Value, imaginary: ir.Value, *pairs: ir.Value) -> ir.Value:
    """The parts have one type. `pairs` is the tensor that they were read from, if there is one."""
    assert real.type == imaginary.type, f"the parts are {real.type} and {imaginary.type}"
    if dtype(real) not in (dtypes.F32, dtypes.F64):
        raise CompileError(f"the parts of a complex number cannot be {dtype(real)}")
    result = tensors.tensor_type(shape(real), dtypes.complex_type(dtype(real)))
    return operations.create(_MARKER, [real, imaginary, *pairs], [result]).result


def parts(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The real and the imaginary one."""
    real, imaginary, *_ = value.owner.operands
    return real, imaginary


def from_pairs(pairs: ir.Value) -> ir.Value:
    if shape(pairs)[-1:] != (2,):
        raise CompileError("only a last axis of size 2 can be read as complex numbers")
    *outer, _ = shape(pairs)

    def part(index: int) -> ir.Value:
        starts, steps = tensors.sizes_attribute([*[0] * len(outer), index]), (1,) * (len(outer) + 1)
        column = build("slice", [pairs], [*outer, 1], dtype(pairs), starts=starts, steps=steps)
        return build("reshape", [column], outer, dtype(pairs))

    return join(part(0), part(1), pairs)


def to_pairs(value: ir.Value) -> ir.Value:
    """A value as memory holds it. One that is not complex is returned as it is."""
    if not is_complex(value):
        return value
    real, imaginary, *source = value.owner.operands
    if source:
        return source[0]
    columns = [build("reshape", [x], [*shape(x), 1], dtype(x)) for x in (real, imaginary)]
    return build("concat", columns, [*shape(real), 2], dtype(real), axis=tensors.rank(real))


def stored_type(extents: Sequence[Size], kind: DType) -> tuple[Shape, DType]:
    """The shape and dtype of what `to_pairs` gives."""
    return (*extents, *[2] * dtypes.is_complex(kind)), dtypes.part_type(kind)


def erase_markers(function: ir.Operation) -> None:
    """No complex value may be used afterward."""
    for op in operations.ops_in(operations.body(function)):
        if op.name == _MARKER:
            op.erase()


def pairs_view(data: Array) -> Array:
    """The same memory, whatever its strides. An array that is not complex is returned as it is."""
    if not dtypes.is_complex(data.dtype):
        return data
    return data[..., None].view(dtypes.part_type(data.dtype))


def complex_array(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(dtypes.complex_type(pairs.dtype))[..., 0]
