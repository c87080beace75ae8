"""Creating and reading ops, with attributes as Python values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mlir import ir

from oarlock_dialects import _native, dtypes, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import DType, Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.sizes import Size

# By an op's name: what `build` calls, with its other arguments, if any tensor is complex.
COMPLEX_FORMS: dict[
    str, Callable[[Sequence[ir.Value], Sequence[Size], DType, Mapping[str, Any]], ir.Value]
] = {}


def to_attribute(value: object) -> ir.Attribute:
    """True is a unit attribute, a list holds attributes, and a tuple holds integers."""
    match value:
        case ir.Attribute():
            return value
        case True:
            return ir.UnitAttr.get(CONTEXT)
        case int():
            return ir.IntegerAttr.get(dtypes.to_mlir(dtypes.I64), value)
        case float():
            return scalar_attribute(value, dtypes.F64)
        case str():
            return ir.StringAttr.get(value, CONTEXT)
        case tuple():
            return ir.DenseI64ArrayAttr.get(list(value), CONTEXT)
        case list():
            return ir.ArrayAttr.get([to_attribute(item) for item in value], CONTEXT)
        case dict():
            return ir.DictAttr.get(to_attributes(value), CONTEXT)
    raise TypeError(f"{value!r} cannot be an attribute")


def to_attributes(values: Mapping[str, object]) -> dict[str, ir.Attribute]:
    """None and False leave an attribute out."""
    return {k: to_attribute(v) for k, v in values.items() if v is not None and v is not False}


def scalar_attribute(value: Number | complex, dtype: DType) -> ir.Attribute:
    return _scalar_attribute(value, dtype, repr(value))


@functools.lru_cache(maxsize=1 << 12)
def _scalar_attribute(value: Number | complex, dtype: DType, _spelling: str) -> ir.Attribute:
    """The spelling keeps apart the numbers that Python finds equal, such as 0.0 and -0.0."""
    if dtypes.is_complex(dtype):
        part = dtypes.part_type(dtype)
        return to_attribute([scalar_attribute(x, part) for x in (value.real, value.imag)])
    if isinstance(value, complex):
        raise CompileError(f"the number {value} is complex, and does not fit in {dtype}")
    value, element = dtypes.convert_number(value, dtype), dtypes.to_mlir(dtype)
    if dtypes.is_float(dtype):
        return ir.FloatAttr.get(element, value, ir.Location.unknown(CONTEXT))
    return ir.Attribute.parse(f"{int(value)} : {element}", CONTEXT)


@functools.lru_cache(maxsize=1 << 14)
def from_attribute(value: ir.Attribute) -> Any:
    match value:
        case ir.UnitAttr():
            return True
        case ir.DenseI64ArrayAttr():
            return tuple(value)
        case ir.ArrayAttr():
            return tuple(from_attribute(item) for item in value)
        case ir.DictAttr():
            return {entry.name: from_attribute(entry.attr) for entry in value}
    named = _native.read_sizes(value)
    return getattr(value, "value", value) if named is None else named


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    attributes = op.attributes
    return from_attribute(attributes[name]) if name in attributes else default


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    attributes = op.attributes
    return {attributes[i].name: attributes[i].attr for i in range(len(attributes))}


def create(
    name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type], /, **attributes: object
) -> ir.Operation:
    """A verified op at the current insertion point and location."""
    op = ir.Operation.create(name, list(results), list(operands), to_attributes(attributes))
    try:
        op.verify()
    except ir.MLIRError as error:
        op.erase()
        if name.startswith("oar.") and not CONTEXT.is_registered_operation(name):
            raise CompileError(
                f"the dialect has no op {name}; a new one needs a record in "
                "dialects/include/oar, and then `make setup`"
            ) from None
        raise CompileError(error.error_diagnostics[0].message) from None
    return op.operation


def build(
    name: str,
    operands: Sequence[ir.Value],
    shape: Sequence[Size],
    dtype: DType,
    /,
    **attributes: object,
) -> ir.Value:
    """The result of a new `oar` op."""
    if dtypes.is_complex(dtype) or any(dtypes.is_complex(tensors.dtype(x)) for x in operands):
        if name not in COMPLEX_FORMS:
            raise CompileError(f"needs oar.{name}, which has no form for complex numbers")
        return COMPLEX_FORMS[name](operands, shape, dtype, attributes)
    result = tensors.tensor_type(tuple(shape), dtype)
    return create(f"oar.{name}", operands, [result], **attributes).result


def rebuild(
    op: ir.Operation,
    operands: Sequence[ir.Value],
    shape: Sequence[Size],
    dtype: DType | None = None,
    /,
    **changed: object,
) -> ir.Value:
    """The same op on other operands, and perhaps with another result type or other attributes."""
    result = tensors.tensor_type(tuple(shape), tensors.dtype(op.result) if dtype is None else dtype)
    # What passes have noted of the op, such as its sharding, need not hold for the new one.
    own = {name: value for name, value in attributes_of(op).items() if "." not in name}
    return create(op.name, operands, [result], **(own | changed)).result


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that defines a value, if there is one and it has one of these names."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    op = owner.operation
    return op if not names or op.name in names else None


def users(value: ir.Value) -> list[ir.Operation]:
    """One entry for each use."""
    return [use.owner.operation for use in value.uses]


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block]


def nested_ops(op: ir.Operation) -> Iterator[ir.Operation]:
    for region in op.regions:
        for block in region:
            for child in ops_in(block):
                yield child
                yield from nested_ops(child)


def where(op: ir.Operation) -> str:
    """Names an op for the user, in the source model's terms when it has them."""
    source = Source.of(op.location)
    return str(
        source if source.operation else Source(source.layer, op.name, source.file, source.line)
    )


def diagnostic_text(error: ir.MLIRError) -> str:
    lines = [f"{Source.of(d.location)}: {d.message}" for d in error.error_diagnostics]
    return "\n".join(line.removeprefix(": ") for line in lines) or str(error.message)
