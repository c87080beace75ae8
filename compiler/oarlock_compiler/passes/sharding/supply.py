"""Gives a device's share of any value, in any sharding, with the least traffic."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

from mlir import ir

from oarlock_compiler.passes.sharding import annotating, assignments, resharding, shares
from oarlock_compiler.passes.sharding.local_attention import (
    local_attention,
    local_attention_gradient,
)
from oarlock_compiler.passes.sharding.local_experts import local_routed_matmul, local_routed_outer
from oarlock_compiler.passes.sharding.local_ops import LOCAL_OPS, Split, same_op
from oarlock_compiler.passes.sharding.provenance import Provenance
from oarlock_dialects import layouts, operations, ops, tensors
from oarlock_dialects.dtypes import Number
from oarlock_dialects.mesh import Axes, Axis
from oarlock_dialects.operations import producer
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of, signature_of
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import factors_in

_BUILDERS: Mapping[str, Callable[[Split], ir.Value]] = {
    **LOCAL_OPS,
    "oar.attention": local_attention,
    "oar.attention_gradient": local_attention_gradient,
    "oar.routed_matmul": local_routed_matmul,
    "oar.routed_outer": local_routed_outer,
}


class Supply:
    def __init__(self, function: ir.Operation, mesh: Axes, ranges: Ranges) -> None:
        """It takes the shardings off the function's values."""
        self._function, self._mesh, self._ranges = function, mesh, ranges
        self.provenance = Provenance(function)
        # The sharding that propagation gave each value.
        self.homes: dict[ir.Value, Sharding] = {}
        block = operations.body(function)
        results = (op.result for op in operations.ops_in(block) if op.results)
        for value in (*block.arguments, *results):
            if found := annotating.annotation_of(value, mesh):
                self.homes[value] = found.sharding
                annotating.note(value, None)
        # For each value, the shares that have been built.
        self.built: dict[ir.Value, dict[Sharding, ir.Value]] = {}
        self._filled: dict[tuple[ir.Value, Sharding, Number], ir.Value] = {}

    def wish(self, value: ir.Value) -> Sharding | None:
        if value in self.homes:
            return self.homes[value].settled
        first = None if self.is_lazy(value) else next(iter(self.built.get(value, ())), None)
        return first and first.settled

    def home(self, value: ir.Value) -> Sharding:
        return self.homes.get(value) or Sharding.replicated(tensors.rank(value))

    def in_mesh_order(self, axes: Container[Axis]) -> Axes:
        return tuple(axis for axis in self._mesh if axis in axes)

    def is_lazy(self, value: ir.Value) -> bool:
        """Whether it is built anew for each sharding that is asked of it."""
        return value in self.provenance.derived or kind_of(producer(value)) == Kind.VIEW

    def is_whole(self, value: ir.Value) -> bool:
        return value in self.provenance.constants or value in self.provenance.given_whole

    def traffic(self, value: ir.Value, source: Sharding, target: Sharding) -> float:
        shape, element = tensors.describe_type(value.type)
        return resharding.traffic(
            resharding.plan(source, target), shape, element.itemsize, self._ranges.typical
        )

    def _held(self, value: ir.Value, target: Sharding) -> list[Sharding]:
        """The shardings from which another may be made, the latest first."""
        if value not in self.built and self.is_whole(value):
            return [self.home(value).settled]
        return [s for s in reversed(self.built[value]) if resharding.is_reachable(s, target)]

    def _lazy_split(self, value: ir.Value, sharding: Sharding) -> Split:
        op = value.owner.operation
        found = signature_of(op)
        wanted = assignments.assign(found, [(-1, sharding)])
        split = Split(op, found, assignments.needing_no_rewrite(found, wanted), self)
        if not resharding.is_reachable(split.sharding(-1), sharding):
            return self._lazy_split(value, Sharding.replicated(tensors.rank(value)))
        is_view = kind_of(op) == Kind.VIEW
        return (
            replace(split, pending=sharding.pending, combiner=sharding.combiner)
            if is_view
            else split
        )

    def cost(self, value: ir.Value, sharding: Sharding) -> float:
        return self._route(value, sharding)[0]

    def _route(self, value: ir.Value, sharding: Sharding) -> tuple[float, Sharding | None]:
        """The least traffic, and the sharding to start from, or None to build a lazy value anew."""
        if self.provenance.is_free(value) or sharding in self.built.get(value, ()):
            return 0, None
        if not self.is_lazy(value):
            routes = [(self.traffic(value, s, sharding), s) for s in self._held(value, sharding)]
            return min(routes, key=lambda route: route[0])
        split = self._lazy_split(value, sharding)
        rest = self.traffic(value, split.sharding(-1), sharding)
        best: tuple[float, Sharding | None] = (
            rest + self.cost(split.op.operands[0], split.sharding(0)),
            None,
        )
        # Only what a slice keeps of its operand need travel.
        home = self.home(value).settled
        if split.op.name == "oar.slice" and best[0] and sharding != home and not sharding.pending:
            for held in (*reversed(self.built.get(value, {})), home):
                if resharding.is_reachable(held, sharding):
                    cost = self.cost(value, held) + self.traffic(value, held, sharding)
                    best = (cost, held) if cost < best[0] else best
        return best

    def local(self, value: ir.Value, sharding: Sharding, fill: Number | None = None) -> ir.Value:
        if fill is not None and any(map(layouts.is_padded, sharding.dimensions)):
            if (value, sharding, fill) not in self._filled:
                self._filled[value, sharding, fill] = self._with_fill(value, sharding, fill)
            return self._filled[value, sharding, fill]
        if sharding not in self.built.get(value, ()):
            share = self._make(value, sharding)
            self.built.setdefault(value, {})[sharding] = (
                ops.cast(share, tensors.dtype(value)) if not sharding.pending else share
            )
        return self.built[value][sharding]

    def _with_fill(self, value: ir.Value, sharding: Sharding, fill: Number) -> ir.Value:
        """Behind the views if it can be, so that their user still absorbs them."""
        if kind_of(producer(value)) == Kind.VIEW and self._route(value, sharding)[1] is None:
            split = self._lazy_split(value, sharding)
            source = {f for dimension in split.signature.tensors[0] for f in factors_in(dimension)}
            padded = {f for f, layout in split.assignment.items() if layouts.is_padded(layout)}
            if split.sharding(-1) == sharding and padded <= source and not split.windows():
                return build(replace(split, supplier=_Filling(self, fill)))
        return shares.fill_padding(self.local(value, sharding), sharding, fill)

    def _make(self, value: ir.Value, sharding: Sharding) -> ir.Value:
        home, source = self.home(value).settled, self._route(value, sharding)[1]
        with (producer(value) or self._function).location:
            if self.is_lazy(value) and source is None:
                split = self._lazy_split(value, sharding)
                return self._reshard(value, build(split), split.sharding(-1), sharding)
            is_first_share = value not in self.built and sharding == home
            if source is None or (is_first_share and not self.is_lazy(value)):
                whole = Sharding.replicated(tensors.rank(value))
                return self._reshard(value, value, whole, sharding)
            if source.pending and not sharding.pending and sharding != home:
                # Reduced once for all of its users.
                source = home if len(operations.users(value)) > 1 else source
            share = self.local(value, source)
            for step in resharding.plan(source, sharding):
                share = self.built[value][step.result] = self._take(value, step, share)
            return share

    def _reshard(
        self, value: ir.Value, share: ir.Value, source: Sharding, target: Sharding
    ) -> ir.Value:
        for step in resharding.plan(source, target):
            share = self._take(value, step, share)
        is_constant = value in self.provenance.constants
        return ops.materialize(share) if is_constant and source != target else share

    def _take(self, value: ir.Value, step: resharding.Step, share: ir.Value) -> ir.Value:
        share = resharding.take_step(step, share)
        is_padded = step.kind == "slice" and layouts.is_padded(step.cut[1])
        if is_padded and value not in self.provenance.derived:
            # Or else a matmul would have all of the padded tensor stored.
            share = ops.materialize(share)
        return share if step.result.pending else ops.cast(share, tensors.dtype(value))

    def deliver(self, value: ir.Value) -> ir.Value:
        """All of an output."""
        whole = Sharding.replicated(tensors.rank(value))
        if self.cost(value, whole) == 0:
            return self.local(value, whole)
        home = self.home(value).settled
        choices = [home] if self.is_lazy(value) else [s.settled for s in self._held(value, whole)]
        held = home if home in choices or not choices[-1].axes else choices[-1]
        share = self.local(value, held)
        for step in resharding.plan(held, whole):
            share = resharding.take_step(step, share, delivery=True)
        return share


@dataclass(frozen=True)
class _Filling:
    """Supplies a view's operand with its padding filled."""

    supply: Supply
    fill: Number

    def local(self, value: ir.Value, sharding: Sharding, fill: Number | None = None) -> ir.Value:
        return self.supply.local(value, sharding, self.fill)

    def wish(self, value: ir.Value) -> Sharding | None:
        return self.supply.wish(value)

    def cost(self, value: ir.Value, sharding: Sharding) -> float:
        return self.supply.cost(value, sharding)

    def in_mesh_order(self, axes: Container[Axis]) -> Axes:
        return self.supply.in_mesh_order(axes)


def build(split: Split) -> ir.Value:
    """One device's part of an op."""
    return _BUILDERS.get(split.op.name, same_op)(split)
