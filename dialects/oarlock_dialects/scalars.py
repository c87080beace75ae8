"""Arithmetic on the signless scalars of kernel bodies. A dtype argument supplies the sign."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from oarlock_dialects import dtypes, operations
from oarlock_dialects.dtypes import DType, Number


def scalar_type(dtype: DType) -> ir.Type:
    return dtypes.to_mlir(dtypes.signless(dtype))


def constant(value: Number, dtype: DType) -> ir.Value:
    held = operations.scalar_attribute(dtypes.convert_number(value, dtype), dtypes.signless(dtype))
    return ir.Operation.create("arith.constant", [held.type], attributes={"value": held}).result


def apply(name: str, *operands: ir.Value) -> ir.Value:
    """An upstream op whose result has its last operand's type."""
    return ir.Operation.create(name, [operands[-1].type], list(operands)).result


def by_type(dtype: DType, floating: str, signed: str, unsigned: str | None = None) -> str:
    if dtypes.is_float(dtype):
        return floating
    return signed if dtypes.is_signed_integer(dtype) else unsigned or signed


def compare(predicate: str, left: ir.Value, right: ir.Value, dtype: DType) -> ir.Value:
    if dtypes.is_float(dtype):
        name = "UNE" if predicate == "ne" else f"O{predicate.upper()}"
        return arith.cmpf(arith.CmpFPredicate[name], left, right)
    if predicate not in ("eq", "ne"):
        predicate = by_type(dtype, "", "s", "u") + predicate
    return arith.cmpi(arith.CmpIPredicate[predicate], left, right)


def select(condition: ir.Value, on_true: ir.Value, on_false: ir.Value) -> ir.Value:
    return apply("arith.select", condition, on_true, on_false)


def convert(value: ir.Value, source: DType, target: DType) -> ir.Value:
    """What `oar.cast` does."""

    def cast(name: str) -> ir.Value:
        return ir.Operation.create(name, [scalar_type(target)], [value]).result

    if source == target:
        return value
    if dtypes.is_narrow_float(source) and target != dtypes.F32:
        return convert(convert(value, source, dtypes.F32), dtypes.F32, target)
    if dtypes.is_narrow_float(target) and source != dtypes.F32:
        return convert(convert(value, source, dtypes.F32), dtypes.F32, target)
    if target == dtypes.BOOL:
        return compare("ne", value, constant(0, source), source)
    if dtypes.is_float(source) and dtypes.is_float(target):
        if target == dtypes.F8E8M0FNU:
            return _exponent_above(value)
        if target in dtypes.SATURATING:
            value = _saturate(value, target)
        return cast("arith.extf" if target.itemsize > source.itemsize else "arith.truncf")
    if dtypes.is_float(source):
        return _float_to_integer(value, source, target)
    if dtypes.is_float(target):
        return cast(by_type(source, "", "arith.sitofp", "arith.uitofp"))
    if source == dtypes.BOOL or target.itemsize > source.itemsize:
        return cast(by_type(source, "", "arith.extsi", "arith.extui"))
    return value if target.itemsize == source.itemsize else cast("arith.trunci")


def _saturate(value: ir.Value, target: DType) -> ir.Value:
    """NaN passes as it is, or becomes the largest value of a type that has none."""
    limit = dtypes.largest_finite(target)
    high, low = constant(limit, dtypes.F32), constant(-limit, dtypes.F32)
    if target == dtypes.F4E2M1FN:
        value = select(compare("lt", value, high, dtypes.F32), value, high)
    else:
        value = select(compare("lt", high, value, dtypes.F32), high, value)
    return select(compare("gt", low, value, dtypes.F32), low, value)


def _exponent_above(value: ir.Value) -> ir.Value:
    def number(bits: int) -> ir.Value:
        return constant(bits, dtypes.I32)

    bits = arith.bitcast(scalar_type(dtypes.I32), apply("math.absf", value))
    rounded = apply("arith.shrui", apply("arith.addi", bits, number((1 << 23) - 1)), number(23))
    # The least scale, 2**-127, is a subnormal f32.
    biased = select(compare("gt", bits, number(1 << 22), dtypes.I32), rounded, number(0))
    biased = apply("arith.minui", biased, number(254))
    biased = select(compare("ne", value, value, dtypes.F32), number(255), biased)
    return arith.bitcast(scalar_type(dtypes.F8E8M0FNU), convert(biased, dtypes.I32, dtypes.I8))


def _float_to_integer(value: ir.Value, source: DType, target: DType) -> ir.Value:
    via = dtypes.float_to_integer_step(target)
    lowest = dtypes.value_range(via)[0]
    limit = constant(-float(lowest), source)
    if target.name == "uint64":
        lowered = apply("arith.subf", value, constant(2.0**64, source))
        upper = apply(
            "arith.andi",
            compare("ge", value, limit, source),
            compare("lt", lowered, constant(0, source), source),
        )
        value = select(upper, lowered, value)
    # arith.fptosi is undefined for what does not fit.
    fits = compare("lt", apply("math.absf", value), limit, source)
    integer = select(fits, arith.fptosi(scalar_type(via), value), constant(lowest, via))
    return convert(integer, via, target)
