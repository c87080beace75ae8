"""Runs a call in the interpreter, at any point from the import until kernels are formed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock.verification.calls import Call
from oarlock_compiler.features.optimizers import AdamW
from oarlock_compiler.features.parameters import PREPARE
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.sharding.split_state import split_states
from oarlock_dialects import operations
from oarlock_dialects.dtypes import Array
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program, named_inputs, output_names
from oarlock_dialects.ranks import Shards, run_on_mesh

# Sees an op with its operands, its results and the dimensions. It may replace the results.
Observer = Callable[[ir.Operation, Sequence[Array], list[Array], Mapping[str, int]], None]
# The outputs, states and written inputs by name, each as the ranks hold it.
Results = dict[str, Sequence[Array]]
STATE, WRITTEN = "the state ", "the input "


@dataclass
class _Observed(Interpreter):
    function: ir.Operation | None = None
    observer: Observer | None = None

    def results(
        self, op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
    ) -> list[Array]:
        results = super().results(op, operands, dimensions)
        if self.observer and op.parent == self.function:
            self.observer(op, operands, results, dimensions)
        return results


def prepared_weights(program: Program) -> dict[str, Shards]:
    if (prepare := program.functions().get(PREPARE)) is None:
        return {}
    return dict(zip(output_names(prepare), run_on_mesh(program, prepare, [], {}), strict=True))


def has_derivatives(program: Program) -> bool:
    body = operations.ops_in(operations.body(program.main()))
    return any(op.name == "oar.gradient" for op in body)


def interpretable(program: Program) -> Program:
    """A derivative has no value until it is built, which is then done in a copy."""
    if has_derivatives(program):
        program = program.copy()
        Differentiate().apply(program)
    return program


def interpret(program: Program, call: Call, observer: Observer | None = None) -> Results:
    program = interpretable(program)
    function = program.functions()[call.function]
    arguments = named_inputs(function)
    given = {name: call.inputs[name].copy() for name in arguments}
    interpreter = _Observed(program, {}, function, observer)
    inputs = [Shards((), [data]) for data in given.values()]
    prepared = prepared_weights(program)
    outputs = run_on_mesh(program, function, inputs, call.dimensions, interpreter, prepared)
    results: Results = {n: x.parts for n, x in zip(output_names(function), outputs, strict=True)}
    left_out = _incomparable_states(program)
    results |= {STATE + n: [data] for n, data in interpreter.state.items() if n not in left_out}
    for name, value in arguments.items():
        if any(u.owner.name == "oar.update" and u.operand_number == 0 for u in value.uses):
            results[WRITTEN + name] = [given[name]]
    return results


def _incomparable_states(program: Program) -> set[str]:
    """Shares, and AdamW's parameters: it makes a whole step of a gradient that is only rounding.

    The moments show the gradients, and the update's kernel is checked alone.
    """
    step = Training.of(program)
    is_adaptive = step is not None and isinstance(step.optimizer, AdamW)
    return {*split_states(program), *(step.parameters if step and is_adaptive else ())}


def every_value(program: Program, call: Call) -> dict[ir.Value, Array]:
    """On a mesh, those of the last rank."""
    function = program.functions()[call.function]
    values = {value: call.inputs[name] for name, value in named_inputs(function).items()}
    values |= {
        op.result: shards.parts[-1]
        for prepared in [prepared_weights(program)]
        for op in operations.ops_in(operations.body(function))
        if op.name == "oar.weight" and (shards := prepared.get(operations.attribute(op, "name")))
    }

    def keep(op: ir.Operation, _: object, results: list[Array], __: object) -> None:
        values.update(zip(op.results, results, strict=True))

    interpret(program, call, keep)
    return values
