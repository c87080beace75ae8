from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import limits, operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.control import CONTROL
from oarlock_dialects.program import Program, input_names, output_names, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.scopes import Scopes
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class CheckProgram(Pass):
    """Refuses what no single op's verifier can see, and changes nothing.

    `@forward` may hold only graph ops, and its inputs and outputs need distinct names. Every
    dimension must be declared once. At the ends of the dimensions' ranges, no size may be negative
    and no slice may leave its operand. The limits on ops and axes hold. Nothing leaves a branch
    or a loop but through its end.
    """

    name = "check-program"

    def run(self, program: Program) -> None:
        main, ranges = program.main(), program.ranges()
        limits.check_op_count(len(operations.body(main).operations) - 1)
        for value in (*operations.body(main).arguments, *returned(main)):
            _require_axes(value, limits.MOST_OUTER_AXES, "an input or output")
        declared = [op for op in operations.ops_in(program.module.body) if op.name == "oar.dim"]
        _require_distinct("dimension", [attribute(op, "name") for op in declared])
        _require_distinct("input", input_names(main))
        _require_distinct("output", output_names(main))

        checked: set[Size] = set()
        for argument in operations.body(main).arguments:
            for size in tensors.shape(argument):
                _require_nonnegative(size, "has a negative size", main, ranges, checked)
        for op in operations.ops_in(operations.body(main)):
            if op.name in RULES:
                if kind_of(op) == Kind.STORED:
                    _require_axes(op.result, limits.MOST_OUTER_AXES, "a weight or state")
                _require_axes(op.result, limits.MOST_AXES, "a tensor")
                for size, fault in _nonnegative_sizes(op):
                    _require_nonnegative(size, fault, op, ranges, checked)
            elif op.name not in ("oar.update", "func.return", *CONTROL):
                raise CompileError(f"{operations.where(op)} is not an op of the graph")
        Scopes(main).check()


def _require_axes(value: ir.Value, most: int, what: str) -> None:
    if (count := tensors.rank(value)) > most:
        op = operations.producer(value)
        origin = f"{operations.where(op)} gives" if op else "an input has"
        raise CompileError(f"{origin} {count} axes, and the limit for {what} is {most}")


def _require_distinct(what: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if not isinstance(name, str) or name in seen:
            raise CompileError(f"each {what} needs a name of its own, and {name!r} is not one")
        seen.add(name)


def _nonnegative_sizes(op: ir.Operation) -> Iterator[tuple[Size, str]]:
    result = tensors.shape(op.result)
    for size in result:
        yield size, "has a negative size"
    if op.name == "oar.size":
        value = attribute(op, "value")[0]
        yield value * value, ""
    if op.name == "oar.pad":
        for size in attribute(op, "low") + attribute(op, "high"):
            yield size, "has negative padding"
    if op.name == "oar.slice":
        source = tensors.shape(op.operands[0])
        axes = zip(source, result, attribute(op, "starts"), attribute(op, "steps"), strict=True)
        for length, count, start, step in axes:
            for position in (start, start + (count - 1) * step):
                # An empty slice reads nothing, wherever it starts.
                yield count * position, "reads before its operand"
                yield count * (length - 1 - position), "reads past its operand"


def _require_nonnegative(
    size: Size, fault: str, op: ir.Operation, ranges: Ranges, checked: set[Size]
) -> None:
    if size in checked:
        return
    checked.add(size)
    if unknown := sorted(sizes.names(size) - ranges.dimensions.keys()):
        raise CompileError(f"{operations.where(op)} uses {unknown[0]}, which no oar.dim declares")
    for values in ranges.corners(sizes.names(size)):
        if sizes.evaluate(size, values) < 0:
            when = " and ".join(f"{name} is {value}" for name, value in values.items())
            raise CompileError(f"{operations.where(op)} {fault} when {when}; narrow the range")
