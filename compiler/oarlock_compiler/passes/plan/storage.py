"""Which values of a function of launches share memory, and when each is needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import control
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.ops.control import behind_entrances
from oarlock_dialects.program import returned
from oarlock_dialects.scopes import Scope, Scopes, loops_in

# On an `oar.update` whose value is made in its target's memory.
IN_PLACE = "oar.in_place"
# On a launch: for each result, the operand whose memory it takes over, or -1.
REUSES = "oar.reuses"
# On a function: what its kernels assume of each buffer, if that is not the default.
ALIGNMENT = "oar.alignment"
DEFAULT_ALIGNMENT = 16


class Use(NamedTuple):
    """Up to which position in the function an op needs one of its operands, and on which paths."""

    until: int
    scope: Scope
    op: ir.Operation
    position: int


@dataclass(eq=False)
class Group:
    """Values that have the same bytes, one after another."""

    values: list[ir.Value]


def writes_results(op: ir.Operation) -> bool:
    """Whether the op is a step that needs memory for its results."""
    return op.name in ("oar.launch", "oar.transfer", control.COPY) or op.name in COLLECTIVES


def is_given(value: ir.Value) -> bool:
    """Whether it is in memory before the call: an input, a cache, a weight or a state."""
    op = producer(value)
    return op is None or op.name in ("oar.weight", "oar.state", "oar.append")


def appends_in_place(function: ir.Operation, alignment: int) -> dict[ir.Value, ir.Operation]:
    """The results that their launches write straight to a cache, and each one's `oar.append`."""
    found: dict[ir.Value, ir.Operation] = {}
    for op in operations.ops_in(operations.body(function)):
        if op.name == "oar.append" and producer(
            rows := op.operands[1], "oar.launch", "oar.transfer"
        ):
            row_bytes = sizes.product(tensors.shape(rows)[1:]) * tensors.dtype(rows).itemsize
            if row_bytes % alignment == 0:
                found.setdefault(rows, op)
    return found


class Storage:
    """The result of an `oar.enter` has its operand's memory, and counts as that value here.

    A merge has the memory of both sides, and a loop's variable that of its first and next values.
    """

    def __init__(self, function: ir.Operation) -> None:
        self.ops, self.scopes = operations.ops_in(operations.body(function)), Scopes(function)
        self.times = {op: time for time, op in enumerate(self.ops)}
        self.appended = appends_in_place(
            function, attribute(function, ALIGNMENT, DEFAULT_ALIGNMENT)
        )
        self.outputs = set(map(behind_entrances, returned(function)))
        # For each value, the ops that read it, and as which operand.
        self.readers: dict[ir.Value, list[tuple[ir.Operation, int]]] = defaultdict(list)
        self._groups: dict[ir.Value, Group] = {}
        for op in self.ops:
            for position, value in _read_operands(op):
                self.readers[behind_entrances(value)].append((op, position))
            for first, second in _sharing(op):
                self.join(first, second)

    def group(self, value: ir.Value) -> Group:
        value = behind_entrances(value)
        if value not in self._groups:
            self._groups[value] = Group([value])
        return self._groups[value]

    def join(self, first: ir.Value, second: ir.Value) -> None:
        kept, other = self.group(first), self.group(second)
        if kept is not other:
            kept.values += other.values
            self._groups |= dict.fromkeys(other.values, kept)

    def birth(self, value: ir.Value) -> int:
        return -1 if is_given(value) else self.times[value.owner.operation]

    def uses(self, value: ir.Value) -> list[Use]:
        return [self.use(value, *reader) for reader in self.readers[value]]

    def use(self, value: ir.Value, op: ir.Operation, position: int) -> Use:
        scope, until = self.scopes.of_use(op, position), self.times[op]
        if scope and (loops := loops_in(scope - self.scopes.of(producer(value)))):
            # The next iteration needs it again.
            outermost = max(loops, key=self.times.__getitem__)
            return Use(self.times[outermost], self.scopes.of(outermost), outermost, position)
        if op.name in ("oar.update", "func.return"):
            until = len(self.ops)
        elif "overlapped" in op.attributes:
            until = self._arrival(op)
        return Use(until, scope, op, position)

    def is_in_arena(self, group: Group) -> bool:
        return not any(v in self.outputs or v in self.appended or is_given(v) for v in group.values)

    def arena_lives(self) -> dict[Group, tuple[int, int]]:
        """The positions of the first and the last op that need each block of the arena."""
        written = (result for op in self.ops if writes_results(op) for result in op.results)
        groups = dict.fromkeys(map(self.group, written))
        return {group: self._life(group) for group in groups if self.is_in_arena(group)}

    def _life(self, group: Group) -> tuple[int, int]:
        times = [*map(self.birth, group.values)]
        times += [use.until for value in group.values for use in self.uses(value)]
        # A collective writes even a result that nothing reads.
        makers = (value.owner.operation for value in group.values)
        times += [self._arrival(op) for op in makers if "overlapped" in op.attributes]
        return min(times), max(times)

    def _arrival(self, collective: ir.Operation) -> int:
        users = (user for result in collective.results for user in operations.users(result))
        return min(map(self.times.__getitem__, users))


def _read_operands(op: ir.Operation) -> list[tuple[int, ir.Value]]:
    operands = list(enumerate(op.operands))
    if op.name == control.REPEAT:
        return operands[len(operands) // 2 :]
    return operands[1:] if op.name in ("oar.update", control.LEAVE) else operands


def _sharing(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Value]]:
    if op.name in (control.MERGE, control.CARRY):
        yield from ((source, op.result) for source in list(op.operands)[:2])
    elif op.name == control.REPEAT:
        yield from zip(*control.parts_of(op)[:2], strict=True)
    elif op.name == control.LEAVE:
        yield op.operands[0].owner.operands[attribute(op, "index")], op.result
    elif op.name == "oar.update" and IN_PLACE in op.attributes:
        yield op.operands[0], op.operands[1]
    elif REUSES in op.attributes:
        pairs = zip(attribute(op, REUSES), op.results, strict=True)
        yield from ((op.operands[position], result) for position, result in pairs if position >= 0)
