"""Frees memory at the peak by keeping a block or a state on the host, and hides the copies."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from oarlock_compiler.passes.budget.orders import Block, Kind, Lives, Order, Step, with_steps_at
from oarlock_compiler.passes.budget.reading import OptimizerState


def _download(source: Block, op: int, rate: float) -> Step:
    on_host = Block(source.value, 0)
    return Step(Kind.DOWNLOAD, op, (source,), (on_host,), source.size / rate, can_go=True)


def _upload(on_host: Block, size: int, op: int, rate: float) -> Step:
    copy = Block(on_host.value, size)
    return Step(Kind.UPLOAD, op, (on_host,), (copy,), size / rate, can_repeat=True, can_go=True)


class BlockOffload:
    """Of a block that is idle at the time `peak`. `rate` is in bytes a second."""

    def __init__(self, lives: Lives, block: Block, peak: int, rate: float) -> None:
        self._lives, self._block, self._peak, self._rate = lives, block, peak, rate
        self._ready = lives.births[block]
        if lives.maker(block).is_overlapped:
            # To wait for it any sooner could block another rank.
            self._ready = lives.held_until(block)
        self.is_possible = not lives.steps[self._ready].is_nested
        self.seconds, self.saved_bytes = 2 * block.size / rate, block.size

    def apply(self) -> Order:
        lives, block, op = self._lives, self._block, self._lives.maker(self._block).op
        download = _download(block, op, self._rate)
        upload = _upload(download.writes[0], block.size, op, self._rate)
        steps = [*lives.steps[: self._ready + 1], download, *lives.steps[self._ready + 1 :]]
        time = lives.next_use(block, self._peak) + 1
        order = replace(lives.order, steps=steps)
        return with_steps_at(order, time, [upload], {block: upload.writes[0]})


class StateOffload:
    """Each launch that reads the state gets a copy, and the new value goes back."""

    def __init__(self, lives: Lives, state: OptimizerState, peak: int, rate: float) -> None:
        self._lives, self._state, self._rate = lives, state, rate
        self._readers = set(lives.readers[state.block]) - {lives.times[state.update]}
        self.is_possible = peak not in self._readers and peak != lives.times[state.writer]
        self.seconds, self.saved_bytes = (len(self._readers) + 1) * state.size / rate, state.size

    def apply(self) -> Order:
        lives, state, steps = self._lives, self._state, list[Step]()
        update = lives.steps[lives.times[state.update]]
        in_place = update.reads[1]
        new = Block(in_place.value, state.size)
        download = _download(new, state.writer, self._rate)
        copies = {in_place: new}
        for time, step in enumerate(lives.steps[:-1]):
            if time in self._readers:
                steps.append(_upload(state.block, state.size, step.op, self._rate))
                copies[state.block] = steps[-1].writes[0]
            if in_place in step.writes:
                writes = tuple(new if block is in_place else block for block in step.writes)
                steps += [replace(step.reading(copies), writes=writes), download]
            elif step is not update:
                steps.append(step.reading(copies))
        # The update comes last, so that it does not wait for the download.
        steps += [replace(update, reads=(state.block, *download.writes)), lives.steps[-1]]
        order = lives.order
        return Order(steps, order.host_states | {state.block}, order.spared_bytes + state.size)


def with_transfers_hidden(order: Order, may_overlap: bool) -> Order:
    """Starts each upload early, and waits for each download late.

    A transfer gets the launches that take as long as it does, where they leave room below the peak.
    """
    lives, steps = Lives(order), order.steps
    loads = lives.loads.copy()
    peak = loads.max()

    def reach(transfer: Step, block: Block, times: range) -> int:
        """The number of the steps at these times that run beside the transfer."""
        seconds = 0.0
        for count, time in enumerate(times):
            added = 0 if lives.births[block] <= time <= lives.deaths[block] else block.size
            is_hidden = seconds >= transfer.seconds or not may_overlap
            if is_hidden or steps[time].is_nested or loads[time] + added > peak:
                return count
            loads[time] += added
            if steps[time].kind in (Kind.ORIGINAL, Kind.RECOMPUTATION):
                seconds += steps[time].seconds
        return len(times)

    # By time, what comes just before that step.
    added: dict[int, list[Step]] = defaultdict(list)
    arrivals: dict[Block, int] = {}
    for time, step in enumerate(steps):
        if step.kind is Kind.DOWNLOAD:
            (on_host,), first = step.writes, time + 1
            end = first + reach(step, step.reads[0], range(first, lives.readers[on_host][0]))
            added[end].append(Step(Kind.AWAIT, step.op, (on_host,), ()))
            arrivals[on_host] = end
        elif step.kind is Kind.UPLOAD:
            (on_host,) = step.reads
            earliest = arrivals.get(on_host, lives.births[on_host] + 1)
            count = reach(step, step.writes[0], range(time - 1, earliest - 1, -1))
            added[time - count].append(step)
    kept = (
        [*added[time], *[step] * (step.kind is not Kind.UPLOAD)] for time, step in enumerate(steps)
    )
    return replace(order, steps=[step for group in kept for step in group])
