"""Reads a function of launches into an order, with sizes and times at the planned sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.inspection.work import count_work
from oarlock_compiler.passes.budget.orders import Block, Kind, Order, Step
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.overwriting import overwritable
from oarlock_compiler.passes.plan.storage import Storage, writes_results
from oarlock_compiler.passes.sharding.auto.goal import Evaluate
from oarlock_compiler.passes.sharding.auto.rates import Rates
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import control
from oarlock_dialects.ops.collectives import COLLECTIVES


@dataclass(frozen=True)
class KernelFacts:
    seconds: float
    # The compiler has made it, so it is known to give the same bits each time.
    is_generated: bool
    overwrites: tuple[tuple[int, int], ...]


def kernel_facts(
    kernels: Mapping[str, ir.Operation], rates: Rates, evaluate: Evaluate, overwrites: bool
) -> Callable[[str], KernelFacts]:
    @functools.cache
    def facts(name: str) -> KernelFacts:
        kernel = kernels[name]
        if (work := count_work(kernel)) is None:
            return KernelFacts(0, False, ())
        body = operations.ops_in(operations.body(kernel))
        moved = evaluate(sizes.total((*work.reads, *map(tensors.byte_count, body[-1].operands))))
        return KernelFacts(
            rates.compute(evaluate(work.flops), work.factors == "f32", moved),
            all(op.name != "oar.custom" for op in body),
            tuple(sorted(overwritable(kernel))) if overwrites else (),
        )

    return facts


@dataclass(frozen=True)
class OptimizerState:
    """One that could live on the host. A launch makes its next value."""

    block: Block
    size: int
    # The numbers of its `oar.update` and of that launch.
    update: int
    writer: int


class Reader:
    def __init__(
        self, function: ir.Operation, evaluate: Evaluate, facts: Callable[[str], KernelFacts]
    ) -> None:
        self._storage = storage = Storage(function)
        self._evaluate, self._facts, self._lives = evaluate, facts, storage.arena_lives()
        # By their targets, the updates that are expected to be in place.
        self._updates = {
            op.operands[0]: op
            for op in storage.ops
            if op.name == "oar.update" and producer(op.operands[1], "oar.launch", "oar.transfer")
        }
        self._in_place = {op.operands[1] for op in self._updates.values()}
        arguments = list(operations.body(function).arguments)
        values = [*arguments, *(result for op in storage.ops for result in op.results)]
        self._blocks = {value: self._block(number, value) for number, value in enumerate(values)}
        self._anchors = {n for b in self._blocks.values() for n in (b.held_until, b.spoiled_at)}
        self.arguments = [self._blocks[value] for value in arguments]

    def order(self) -> Order:
        return Order([self._step(number, op) for number, op in enumerate(self._storage.ops)])

    def optimizer_states(self) -> Iterator[OptimizerState]:
        storage = self._storage
        for state, update in self._updates.items():
            op, writer = producer(state, "oar.state"), update.operands[1].owner.operation
            if op is None or is_fallback(op) or attribute(op, "name").find("#") < 1:
                continue
            steps = [writer, *(reader for reader, _ in storage.readers[state])]
            if all(map(self._is_plain_launch, steps)) and self._has_own_memory(update):
                size = self._evaluate(tensors.byte_count(state))
                times = storage.times[update], storage.times[writer]
                yield OptimizerState(self._blocks[state], size, *times)

    def _has_own_memory(self, update: ir.Operation) -> bool:
        """Whether only plain launches read the new value, besides the update."""
        readers = (op for op, _ in self._storage.readers[update.operands[1]] if op != update)
        return all(map(self._is_plain_launch, readers))

    def _is_nested(self, op: ir.Operation) -> bool:
        return op.name in (*control.CONTROL, control.COPY) or bool(self._storage.scopes.of(op))

    def _is_plain_launch(self, op: ir.Operation) -> bool:
        return op.name == "oar.launch" and not is_fallback(op) and not self._is_nested(op)

    def _takes_copies(self, op: ir.Operation) -> bool:
        is_step = op.name in ("oar.launch", "oar.transfer") or op.name in COLLECTIVES
        return is_step and "overlapped" not in op.attributes and not self._is_nested(op)

    def _block(self, number: int, value: ir.Value) -> Block:
        storage, op = self._storage, producer(value)
        group, end = storage.group(value), len(storage.ops) - 1
        if update := self._updates.get(value):
            return Block(number, 0, spoiled_at=storage.birth(update.operands[1]))
        if op is None or not writes_results(op):
            return Block(number, 0)
        if group not in self._lives or value in self._in_place or is_fallback(op):
            return Block(number, 0, held_until=end)
        size = self._evaluate(tensors.byte_count(value))
        if len(group.values) > 1 or self._is_nested(op):
            first, last = self._lives[group]
            return Block(number, size * (first == storage.birth(value)), min(last, end))
        holds = [
            min(use.until, end) for use in storage.uses(value) if not self._takes_copies(use.op)
        ]
        if "overlapped" in op.attributes:
            holds.append(min(storage.times[user] for user in operations.users(value) or [op]))
        return Block(number, size, max(holds, default=None))

    def _step(self, number: int, op: ir.Operation) -> Step:
        reads = tuple(self._blocks[value] for value in op.operands)
        writes = tuple(self._blocks[value] for value in op.results)
        is_nested, is_overlapped = self._is_nested(op), "overlapped" in op.attributes
        if not self._is_plain_launch(op):
            return Step(
                Kind.ORIGINAL,
                number,
                reads,
                writes,
                is_nested=is_nested,
                is_overlapped=is_overlapped,
            )
        facts = self._facts(attribute(op, "kernel"))
        # A second copy of an output or of an update would take room that the first does not.
        can_repeat = facts.is_generated and all(b.size or b.held_until is None for b in writes)
        is_needed = number in self._anchors or any(b.held_until is not None for b in writes)
        can_go = can_repeat and not is_needed and "checks" not in op.attributes
        return Step(
            Kind.ORIGINAL,
            number,
            reads,
            writes,
            facts.seconds,
            can_repeat,
            can_go,
            overwrites=facts.overwrites,
        )
