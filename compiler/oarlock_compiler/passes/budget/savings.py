"""Lowers an order's peak again and again, each time in the way that costs least for each byte."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oarlock_compiler.passes.budget.offloading import BlockOffload, StateOffload
from oarlock_compiler.passes.budget.orders import Block, Lives, Order
from oarlock_compiler.passes.budget.reading import OptimizerState
from oarlock_compiler.passes.budget.recomputing import Recomputation, recomputations

# A block that is this many times smaller than the largest is always kept.
_NEGLIGIBLE = 1024
# After so many savings, the prices that were noted for them are forgotten.
_SAVINGS_A_SURVEY = 16

_Saving = Recomputation | BlockOffload | StateOffload


class Point(NamedTuple):
    order: Order
    # The highest of its loads.
    peak: int


class _Price(NamedTuple):
    """The lowest is taken first."""

    seconds_a_byte: float
    # An activation's copies have launches to run beside, and a state's have few.
    is_state: bool
    # Less the length of its life, since a long one helps at other peaks too.
    brevity: int


def ever_leaner(
    order: Order, states: Sequence[OptimizerState], host_rate: float | None
) -> list[Point]:
    """The order, and then what each saving makes of it. No limit has a say in them.

    `host_rate` is in bytes a second, or None if the device's memory is the host's.
    """
    search = _Search(Lives(order), states, host_rate)
    points = [search.point()]
    while search.save(is_fresh=len(points) % _SAVINGS_A_SURVEY == 0) or search.save(is_fresh=True):
        points.append(search.point())
    return points


def _height(lives: Lives) -> tuple[int, int]:
    peak = lives.loads.max()
    return int(peak), int((lives.loads == peak).sum())


class _Search:
    def __init__(
        self, lives: Lives, states: Sequence[OptimizerState], host_rate: float | None
    ) -> None:
        self._lives, self._rate = lives, host_rate
        self._smallest = max((block.size for block in lives.deaths), default=0) // _NEGLIGIBLE
        self._states = {s.block: s for s in states if host_rate and s.size > self._smallest}
        # As they were when last worked out. None stands for a block that could not be freed.
        self._prices: dict[Block, _Price | None] = {}

    def point(self) -> Point:
        return Point(self._lives.order, int(self._lives.loads.max()))

    def save(self, is_fresh: bool) -> bool:
        """False if it has found no way to lower the peak."""
        lives, prices = self._lives, self._prices
        peak, height = int(lives.loads.argmax()), _height(lives)
        if is_fresh:
            prices.clear()
        blocks = [b for b in lives.deaths if b.size > self._smallest and lives.is_idle(b, peak)]
        blocks += [block for block in self._states if block not in lives.order.host_states]
        for block in blocks:
            if block not in prices:
                prices[block] = next((price for price, _ in self._ways(block, peak)), None)
        queue = [(price, n) for n, block in enumerate(blocks) if (price := prices[block])]
        heapq.heapify(queue)
        while queue:
            noted, number = heapq.heappop(queue)
            prices[blocks[number]] = None
            for price, way in self._ways(blocks[number], peak):
                if price[:2] > noted[:2]:
                    prices[blocks[number]] = price
                    heapq.heappush(queue, (price, number))
                    break
                if _height(changed := Lives(way.apply())) < height:
                    self._lives = changed
                    del prices[blocks[number]]
                    return True
        return False

    def _ways(self, block: Block, peak: int) -> Iterator[tuple[_Price, _Saving]]:
        """The cheapest first."""
        lives, ways = self._lives, list[_Saving]()
        if self._rate and block in self._states:
            ways.append(StateOffload(lives, self._states[block], peak, self._rate))
        else:
            ways += recomputations(lives, block, peak)
            if self._rate:
                ways.append(BlockOffload(lives, block, peak, self._rate))
        brevity = lives.births[block] - lives.deaths.get(block, len(lives.steps))
        priced = (
            (_Price(_rounded(way.seconds / way.saved_bytes), block in self._states, brevity), way)
            for way in ways
            if way.is_possible
        )
        return iter(sorted(priced, key=lambda pair: pair[0]))


def _rounded(price: float) -> float:
    """So that prices which differ only by rounding are a tie."""
    fraction, exponent = math.frexp(price)
    return math.ldexp(round(fraction, 6), exponent)
