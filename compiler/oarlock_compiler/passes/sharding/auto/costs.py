"""The time and the memory of a node, and of resharding its result, under some choices."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from oarlock_compiler.passes.sharding import resharding
from oarlock_compiler.passes.sharding.auto.choices import Choice
from oarlock_compiler.passes.sharding.auto.places import FIXED, Place, parts_of, places_in
from oarlock_compiler.passes.sharding.auto.problem import Node, Problem, Use, part_sizes
from oarlock_compiler.passes.sharding.auto.rates import Rates
from oarlock_dialects import layouts, sizes, tensors
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Window
from oarlock_dialects.sizes import Size

# A choice for each axis of the mesh, and that for each node.
Split = tuple[Choice, ...]
Splits = Mapping[Node, Split]
# For each axis of the mesh, where it splits a tensor, or that the tensor is pending on it.
State = tuple[Place | None, ...]
PENDING = Place(-1, "")

# A ring's turn writes a partial result, and merging reads two and writes one.
_RING_PASSES = 4
# The backward pass has two products for each, and sends each tensor the other way.
_TRAINING_WORK = 3


class Costs:
    def __init__(self, problem: Problem, mesh: Axes, rates: Rates) -> None:
        self._problem, self._mesh, self._rates = problem, mesh, rates
        self.seconds = functools.cache(self._seconds)
        self.share = functools.cache(self._share)
        self.resharding_seconds = functools.cache(self._resharding_seconds)
        self._follow = functools.cache(problem.follow)
        self._part_sizes = functools.cache(part_sizes)

    def made(self, split: Split) -> State:
        return tuple(PENDING if choice.is_pending else choice.places[-1] for choice in split)

    def wanted(self, use: Use, splits: Splits) -> State:
        if use.node is None:
            return (None,) * len(self._mesh)
        return tuple(self._follow(each.places[use.operand], use.path) for each in splits[use.node])

    def result_bytes(self, node: Node, split: Split) -> float:
        return node.call.byte_count(node.tensors[-1]) * self.share(node, split, -1)

    def delivery_bytes(self, node: Node, split: Split) -> float:
        """A split output is gathered in the arena, and then copied out."""
        whole = node.call.byte_count(node.tensors[-1])
        return whole + self.result_bytes(node, split) if any(self.made(split)) else 0

    def resident_bytes(self, node: Node, split: Split) -> float:
        return node.resident_bytes * self.share(node, split, -1)

    def _share(self, node: Node, split: Split, number: int) -> float:
        """The fraction of one of its tensors that the busiest device has."""
        value, devices = node.tensors[number], Counter[Place]()
        for axis, choice in zip(self._mesh, split, strict=True):
            if place := choice.places[number]:
                devices[place] = (devices[place] or 1) * axis.size
        fraction, counts = 1.0, self._part_sizes(value, node.call)
        for place, count in devices.items():
            units = counts[place]
            if place.part == FIXED:
                kind = self._problem.kinds[value]
                units = self._problem.units.of_dimension(kind, place.dimension, units)
            fraction *= _busiest(units, count)
        return fraction

    def _seconds(self, node: Node, split: Split) -> float:
        """Of all its repeats."""
        if node.work is None:
            return 0
        moved = [count * self.share(node, split, n) for n, count in enumerate(node.work.moved)]
        fraction, exchanges = 1.0, 0.0
        for choice in dict.fromkeys(choice for choice in split if choice.factor):
            assert choice.factor is not None
            devices = device_count(a for a, c in zip(self._mesh, split, strict=True) if c is choice)
            units = node.call.evaluate(parts_of(choice.factor.size)[choice.part])
            if choice.part == FIXED:
                units = self._problem.units.of_factor(node.kind, choice.factor, units)
            fraction *= _busiest(units, devices)
            exchanges += self._exchanges(node, choice, devices, moved)
        own = self._rates.compute(node.work.flops * fraction, node.work.is_wide, sum(moved))
        if self._problem.trains:
            own, exchanges = own * _TRAINING_WORK, exchanges * 2 + self._summing(node, split)
        return len(node.values) * (own + exchanges)

    def _summing(self, node: Node, split: Split) -> float:
        """Devices that share a matrix, and split the work on it, must add up its gradient."""
        if node.matrix is None:
            return 0
        pairs = zip(self._mesh, split, strict=True)
        devices = device_count(a for a, c in pairs if c.factor and not c.places[node.matrix])
        size = node.call.byte_count(node.tensors[node.matrix]) * self.share(
            node, split, node.matrix
        )
        return self._rates.collective("all_reduce", size, devices) if devices > 1 else 0

    def _exchanges(self, node: Node, choice: Choice, devices: int, moved: list[float]) -> float:
        """The collectives inside an op: a ring's, a dispatch's or a halo's."""
        rates = self._rates
        if choice.travels and node.signature.ring:
            turn = rates.collective("permute", moved[1] + moved[2], devices)
            return (devices - 1) * (turn + rates.compute(0, True, _RING_PASSES * moved[-1]))
        if choice.travels:
            # The rows arrive in buffers with room for every device's, and later ops read it all.
            spare = rates.compute(0, True, (devices - 1) * (moved[0] + moved[-1]))
            return spare + rates.collective("all_to_all", min(moved[0], moved[-1]), devices)
        for dimension in node.signature.tensors[0]:
            if isinstance(dimension, Window) and dimension.factor is choice.factor:
                length = node.call.evaluate(dimension.factor.size) * dimension.stride
                halo = moved[0] * devices * (dimension.span - 1) / length
                return 2 * rates.collective("permute", halo / 2, devices) if halo else 0
        return 0

    def _resharding_seconds(self, node: Node, made: State, wanted: State) -> float:
        """By the steps that partitioning takes, on a tensor with a dimension for each part."""
        counts = places_in(tensors.shape(node.tensors[-1]))
        source, target = (self._sharding(counts, state) for state in (made, wanted))
        shape, total = list(counts.values()), 0.0
        for step in resharding.plan(source, target):
            larger = step.result if step.kind in ("all_gather", "slice") else step.source
            count = node.call.evaluate(sizes.product(larger.local_shape(shape)))
            size = count * tensors.dtype(node.tensors[-1]).itemsize
            if step.kind == "slice":
                total += self._rates.compute(0, True, size)
            else:
                total += self._rates.collective(step.kind, size, device_count(step.axes))
        return total * (1 + self._problem.trains)

    def _sharding(self, counts: Mapping[Place, Size], state: State) -> Sharding:
        def axes(place: Place) -> Axes:
            return tuple(axis for axis, at in zip(self._mesh, state, strict=True) if at == place)

        dimensions = (layouts.evenly(count, axes(place)) for place, count in counts.items())
        return Sharding(tuple(dimensions), axes(PENDING))

    def total_seconds(self, splits: Splits) -> float:
        total = sum(self.seconds(node, split) for node, split in splits.items())
        for flow, count in self._problem.flows.items():
            made = self.made(splits[flow.source])
            wishes = (self.wanted(use, splits) for use in flow.uses)
            total += count * sum(
                self.resharding_seconds(flow.source, made, each) for each in dict.fromkeys(wishes)
            )
        return total

    def total_bytes(self, splits: Splits) -> float:
        def alive(members: Iterable[tuple[Node, int]]) -> float:
            return sum(count * self.result_bytes(node, splits[node]) for node, count in members)

        resident = sum(self.resident_bytes(node, split) for node, split in splits.items())
        deliveries = (self.delivery_bytes(node, splits[node]) for node in self._problem.delivered)
        arena = max((*map(alive, self._problem.live_sets), *deliveries), default=0)
        return self._problem.fixed_bytes + resident + arena


def _busiest(units: int, devices: int) -> float:
    return math.ceil(units / devices) / units if units else 1
