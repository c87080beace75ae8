"""What a device holds for a training step under a memory limit, in each variant of its plan."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.sharding.auto.goal import Evaluate, Goal, calls_of
from oarlock_dialects import operations, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import POSITION, Program, returned

_VARIANT = "oar.variant"


def budgeted_sizes(program: Program) -> Evaluate | None:
    """The planned sizes, if the program is a training step with a memory limit."""
    if Goal.of(program).memory_limit is None or Training.of(program) is None:
        return None
    return calls_of(program)[0].evaluate


class Variant(NamedTuple):
    """Number 0 is the entry point itself. Each further one is slower, and needs less memory."""

    number: int
    # By the cost model: its launches and its copies, and the launches of a step that keeps all.
    seconds: float
    plain_seconds: float

    @staticmethod
    def of(function: ir.Operation) -> Variant | None:
        fields = attribute(function, _VARIANT)
        return fields and Variant(**fields)

    def record(self, function: ir.Operation) -> None:
        function.attributes[_VARIANT] = operations.to_attribute(self._asdict())


def variants_of(program: Program) -> list[list[ir.Operation]]:
    """By number, the functions of each: one, or one for each position of a pipeline."""
    found: dict[int, list[ir.Operation]] = {}
    for function in program.functions().values():
        if variant := Variant.of(function):
            found.setdefault(variant.number, []).append(function)
    return [found[number] for number in sorted(found)]


def planned_functions(program: Program) -> list[ir.Operation]:
    """The entry points, and then their further variants."""
    return program.entry_points() + [each for group in variants_of(program)[1:] for each in group]


class Holdings(NamedTuple):
    """The bytes on one device."""

    weights: int
    state: int
    arena: int
    # The inputs and the outputs.
    arguments: int

    @property
    def total(self) -> int:
        return sum(self)

    def describe(self) -> str:
        return (
            f"{self.weights + self.state} of weights and state, {self.arena} of activations and "
            f"gradients, {self.arguments} of inputs and outputs"
        )


def holdings_of(function: ir.Operation, evaluate: Evaluate, arena_bytes: int) -> Holdings:
    """A weight that only starts a state, or that only the host reads, is not on the device."""
    body = operations.body(function)
    weights = [
        op.result
        for op in operations.ops_in(body)
        if op.name == "oar.weight"
        and any(u.name != "oar.state" and not is_fallback(u) for u in operations.users(op.result))
    ]
    # Each position of a pipeline has the states that belong to the whole step.
    positions = (op for op in operations.body(function.parent) if POSITION in op.attributes)
    everyones = {attribute(op, "name"): op for each in positions for op in _states_of(each)}
    states = {name: op for name, op in everyones.items() if name.startswith("#")}
    states |= {attribute(op, "name"): op for op in _states_of(function)}

    def total(values: list[ir.Value]) -> int:
        return sum(evaluate(tensors.byte_count(value)) for value in values)

    return Holdings(
        total(weights),
        total([op.result for op in states.values() if not is_fallback(op)]),
        arena_bytes,
        total([*body.arguments, *returned(function)]),
    )


def _states_of(function: ir.Operation) -> list[ir.Operation]:
    return [op for op in operations.ops_in(operations.body(function)) if op.name == "oar.state"]
