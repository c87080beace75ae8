from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.parameters import PREPARE
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, finish_function, new_function
from oarlock_dialects.rules import Kind, kind_of

# What costs nothing at run time, and may be far larger than its operand.
_LEFT_IN_PLACE = (Kind.VIEW, Kind.PIECEWISE, Kind.GENERATED)


@dataclass(frozen=True)
class HoistWeights(Pass):
    """Moves the work that depends only on weights into `@prepare`.

    Each result of `@prepare` has a name, by which the entry points read it as a weight. Work that
    several of them need is done, and stored, once.
    """

    name = "hoist-weights"

    def run(self, program: Program) -> None:
        if PREPARE in program.functions():
            raise CompileError(f"the function name @{PREPARE} is taken")
        found = [_find_work(function) for function in program.entry_points()]
        if any(hoisted for _, hoisted in found):
            with ir.InsertionPoint(program.main()):
                prepare = _Prepare()
            for constant_ops, hoisted in found:
                prepare.take(constant_ops, hoisted)
            prepare.finish()
        clean_up(program)


def _find_work(function: ir.Operation) -> tuple[list[ir.Operation], set[ir.Value]]:
    """The ops that depend only on weights, and those of their results that are to be stored."""
    constants = find_constants(function)
    body = operations.ops_in(operations.body(function))
    read: set[ir.Value] = set()
    hoisted: set[ir.Value] = set()
    for op in reversed(body):
        result = op.result if len(op.results) == 1 else None
        if result in read and result in constants and kind_of(op) not in _LEFT_IN_PLACE:
            hoisted |= set() if kind_of(op) == Kind.STORED else {result}
        elif result is None or result in read:
            read.update(op.operands)
    return [op for op in body if not constants.isdisjoint(op.results)], hoisted


class _Prepare:
    def __init__(self) -> None:
        self._function = new_function(PREPARE)
        self._equal_ops: dict[Hashable, ir.Value] = {}
        # For each of its values, the first weight behind it.
        self._origins: dict[ir.Value, str] = {}
        self._names: dict[ir.Value, str] = {}

    def take(self, constant_ops: list[ir.Operation], hoisted: set[ir.Value]) -> None:
        copies: dict[ir.Value, ir.Value] = {}
        for op in constant_ops:
            copies[op.result] = self._copy(op, [copies[operand] for operand in op.operands])
        for op in constant_ops:
            if op.result in hoisted:
                copy = copies[op.result]
                name = f"{self._origins[copy]}#prepared{len(self._names)}"
                name = self._names.setdefault(copy, name)
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(
                        ops.weight(name, *tensors.describe_type(op.result.type))
                    )

    def _copy(self, op: ir.Operation, operands: list[ir.Value]) -> ir.Value:
        key = (op.name, *operands, *operations.attributes_of(op).items(), op.result.type)
        if key not in self._equal_ops:
            with ir.InsertionPoint(operations.body(self._function)), op.location:
                self._equal_ops[key] = copy = operations.rebuild(
                    op, operands, tensors.shape(op.result)
                )
            behind = filter(None, (self._origins[operand] for operand in operands))
            self._origins[copy] = attribute(op, "name") or next(behind, "")
        return self._equal_ops[key]

    def finish(self) -> None:
        finish_function(self._function, list(self._names))
        names = [{"oar.name": name} for name in self._names.values()]
        self._function.attributes["res_attrs"] = operations.to_attribute(names)
