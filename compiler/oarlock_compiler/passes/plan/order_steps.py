from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.plan.storage import Storage, is_given
from oarlock_dialects import operations, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import control
from oarlock_dialects.program import Program
from oarlock_dialects.scopes import Loop, Scopes, conditions_in, exclude_each_other
from oarlock_dialects.sizes import Size

# A launch that waits may keep this many bytes more in memory than its results would take.
_SPARE_BYTES = 4096


@dataclass(frozen=True)
class OrderSteps(Pass):
    """Gathers each loop's ops, and delays each launch that could then update a state in place.

    Such a launch waits for the other readers of the old value, and for every launch with a check.
    """

    name = "order-steps"

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            *body, end = operations.ops_in(operations.body(function))
            if any(op.name in ("oar.update", control.REPEAT) for op in body):
                order = _Schedule(Storage(function), program.ranges().example).ops()
                for op in order if order != body else ():
                    op.move_before(end)


class _Schedule:
    """Works on the numbers of items, each an op outside all loops or a whole loop."""

    def __init__(self, storage: Storage, example: Callable[[Size], int]) -> None:
        self._storage, self._example = storage, example
        self._items = [_gathered(item, storage.scopes) for item in storage.scopes.items()[:-1]]
        self._numbers = {op: number for number, item in enumerate(self._items) for op in item}
        self._needs = _needs(self._items, storage.scopes)
        # As the bits of an integer.
        self._ancestors = [0] * len(self._items)
        for number in _in_order(self._needs, {}):
            for source in self._needs[number]:
                self._ancestors[number] |= self._ancestors[source] | 1 << source
        self._checks = {self._numbers[op] for op in storage.ops if "checks" in op.attributes}

    def ops(self) -> list[ir.Operation]:
        wishes: dict[int, set[int]] = defaultdict(set)
        for op in self._storage.ops:
            for writer in _writers(op.operands[1]) if op.name == "oar.update" else ():
                wishes[self._numbers[writer]] |= self._awaited(writer, op.operands[0])
        return [op for number in _in_order(self._needs, wishes) for op in self._items[number]]

    def _awaited(self, writer: ir.Operation, target: ir.Value) -> set[int]:
        own, scope = self._numbers[writer], self._storage.scopes.of(writer)
        readers = {
            self._numbers[use.op]
            for use in self._storage.uses(target)
            if use.op in self._numbers and not exclude_each_other(use.scope, scope)
        }
        awaited = (readers | self._checks) - {own}
        is_possible = not any(self._ancestors[number] >> own & 1 for number in awaited)
        is_free = self._bytes(writer.operands) <= self._bytes(writer.results) + _SPARE_BYTES
        return awaited if is_possible and (is_free or writer.name == control.REPEAT) else set()

    def _bytes(self, values: Iterable[ir.Value]) -> int:
        made = (value for value in map(control.behind_entrances, values) if not is_given(value))
        return sum(self._example(tensors.byte_count(value)) for value in made)


def _gathered(item: ir.Operation | Loop, scopes: Scopes) -> list[ir.Operation]:
    if not isinstance(item, Loop):
        return [item]
    body = [_gathered(inner, scopes) for inner in item.body]
    order = _in_order(_needs(body, scopes), {})
    return [*item.carries, *(op for number in order for op in body[number]), item.repeat]


def _needs(items: list[list[ir.Operation]], scopes: Scopes) -> list[set[int]]:
    """For each item, the others that give it an operand, or a predicate that it runs under."""
    numbers = {value: n for n, item in enumerate(items) for op in item for value in op.results}
    needs = []
    for number, item in enumerate(items):
        values = [value for op in item for value in op.operands]
        values += [each.predicate for op in item for each in conditions_in(scopes.of(op))]
        needs.append({numbers.get(value, number) for value in values} - {number})
    return needs


def _writers(value: ir.Value) -> Iterator[ir.Operation]:
    """The steps and loops that would write a value, if it had the memory of what it updates."""
    op = producer(control.behind_entrances(value))
    if op is None:
        return
    if op.name in ("oar.launch", "oar.transfer", control.COPY):
        yield op
    if op.name in (control.COPY, control.MERGE):
        for source in list(op.operands)[:2]:
            yield from _writers(source)
    elif op.name == control.LEAVE:
        loop = op.operands[0].owner.operation
        yield from (loop, loop.operands[attribute(op, "index")].owner.operands[0].owner.operation)


def _in_order(needs: list[set[int]], wishes: dict[int, set[int]]) -> Iterator[int]:
    """The lowest that is ready comes first. A wish gives way only if nothing else can run."""
    needing, wishing = defaultdict(list), defaultdict(list)
    for number, sources in enumerate(needs):
        for source in sources:
            needing[source].append(number)
        for source in wishes.get(number, ()):
            wishing[source].append(number)
    missing = list(map(len, needs))
    ready = [number for number, count in enumerate(missing) if count == 0]
    held: set[int] = set()
    while ready or held:
        if ready:
            number = heapq.heappop(ready)
            if wishes.get(number):
                held.add(number)
                continue
        else:
            held.remove(number := min(held))
        yield number
        for other in needing[number]:
            missing[other] -= 1
            if missing[other] == 0:
                heapq.heappush(ready, other)
        for other in wishing[number]:
            wishes[other].remove(number)
            if other in held and not wishes[other]:
                held.remove(other)
                heapq.heappush(ready, other)
