from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.parameters import BIND, PREPARE, parameter_ops
from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, finish_function, new_function, output_names, returned


@dataclass(frozen=True)
class DeriveBind(Pass):
    """Copies into `@bind` the work of `@prepare` that depends on what a checkpoint may change.

    `@bind` becomes kernels, which run when an artifact is loaded with a checkpoint; `@prepare`
    stays a graph, for the interpreter. The largest result comes first: its operands are then in
    memory while most weights are not yet.
    """

    name = "derive-bind"

    def run(self, program: Program) -> None:
        functions = program.functions()
        if BIND in functions:
            raise CompileError(f"the function name @{BIND} is taken")
        if PREPARE not in functions:
            return
        prepare = functions[PREPARE]
        changing = _dependents(prepare, parameter_ops(program))
        results = zip(output_names(prepare), returned(prepare), strict=True)
        example = program.ranges().example
        by_size = sorted(results, key=lambda result: -example(tensors.byte_count(result[1])))
        if chosen := {name: value for name, value in by_size if value in changing}:
            with ir.InsertionPoint(program.main()):
                extract_function(BIND, chosen)


def extract_function(name: str, results: Mapping[str, ir.Value]) -> ir.Operation:
    """A new function that computes these values of a graph with no inputs, one after another."""
    function = new_function(name)
    copies: dict[ir.Value, ir.Value] = {}
    pending = list(results.values())[::-1]
    while pending:
        value = pending[-1]
        op = value.owner.operation
        if missing := [operand for operand in op.operands if operand not in copies]:
            pending += missing
        elif pending.pop() not in copies:
            with ir.InsertionPoint(operations.body(function)), op.location:
                operands = [copies[operand] for operand in op.operands]
                copies[value] = operations.rebuild(op, operands, tensors.shape(value))
    finish_function(function, [copies[value] for value in results.values()])
    function.attributes["res_attrs"] = operations.to_attribute([{"oar.name": n} for n in results])
    return function


def _dependents(function: ir.Operation, weights: Collection[str]) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for op in operations.ops_in(operations.body(function))[:-1]:
        is_source = op.name == "oar.weight" and attribute(op, "name") in weights
        if is_source or not found.isdisjoint(op.operands):
            found.add(op.result)
    return found
