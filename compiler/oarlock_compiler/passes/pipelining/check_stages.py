from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.sharding.auto.goal import Goal, calls_of
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import POSITION, Program
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class CheckStages(Pass):
    """Enforces the memory limit on each position of a pipeline, once its arena is planned.

    It counts the weights, the state and the arena of the plain call, and the cache at its longest.
    """

    name = "check-stages"

    def run(self, program: Program) -> None:
        limit, settings = Goal.of(program).memory_limit, Pipelining.of(program)
        # `fit-memory` has seen to a training step.
        if limit is None or settings is None or Training.of(program):
            return
        calls, positions = calls_of(program), settings.positions(program)
        for position, function in enumerate(program.plain_calls()):
            memory = memory_of(function, calls[0].evaluate)
            steps = (c for c in calls[positions:] if attribute(c.function, POSITION) == position)
            cache = sum(
                call.evaluate_full(tensors.byte_count(op.result))
                for call in steps
                for op in _ops_named(call.function, "oar.append")
            )
            if (needed := sum(memory.values()) + cache) > limit:
                raise CompileError(
                    f"the pipeline needs {needed} bytes at {settings.axis}={position} "
                    f"({memory['weight_bytes'] + memory['state_bytes']} of weights and state, "
                    f"{memory['arena_bytes']} of activations, {cache} of cache), which is more "
                    f"than the memory limit of {limit} bytes; try more micro-batches or stages"
                )


def _ops_named(function: ir.Operation, name: str) -> list[ir.Operation]:
    return [op for op in operations.ops_in(operations.body(function)) if op.name == name]


def memory_of(function: ir.Operation, evaluate: Callable[[Size], int]) -> dict[str, int]:
    """A weight that only starts a state is not kept."""
    states, arena = _ops_named(function, "oar.state"), attribute(function, "oar.arena")
    starts = {value for op in states for value in op.operands}
    weights = [op for op in _ops_named(function, "oar.weight") if op.result not in starts]
    states = [op for op in states if not is_fallback(op)]
    return {
        "weight_bytes": sum(evaluate(tensors.byte_count(op.result)) for op in weights),
        "state_bytes": sum(evaluate(tensors.byte_count(op.result)) for op in states),
        "arena_bytes": evaluate(arena[0]) if arena else 0,
    }
