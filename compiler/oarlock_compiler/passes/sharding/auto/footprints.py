"""What an op computes, moves and keeps. The search and the prediction both count this way."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.sharding.auto.goal import Call
from oarlock_compiler.passes.sharding.local_experts import SHARED_BY
from oarlock_dialects import dtypes, operations, tensors
from oarlock_dialects.operations import producer
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import returned
from oarlock_dialects.rules import Kind, kind_of, signature_of
from oarlock_dialects.signatures import factors_in

_NEVER_STORED = (Kind.VIEW, Kind.GENERATED)
_FUSIBLE = (Kind.ELEMENTWISE, Kind.PIECEWISE)
# Ops in whose kernels the elementwise work before them is done.
_ABSORBING = (*_FUSIBLE, Kind.REDUCTION, Kind.BARRIER)


@dataclass(frozen=True)
class Work:
    flops: float
    is_wide: bool
    # The bytes that it reads of each operand, and then those that it writes.
    moved: tuple[int, ...]


class Footprints:
    """Estimates which results of a graph will be a kernel's, and for how long each is needed."""

    def __init__(self, call: Call, constants: Collection[ir.Value]) -> None:
        self._call = call
        self._body = operations.ops_in(operations.body(call.function))
        self._outputs = set(returned(call.function))
        # For each stored result, the number of the last op that reads it.
        self._stored: dict[ir.Value, int] = {}
        needed_until: dict[ir.Value, int] = {}
        # Those that some user cannot compute on the way, or that several would have to.
        wanted: set[ir.Value] = set()
        readers: dict[ir.Value, ir.Operation] = {}
        for number, op in reversed(list(enumerate(self._body))):
            results, kind = list(op.results), kind_of(op)
            if results and results[0] in constants:
                continue
            until = max((needed_until.get(result, number) for result in results), default=number)
            is_wanted = not wanted.isdisjoint(results)
            if kind not in _NEVER_STORED and (kind not in _FUSIBLE or is_wanted):
                self._stored |= dict.fromkeys(results, until)
                until = number
            computes = kind in _ABSORBING or (kind == Kind.VIEW and not is_wanted)
            for position, operand in enumerate(op.operands):
                is_shared = readers.setdefault(operand, op) != op and kind != Kind.VIEW
                needed_until[operand] = max(until, needed_until.get(operand, 0))
                if (is_shared or not computes) and not _is_term(op, position):
                    wanted.add(operand)

    def work(self, op: ir.Operation) -> Work:
        operands = list(op.operands)
        moved = [0] * (len(operands) + 1)
        if op.name == "oar.append":
            moved[1] = 2 * self._call.byte_count(operands[1])
        elif op.result in self._stored and kind_of(op) not in (Kind.STORED, Kind.CONSTRAINT):
            moved[-1] = self._call.byte_count(op.result)
            if kind_of(op) == Kind.GATHER:
                moved[-1] *= 2
            else:
                moved[:-1] = (
                    0 if _is_term(op, n) else self._read(v) for n, v in enumerate(operands)
                )
        flops = self._flops(op) if any(moved) else 0
        is_wide = bool(flops) and min(tensors.dtype(v).itemsize for v in operands[:2]) > 2
        return Work(flops, is_wide, tuple(moved))

    def _read(self, value: ir.Value) -> int:
        least = self._call.byte_count(value)
        while (op := producer(value)) and kind_of(op) == Kind.VIEW:
            value = op.operands[0]
            least = min(least, self._call.byte_count(value))
        return 0 if kind_of(op) == Kind.GENERATED else least

    def _flops(self, op: ir.Operation) -> float:
        evaluate = self._call.evaluate
        if op.name == "oar.attention":
            return 2 * evaluate(attending.multiply_adds(op, ()))
        if op.name == "oar.attention_gradient":
            # The gradients by the three factors share one kernel.
            return 2 * evaluate(attending.multiply_adds(op, attending.FACTORS)) / 3
        if not has_factors(op):
            return 0
        found = signature_of(op)
        # A row meets only one of the experts, and each device is taken to get as many.
        counted = set(found.factors) - set((found.dispatch or ())[1:])
        if op.name == "oar.routed_outer":
            counted -= set(factors_in(found.tensors[-1][0]))
        devices: int = operations.attribute(op, SHARED_BY, 1)
        return 2 * math.prod(evaluate(factor.size) for factor in counted) / devices

    def live_sets(self) -> Iterator[list[ir.Value]]:
        """The results that are in the arena while each kernel runs."""
        alive: list[ir.Value] = []
        for number, op in enumerate(self._body):
            new = [r for r in op.results if r in self._stored and r not in self._outputs]
            if new and op.name != "oar.append" and kind_of(op) != Kind.STORED:
                alive = [value for value in alive if self._stored[value] >= number] + new
                yield alive

    def caches(self) -> dict[ir.Value, int]:
        appends = (op.result for op in self._body if op.name == "oar.append")
        return {cache: self._call.evaluate_full(tensors.byte_count(cache)) for cache in appends}

    def boundary_bytes(self) -> int:
        """Of the inputs and the outputs, which are whole on every device."""
        caches = {op.operands[0] for op in self._body if op.name == "oar.append"}
        arguments = (v for v in operations.body(self._call.function).arguments if v not in caches)
        return sum(map(self._call.byte_count, (*arguments, *self._outputs)))


def weight_bytes(value: ir.Value, call: Call) -> int:
    """Targets store 4-bit codes in pairs."""
    return call.byte_count(value) // (1 + (tensors.dtype(value) == dtypes.F4E2M1FN))


def _is_term(op: ir.Operation, position: int) -> bool:
    return op.name in attending.FUSED and attending.operand_names(op)[position] in attending.TERMS
