"""Which values belong to a stage, and the mark that says to which.

The mark is part of an op's location. Whatever a pass makes of the op therefore inherits it: its
gradient, its quantized form, its collectives.
"""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.features.parameters import Naming
from oarlock_dialects import dtypes, operations, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

_MARK = "stage "


def mark(op: ir.Operation, stage: int) -> None:
    source = Source.of(op.location)
    location = ir.Location.file(source.file, source.line, 0, CONTEXT) if source.file else None
    for name in (f"{_MARK}{stage}", source.operation, source.layer):
        location = ir.Location.name(name, location, CONTEXT)
    op.location = location


def mark_of(op: ir.Operation) -> int | None:
    location, names = op.location, []
    if location.is_a_fused():
        location = location.locations[0]
    while location.is_a_name():
        names.append(location.name_str)
        location = location.child_loc
    number = "".join(names[2:]).removeprefix(_MARK)
    return int(number) if number.isdecimal() else None


def unmarked_location(op: ir.Operation) -> ir.Location:
    return Source.of(op.location).location()


class Dependence:
    """Only what depends on both an input and a parameter belongs to a stage.

    Masks, positions, random numbers and other forms of a weight are made wherever they are needed.
    """

    def __init__(self, program: Program, function: ir.Operation) -> None:
        self.staged: set[ir.Value] = set()
        # For each value that depends on parameters and on no input, their names.
        self.parameters: dict[ir.Value, frozenset[str]] = {}
        given, fixed = set(operations.body(function).arguments), set(Naming.of(program).fixed)
        for op in operations.ops_in(operations.body(function)):
            operands = list(op.operands)
            names = frozenset().union(*(self.parameters.get(value, ()) for value in operands))
            reads_inputs = not given.isdisjoint(operands)
            if kind_of(op) == Kind.STORED:
                name = attribute(op, "name")
                is_float = dtypes.is_float(tensors.dtype(op.result))
                if is_float and not name.startswith("#") and name not in fixed:
                    self.parameters[op.result] = frozenset([name])
            elif (
                not self.staged.isdisjoint(operands)
                or (names and reads_inputs)
                or op.name == "oar.append"
            ):
                self.staged.update(op.results)
            elif reads_inputs:
                given.update(op.results)
            elif names:
                self.parameters |= dict.fromkeys(op.results, names)

    def is_staged(self, op: ir.Operation) -> bool:
        return not self.staged.isdisjoint(op.results)

    def parameters_read_by(self, op: ir.Operation) -> set[str]:
        return {name for value in op.operands for name in self.parameters.get(value, ())}
