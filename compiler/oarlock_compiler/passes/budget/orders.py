"""A function of launches as plain data, which is cheap to change and to measure."""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Block:
    """One copy of a value. An op's number is its position in the function as it was read."""

    # Copies of one value have the same.
    value: int
    # In the device's arena, so 0 for an input, an output, a state and whatever is on the host.
    size: int
    # The number of the last op that needs this very copy.
    held_until: int | None = None
    # Of a state or an input: the number of the op that may overwrite it.
    spoiled_at: int | None = None


class Kind(enum.Enum):
    ORIGINAL = enum.auto()
    RECOMPUTATION = enum.auto()
    DOWNLOAD = enum.auto()
    UPLOAD = enum.auto()
    AWAIT = enum.auto()


@dataclass(frozen=True, eq=False)
class Step:
    kind: Kind
    # The number of its op, or of the op whose location it takes.
    op: int
    reads: tuple[Block, ...]
    writes: tuple[Block, ...]
    seconds: float = 0
    # It may run again later, and gives the same bits.
    can_repeat: bool = False
    # It may be left out if nothing reads its results.
    can_go: bool = False
    # It is part of a branch or a loop.
    is_nested: bool = False
    # Its results cannot be read without a wait.
    is_overlapped: bool = False
    # Pairs of an operand and a result that can have the same memory.
    overwrites: tuple[tuple[int, int], ...] = ()

    def reading(self, copies: Mapping[Block, Block]) -> Step:
        if copies.keys().isdisjoint(self.reads):
            return self
        return replace(self, reads=tuple(copies.get(block, block) for block in self.reads))


@dataclass(frozen=True)
class Order:
    steps: Sequence[Step]
    # The states that live on the host, and the bytes that this spares the device.
    host_states: frozenset[Block] = frozenset()
    spared_bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


class Lives:
    """When each block of an order is needed. A time is a position among its steps."""

    def __init__(self, order: Order) -> None:
        self.order, self.steps = order, order.steps
        self.births: dict[Block, int] = {}
        self.readers: dict[Block, list[int]] = defaultdict(list)
        # By the number of an op.
        self.times: dict[int, int] = {}
        # By value, in the order of their births.
        self.copies: dict[int, list[Block]] = defaultdict(list)
        for time, step in enumerate(self.steps):
            if step.kind is Kind.ORIGINAL:
                self.times[step.op] = time
            for block in step.reads:
                self.readers[block].append(time)
            for block in step.writes:
                self.births[block] = time
                if block.size:
                    self.copies[block.value].append(block)
        self.deaths = {b: self._death(b) for copies in self.copies.values() for b in copies}

    def _death(self, block: Block) -> int:
        readers = self.readers[block]
        return max(readers[-1] if readers else self.births[block], self.held_until(block))

    def held_until(self, block: Block) -> int:
        return -1 if block.held_until is None else self.times[block.held_until]

    def maker(self, block: Block) -> Step:
        return self.steps[self.births[block]]

    def next_use(self, block: Block, time: int) -> int:
        return next(reader for reader in self.readers[block] if reader > time)

    def is_idle(self, block: Block, time: int) -> bool:
        """Whether it takes memory at this time only to be read later, when a copy would do."""
        return (
            self.births[block] < time < self.deaths.get(block, -1)
            and self.held_until(block) < time
            and time not in self.readers[block]
        )

    @functools.cached_property
    def loads(self) -> NDArray[np.int64]:
        """At each time the bytes in the arena, if it had no gaps, less those of spared states."""
        changes = [0] * (len(self.steps) + 1)
        for block, death in self.deaths.items():
            changes[self.births[block]] += block.size
            changes[death + 1] -= block.size
        loads = np.cumsum(changes[:-1], dtype=np.int64) - self.order.spared_bytes
        for time, step in enumerate(self.steps):
            if step.overwrites:
                loads[time] -= self._reused_bytes(step, time)
        return loads

    def _reused_bytes(self, step: Step, time: int) -> int:
        taken, total = set[Block](), 0
        for position, number in step.overwrites:
            pair = old, new = step.reads[position], step.writes[number]
            if self.deaths.get(old) == time and taken.isdisjoint(pair):
                taken.update(pair)
                total += new.size
        return total


def with_steps_at(
    order: Order, time: int, added: Iterable[Step], copies: Mapping[Block, Block]
) -> Order:
    """From that time on the steps read `copies`. Those that this leaves unused are dropped."""
    later = (step.reading(copies) for step in order.steps[time:])
    kept, needed = list[Step](), set[Block]()
    for step in reversed([*order.steps[:time], *added, *later]):
        if not step.can_go or not needed.isdisjoint(step.writes):
            kept.append(step)
            needed.update(step.reads)
    return replace(order, steps=kept[::-1])
