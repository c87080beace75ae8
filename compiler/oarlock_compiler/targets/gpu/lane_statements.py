"""Prints constants, and the ops that move values between the lanes of vectors."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.targets.gpu.expressions import c_type, literal
from oarlock_compiler.targets.gpu.source_writer import LANE, SourceWriter, width_of
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute


def print_constant(out: SourceWriter, op: ir.Operation) -> None:
    held, kind = op.attributes["value"], op.result.type
    if width_of(op.result) is None:
        text = literal(held.value, kind, out.spellings)
    elif held.is_splat:
        text = literal(held.get_splat_value().value, kind, out.spellings)
    elif (numbers := list(held)) == list(range(len(held))):
        text = f"({c_type(kind)}){LANE}"
    else:
        lanes = [literal(number, kind, out.spellings) for number in numbers]
        text = f"{out.new_array(c_type(kind), lanes)}[{LANE}]"
    out.texts[op.result] = text


def _extract(out: SourceWriter, op: ir.Operation) -> None:
    (number,) = attribute(op, "static_position")
    out.define(op.result, out.lane(op.operands[0], number))


def _shuffle_lanes(out: SourceWriter, op: ir.Operation) -> None:
    width = width_of(op.operands[0]) or 1
    interleaved = [number // 2 + number % 2 * width for number in range(2 * width)]
    picks = attribute(op, "mask", interleaved)
    lanes = [out.lane(op.operands[n // width], n % width) for n in picks]
    out.texts[op.result] = f"{out.new_array(c_type(op.result.type), lanes)}[{LANE}]"


def _join_lanes(out: SourceWriter, op: ir.Operation) -> None:
    lanes = [out.texts[operand] for operand in op.operands]
    out.texts[op.result] = f"{out.new_array(c_type(op.result.type), lanes)}[{LANE}]"


def _any_lane(out: SourceWriter, op: ir.Operation) -> None:
    if c_type(op.result.type) != "bool" or "<or>" not in str(op.attributes["kind"]):
        raise CompileError(f"{operations.where(op)}: only `or` of bools can be printed as source")
    lanes = (out.lane(op.operands[0], n) for n in range(width_of(op.operands[0]) or 1))
    out.define(op.result, " || ".join(lanes))


LANE_STATEMENTS = {
    "vector.extract": _extract,
    "vector.from_elements": _join_lanes,
    "vector.interleave": _shuffle_lanes,
    "vector.reduction": _any_lane,
    "vector.shuffle": _shuffle_lanes,
}
