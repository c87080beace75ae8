"""Runs a generic's scalar body in every lane. What is the same in all lanes stays a scalar."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_compiler.backend import value_name
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.frame import Frame
from oarlock_compiler.targets.loops.generics import Access, Generic
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vector_math import EXPANSIONS, exp_through_exp2
from oarlock_dialects import dtypes, operations
from oarlock_dialects.operations import attribute

# A value that a check has let through is an index, so it lies below this.
_INDEX_LIMIT = 1 << 48


def run_body(
    generic: Generic,
    position: Position,
    reduced: Mapping[ir.Value, Lanes],
    running: Lanes | None = None,
) -> Lanes:
    """What the body yields. `reduced` has the results of earlier generics at this position."""
    *arguments, accumulator = generic.body.arguments
    values: dict[ir.Value, Lanes] = {} if running is None else {accumulator: running}
    for argument, operand, access in zip(
        arguments, generic.op.operands, generic.inputs, strict=False
    ):
        if operations.is_used(argument):
            values[argument] = reduced[operand] if access is None else position.load(access)

    *body, terminator = operations.ops_in(generic.body)
    for op in body:
        if op.name == "oar.check":
            failed, value, bound = (values[operand] for operand in op.operands)
            active = position.masked(failed) if failed.width else failed
            assert active is not None
            position.frame.report(active, attribute(op, "number"), value, bound)
        elif op.name == "oar.read":
            values[op.result] = _with_data(position, op, 1, values).load(Access.of(op))
        elif op.name == "oar.evaluate":
            size = _with_data(position, op, 0, values).size(attribute(op, "size")[0])
            values[op.result] = size.resize(dtypes.I64)
        elif _has_instruction(position.frame, op):
            source, target = (dtypes.from_mlir(x.type) for x in (op.operands[0], op.result))
            converted = values[op.operands[0]].reinterpret(source).cast(op.name, target)
            values[op.result] = converted.reinterpret(held_as(target))
        elif op.name == "math.exp" and position.frame.has_exp2 and op.result.type.width == 32:
            values[op.result] = exp_through_exp2(values[op.operands[0]])
        else:
            values[op.result] = compute(op, *(values[operand] for operand in op.operands))
    return values[terminator.operands[0]]


def store_results(
    generics: Sequence[Generic], position: Position, reduced: Mapping[ir.Value, Lanes]
) -> None:
    """All are computed before any is stored, since a result may lie where an operand does."""
    values = [run_body(generic, position, reduced) for generic in generics]
    for generic, value in zip(generics, values, strict=True):
        assert generic.result_number is not None
        result = position.frame.results[generic.result_number]
        position.store(result, generic.result_offset(), value)


def _has_instruction(frame: Frame, op: ir.Operation) -> bool:
    """For a conversion to or from a narrow float, which otherwise takes integer arithmetic."""
    if op.name == "arith.truncf" and op.result.type == dtypes.to_mlir(dtypes.BF16):
        return frame.rounds_to_bf16
    if op.name in ("arith.truncf", "arith.extf") and frame.converts_e4m3:
        return dtypes.to_mlir(dtypes.F8E4M3FN) in (op.operands[0].type, op.result.type)
    return False


def _with_data(
    position: Position, op: ir.Operation, first: int, values: Mapping[ir.Value, Lanes]
) -> Position:
    data = {
        value_name(number): values[operand].resize(position.frame.index_dtype)
        for number, operand in enumerate(list(op.operands)[first:])
    }
    return position.within(position.ranges.with_loops(dict.fromkeys(data, _INDEX_LIMIT))).at(data)


def compute(op: ir.Operation, *operands: Lanes) -> Lanes:
    """One op of `arith` or `math`."""
    if ir.IntegerType.get_signless(4) in (op.result.type, *(value.type for value in op.operands)):
        # A 4-bit code is held in the low half of a byte already.
        return operands[0]
    dtype = dtypes.from_mlir(op.result.type)
    if op.name in EXPANSIONS:
        return EXPANSIONS[op.name](*operands)
    if op.name == "arith.constant" and dtypes.is_narrow_float(dtype):
        bits = np.asarray(attribute(op, "value"), dtype).view(held_as(dtype))
        return lanes.constant(bits.item(), held_as(dtype))
    if op.name == "arith.truncf" and dtypes.is_narrow_float(dtype):
        return narrow_floats.narrow(operands[0], dtype)
    if op.name == "arith.extf" and dtype == dtypes.F32:
        return narrow_floats.widen(operands[0], dtypes.from_mlir(op.operands[0].type))
    if op.name == "arith.select":
        return lanes.select(*operands)
    return lanes.copy_op(op, operands, held_as(dtype))


def combiner_of(generic: Generic) -> Callable[[Lanes, Lanes], Lanes]:
    """What joins two partial results of a reduction."""
    last_step = operations.ops_in(generic.body)[-1].operands[0].owner.operation
    return functools.partial(compute, last_step)
