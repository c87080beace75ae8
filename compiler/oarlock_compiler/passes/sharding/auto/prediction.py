from __future__ import annotations

import json
from collections.abc import Collection, Hashable
from dataclasses import asdict, dataclass
from typing import Any

from mlir import ir

from oarlock_compiler.contents.traffic import sent_bytes
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.sharding.auto.footprints import Footprints, weight_bytes
from oarlock_compiler.passes.sharding.auto.goal import Call, Goal, calls_of
from oarlock_compiler.passes.sharding.auto.rates import Rates, rates_of
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import Program
from oarlock_dialects.ranks import axes_named
from oarlock_dialects.rules import Kind, kind_of

_PREDICTION = "oar.prediction"
_READ_IN_PLACE = (Kind.VIEW, Kind.PIECEWISE, Kind.GENERATED)


@dataclass(frozen=True)
class PredictCost(Pass):
    """Records the time and the memory of a partitioned graph, and enforces the memory limit."""

    name = "predict-cost"
    target: str = "cpu"

    def run(self, program: Program) -> None:
        # `fit-memory` enforces a training step's.
        limit = None if Training.of(program) else Goal.of(program).memory_limit
        # A pipeline's time and memory follow from its schedule.
        if (not program.mesh() and limit is None) or Pipelining.of(program):
            return
        found = predict(program, rates_of(self.target))
        if limit is not None and found.memory_bytes > limit:
            subject = "this sharding" if program.mesh() else "the model"
            raise CompileError(
                f"{subject} needs {found.describe_memory()}, which is more than the memory "
                f"limit of {limit} bytes"
            )
        entries = asdict(found) | {"memory_bytes": found.memory_bytes}
        program.set(_PREDICTION, json.dumps(entries))


@dataclass(frozen=True)
class Prediction:
    sizes: dict[str, int]
    # Of the plain call, and of one more token if the model generates.
    seconds: float
    token_seconds: float | None
    # On each device.
    weight_bytes: int
    activation_bytes: int
    cache_bytes: int

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes + self.cache_bytes

    def describe_memory(self) -> str:
        cache = f", {self.cache_bytes} of cache" if self.cache_bytes else ""
        return (
            f"{self.memory_bytes} bytes on each device ({self.weight_bytes} of weights, "
            f"{self.activation_bytes} of activations{cache})"
        )


def recorded_prediction(program: Program) -> dict[str, Any] | None:
    found: dict[str, Any] | None = json.loads(program.get(_PREDICTION, "null"))
    return found


def predict(program: Program, rates: Rates) -> Prediction:
    weights, seconds, activations, cache = _Weights(), [], 0, 0
    for call in calls_of(program):
        constants = find_constants(call.function)
        footprints = Footprints(call, constants)
        weights.add(call, constants)
        seconds.append(_seconds(call, footprints, program.mesh(), rates))
        arena = max((sum(map(call.byte_count, each)) for each in footprints.live_sets()), default=0)
        activations = max(activations, arena + footprints.boundary_bytes())
        cache += sum(footprints.caches().values())
    at, token = Goal.of(program).all_sizes(program), seconds[1] if seconds[1:] else None
    return Prediction(at, seconds[0], token, sum(weights.copies.values()), activations, cache)


def _seconds(call: Call, footprints: Footprints, mesh: Axes, rates: Rates) -> float:
    total = 0.0
    for op in operations.ops_in(operations.body(call.function)):
        if op.name in COLLECTIVES:
            kind, devices = op.name.removeprefix("oar."), device_count(axes_named(op, mesh))
            total += rates.collective(kind, sent_bytes(op, call.evaluate), devices)
        elif op.results:
            work = footprints.work(op)
            total += rates.compute(work.flops, work.is_wide, sum(work.moved))
    return total


class _Weights:
    """The constants that a device stores. The entry points share those that are computed alike."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.copies: dict[int, int] = {}

    def add(self, call: Call, constants: Collection[ir.Value]) -> None:
        numbers: dict[ir.Value, int] = {}
        # For each constant, those that are in memory when it is read.
        behind: dict[ir.Value, list[ir.Value]] = {}
        for op in operations.ops_in(operations.body(call.function)):
            if op.name == "oar.state":
                self.copies[self._number(op, [])] = call.byte_count(op.result)
            elif op.results and (result := op.results[0]) in constants:
                operands = list(op.operands)
                numbers[result] = self._number(op, [numbers[operand] for operand in operands])
                read = [value for operand in operands for value in behind[operand]]
                behind[result] = read if kind_of(op) in _READ_IN_PLACE else [result]
            else:
                for value in (each for operand in op.operands for each in behind.get(operand, ())):
                    self.copies[numbers[value]] = weight_bytes(value, call)

    def _number(self, op: ir.Operation, operands: list[int]) -> int:
        key = (op.name, *operands, *operations.attributes_of(op).items(), op.result.type)
        return self._numbers.setdefault(key, len(self._numbers))
