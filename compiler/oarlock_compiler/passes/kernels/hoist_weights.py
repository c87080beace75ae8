from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.parameters import PREPARE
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

    Each result of `@prepare` has a name, by which `@forward` reads it as a weight.
    """

    name = "hoist-weights"

    def run(self, program: Program) -> None:
        if PREPARE in program.functions():
            raise CompileError(f"the function name @{PREPARE} is taken")
        main = program.main()
        constants = find_constants(main)
        body = operations.ops_in(operations.body(main))
        read: set[ir.Value] = set()
        hoisted: set[ir.Value] = set()
        for op in reversed(body):
            result = op.result if op.results else None
            if result in read and result in constants and kind_of(op) not in _LEFT_IN_PLACE:
                hoisted |= set() if kind_of(op) == Kind.STORED else {result}
            elif result is None or result in read:
                read.update(op.operands)
        if hoisted:
            _move_to_prepare(
                main, [op for op in body if op.results and op.result in constants], hoisted
            )
        clean_up(program)


def _move_to_prepare(
    main: ir.Operation, constant_ops: list[ir.Operation], hoisted: set[ir.Value]
) -> None:
    with ir.InsertionPoint(main):
        prepare = new_function(PREPARE)
    copies: dict[ir.Value, ir.Value] = {}
    origins: dict[ir.Value, str] = {}
    results: dict[str, ir.Value] = {}
    replaced = []
    for op in constant_ops:
        with ir.InsertionPoint(operations.body(prepare)), op.location:
            operands = [copies[operand] for operand in op.operands]
            copies[op.result] = operations.rebuild(op, operands, tensors.shape(op.result))
        behind = (origins[operand] for operand in op.operands if origins[operand])
        origins[op.result] = attribute(op, "name") or next(behind, "")
        if op.result in hoisted:
            name = f"{origins[op.result]}#prepared{len(results)}"
            results[name] = copies[op.result]
            replaced.append((op, name))
    for op, name in replaced:
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(
                ops.weight(name, *tensors.describe_type(op.result.type))
            )
    finish_function(prepare, list(results.values()))
    prepare.attributes["res_attrs"] = operations.to_attribute([{"oar.name": n} for n in results])
