"""Frees a block at the peak by launching again, before its next use, the kernels that made it."""

from __future__ import annotations

from dataclasses import replace

from oarlock_compiler.passes.budget.orders import Block, Kind, Lives, Order, Step, with_steps_at

# How far back the operands that are no longer in memory may be recomputed in their turn.
_DEPTHS = (0, 1, 2, 4, 8)
# An operand that is this many times smaller than the block is kept, however cheap it is to make.
_SMALL = 16


def recomputations(lives: Lives, block: Block, peak: int) -> list[Recomputation]:
    """The ways that lower the load at the time `peak`, when the block is idle."""
    found = []
    for depth in _DEPTHS if lives.maker(block).can_repeat else ():
        way = Recomputation(lives, block, peak, depth)
        if way.is_possible and way.saved_bytes > 0:
            found.append(way)
        if not way.could_go_deeper:
            break
    return found


class Recomputation:
    def __init__(self, lives: Lives, block: Block, peak: int, depth: int) -> None:
        self._lives, self._peak, self._smallest = lives, peak, block.size // _SMALL
        maker = lives.maker(block)
        idle = (result for result in maker.writes if lives.is_idle(result, peak))
        self._time = min(lives.next_use(result, peak) for result in idle)
        self._steps: list[Step] = []
        # By value.
        self._made: dict[int, Block] = {}
        self._copies: dict[Block, Block] = {}
        self._revived: set[Block] = set()
        self.seconds, self.saved_bytes = 0.0, 0
        self.is_possible, self.could_go_deeper = True, False
        self._repeat(maker, depth)
        self.saved_bytes -= sum(operand.size for operand in self._revived)

    def apply(self) -> Order:
        return with_steps_at(self._lives.order, self._time, self._steps, self._copies)

    def _repeat(self, step: Step, depth: int) -> None:
        lives = self._lives
        reads = tuple(self._obtain(operand, depth) for operand in step.reads)
        writes = tuple(Block(result.value, result.size) for result in step.writes)
        kind = Kind.RECOMPUTATION if step.kind is Kind.ORIGINAL else step.kind
        self._steps.append(replace(step, kind=kind, reads=reads, writes=writes, can_go=True))
        for old, new in zip(step.writes, writes, strict=True):
            self._made[new.value] = new
            if old.size and lives.held_until(old) < self._peak:
                self._copies[old] = new
                is_freed = lives.is_idle(old, self._peak)
                self.saved_bytes += old.size * (is_freed and self._is_read_only_later(old))
        # A step that nothing needs until now has only moved.
        readers = (time for result in step.writes for time in lives.readers[result])
        has_moved = step.can_go and all(time >= self._time for time in readers)
        self.seconds += 0 if has_moved else step.seconds

    def _is_read_only_later(self, block: Block) -> bool:
        return self._lives.next_use(block, self._peak) >= self._time

    def _obtain(self, operand: Block, depth: int) -> Block:
        lives, time = self._lives, self._time
        if not operand.size:
            is_intact = operand.spoiled_at is None or lives.times[operand.spoiled_at] >= time
            self.is_possible &= is_intact and lives.births.get(operand, -1) < time
            return operand
        if operand.value in self._made:
            return self._made[operand.value]
        earlier = [copy for copy in lives.copies[operand.value] if lives.births[copy] < time]
        later = lives.copies[operand.value][len(earlier) :]
        if present := [copy for copy in earlier if lives.deaths[copy] >= self._peak]:
            return present[-1]
        # A copy that would be made later anyway costs nothing to make now.
        maker = lives.maker(later[0] if later else earlier[-1])
        if maker.can_repeat and (operand.size > self._smallest or not earlier):
            if depth > 0:
                self._repeat(maker, depth - 1)
                return self._made[operand.value]
            self.could_go_deeper = True
        self.is_possible &= bool(earlier)
        self._revived.update(earlier[-1:])
        return earlier[-1] if earlier else operand
