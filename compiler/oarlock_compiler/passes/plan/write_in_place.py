from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.budget.holdings import budgeted_sizes, planned_functions
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan import overwriting
from oarlock_compiler.passes.plan.insert_transfers import is_on_host
from oarlock_compiler.passes.plan.storage import (
    IN_PLACE,
    REUSES,
    Group,
    Storage,
    Use,
    is_given,
    writes_results,
)
from oarlock_dialects import operations, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import control
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import Program
from oarlock_dialects.scopes import exclude_each_other, loops_in
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class WriteInPlace(Pass):
    """Has each step write its results where they are needed, if nothing there is still to be read.

    That is the state or the input that they update, the memory of a merge or of a loop's variable,
    or the block of an operand where that lowers the peak. An `oar.commit` comes between the last
    check and the first write to a state or an input, so a call that fails changes neither.
    """

    name = "write-in-place"
    # 1 if the backend's kernels may overwrite an operand, and the same of those that fall back.
    overwrites: int = 0
    fallback_overwrites: int = 0

    def run(self, program: Program) -> None:
        place = self.placer(program, is_trial=False)
        for function in planned_functions(program):
            place(function)

    def placer(self, program: Program, is_trial: bool) -> Callable[[ir.Operation], None]:
        """What does this to one function. A trial leaves the kernels as they are."""
        kernels, example = program.functions(), budgeted_sizes(program) or program.ranges().example

        @functools.cache
        def overwritable(name: str) -> set[tuple[int, int]]:
            is_able = self.fallback_overwrites if is_fallback(kernels[name]) else self.overwrites
            return overwriting.overwritable(kernels[name]) if is_able else set()

        return lambda body: _Placer(Storage(body), kernels, overwritable).run(example, is_trial)


class _Placer:
    def __init__(
        self,
        storage: Storage,
        kernels: Mapping[str, ir.Operation],
        overwritable: Callable[[str], set[tuple[int, int]]],
    ) -> None:
        self._storage, self._kernels, self._overwritable = storage, kernels, overwritable
        self._launches = [op for op in storage.ops if op.name == "oar.launch"]
        # A pipeline has placed its own, which no message crosses.
        self._commits = [op for op in storage.ops if op.name == "oar.commit"]
        checked = (*(op for op in self._launches if "checks" in op.attributes), *self._commits)
        self._last_check = max((storage.times[self._whole(op)[-1]] for op in checked), default=-1)
        # The states and inputs that are updated in place.
        self._targets: set[ir.Value] = set()
        # The copies to erase, and the value that each stands for.
        self._sources: dict[ir.Value, ir.Value] = {}
        # An op's hash follows its attributes, so these are set last.
        self._marks: list[tuple[ir.Operation, str, object]] = []

    def run(self, example: Callable[[Size], int], is_trial: bool) -> None:
        ops = self._storage.ops
        updates = [op for op in ops if op.name == "oar.update"]
        for op in updates:
            self._update_in_place(op)
        # A copy in a loop is made many times, so those go first.
        copies = [op for op in ops if op.name == control.COPY]
        for op in sorted(copies, key=lambda op: -len(loops_in(self._storage.scopes.of(op)))):
            self._spare_copy(op)
        self._reuse_operands(example)
        if not is_trial:
            self._mark_kernels()
        if updates and self._last_check >= 0 and not self._commits:
            self._commit()
        for op, name, mark in self._marks:
            op.attributes[name] = operations.to_attribute(mark)
        for value in self._sources:
            value.replace_all_uses_with(value.owner.operands[0])
            value.owner.operation.erase()

    def _whole(self, op: ir.Operation) -> list[ir.Operation]:
        """An op, or the first and the last of the outermost loop that it is in."""
        if not (loops := loops_in(self._storage.scopes.of(op))):
            return [op]
        loop = max(loops, key=self._storage.times.__getitem__)
        return [loop.operands[0].owner.operation, loop]

    def _update_in_place(self, update: ir.Operation) -> None:
        target, value = update.operands
        values = self._storage.group(value).values
        # A rank takes part in its collectives even when its call has failed.
        if any(is_given(v) or producer(v, *COLLECTIVES) for v in values):
            return
        self._targets.add(target)
        if self._can_share([target, *values]):
            self._storage.join(target, value)
            self._marks.append((update, IN_PLACE, True))
        else:
            self._targets.remove(target)

    def _spare_copy(self, copy: ir.Operation) -> None:
        storage, source = self._storage, self._standing_for(copy.operands[0])
        groups = {storage.group(source), storage.group(copy.result)}
        values = [value for group in groups for value in group.values if value != copy.result]
        readers = storage.readers[source]
        storage.readers[source] = [x for x in readers if x[0] != copy] + storage.readers[
            copy.result
        ]
        if self._can_share(values):
            storage.join(source, copy.result)
            storage.group(source).values.remove(copy.result)
            self._sources[copy.result] = source
        else:
            storage.readers[source] = readers

    def _standing_for(self, value: ir.Value) -> ir.Value:
        value = control.behind_entrances(value)
        while value in self._sources:
            value = self._sources[value]
        return value

    def _can_share(self, values: Sequence[ir.Value]) -> bool:
        storage, given = self._storage, list(filter(is_given, values))
        written = [v for v in values if not is_given(v) and writes_results(v.owner.operation)]
        times = list(map(storage.birth, written))
        if (
            len(given) > 1
            or not self._targets.issuperset(given)
            or (given and min(times, default=len(storage.ops)) <= self._last_check)
            or len(set(times)) < len(times)
            or len({bool(is_on_host(value)) for value in values}) > 1
            or any(value in storage.appended for value in values)
        ):
            return False
        return not any(
            storage.birth(value) < time <= use.until and self._spoils(result, use)
            for value in values
            for use in storage.uses(value)
            for result, time in zip(written, times, strict=True)
        )

    def _spoils(self, result: ir.Value, use: Use) -> bool:
        """Whether writing a result during the life of another value breaks one use of that."""
        op = result.owner.operation
        if op != use.op:
            return not exclude_each_other(self._storage.scopes.of(op), use.scope)
        if op.name != "oar.launch":
            return bool(op.name != control.COPY)
        pair = (use.position, ir.OpResult(result).result_number)
        return pair not in self._overwritable(attribute(op, "kernel"))

    def _reuse_operands(self, example: Callable[[Size], int]) -> None:
        """Only where that lowers the peak, or spares a scatter its copy."""
        storage, lives = self._storage, self._storage.arena_lives()
        changes = [0] * (len(storage.ops) + 2)
        for group, (first, last) in lives.items():
            size = example(tensors.byte_count(group.values[0]))
            changes[first] += size
            changes[last + 1] -= size
        held = list(itertools.accumulate(changes))
        least = held.copy()
        options = {op: list(self._dying_pairs(op, lives)) for op in self._launches}
        for op, pairs in options.items():
            saved = (example(tensors.byte_count(op.results[number])) for _, number in pairs)
            least[storage.times[op]] -= sum(saved)
        peak = max(least)
        for op, pairs in options.items():
            kernel = self._kernels[attribute(op, "kernel")]
            if pairs and (held[storage.times[op]] > peak or overwriting.is_scatter(kernel)):
                self._reuse(op, pairs)

    def _dying_pairs(
        self, launch: ir.Operation, lives: Mapping[Group, tuple[int, int]]
    ) -> Iterator[tuple[int, int]]:
        storage, taken = self._storage, set[Group]()
        for position, number in sorted(self._overwritable(attribute(launch, "kernel"))):
            old, new = (
                storage.group(launch.operands[position]),
                storage.group(launch.results[number]),
            )
            is_free = old in lives and new in lives and taken.isdisjoint((old, new))
            if is_free and lives[old][1] == storage.times[launch] == lives[new][0]:
                taken |= {old, new}
                yield position, number

    def _reuse(self, launch: ir.Operation, pairs: Sequence[tuple[int, int]]) -> None:
        storage, reused = self._storage, [-1] * len(launch.results)
        for position, number in pairs:
            operand, result = self._standing_for(launch.operands[position]), launch.results[number]
            # The two lives meet only here, so only this launch's own reads can be spoiled.
            uses = [use for value in storage.group(operand).values for use in storage.uses(value)]
            if not any(
                use.until == storage.times[launch] and self._spoils(result, use) for use in uses
            ):
                storage.join(operand, result)
                reused[number] = position
        if max(reused) >= 0:
            self._marks.append((launch, REUSES, tuple(reused)))

    def _mark_kernels(self) -> None:
        for op in self._launches:
            if self._overwritable(name := attribute(op, "kernel")):
                groups = list(map(self._storage.group, (*op.operands, *op.results)))
                written = set(groups[len(op.operands) :]) & set(groups[: len(op.operands)])
                if numbers := [number for number, group in enumerate(groups) if group in written]:
                    overwriting.share_buffers(self._kernels[name], numbers)

    def _commit(self) -> None:
        storage = self._storage
        values = (value for target in self._targets for value in storage.group(target).values)
        makers = (op for op in map(producer, values) if op is not None and writes_results(op))
        starts = (self._whole(op)[0] for op in makers)
        first = min(starts, key=storage.times.__getitem__, default=storage.ops[-1])
        with ir.InsertionPoint(first), first.location:
            operations.create("oar.commit", [], [])
