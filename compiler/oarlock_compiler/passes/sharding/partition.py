from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_compiler.passes.sharding import annotating, assignments, resharding, shares
from oarlock_compiler.passes.sharding.cut_blocks import in_smaller_blocks
from oarlock_compiler.passes.sharding.local_attention import local_attention
from oarlock_compiler.passes.sharding.local_experts import local_routed_matmul, route_rows
from oarlock_compiler.passes.sharding.local_ops import LOCAL_OPS, Split, same_op
from oarlock_compiler.passes.sharding.projection import Assignment, cut_blocks, find_signature
from oarlock_compiler.passes.sharding.provenance import Provenance
from oarlock_dialects import layouts, operations, ops, tensors
from oarlock_dialects.dtypes import Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes
from oarlock_dialects.operations import producer
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program, finish_function
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import RULES, Kind, kind_of, signature_of
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Signature, factors_in

# On a module whose functions are one device's.
PARTITIONED = "oar.partitioned"

_BUILDERS: Mapping[str, Callable[[Split], ir.Value]] = {
    **LOCAL_OPS,
    "oar.attention": local_attention,
    "oar.routed_matmul": local_routed_matmul,
}


@dataclass(frozen=True)
class Partition(Pass):
    """Turns a graph with shardings into the one program that every device runs, with collectives.

    Each op is split in the way that moves the fewest bytes, but a weight stays where it is. A value
    is resharded only when a user needs that, from the nearest sharding that it has by then, and
    behind any views. Masks and positions are computed again instead. Inputs, outputs and state stay
    whole; weights and caches become shares.
    """

    name = "partition"

    def run(self, program: Program) -> None:
        if not program.mesh():
            return
        if program.get(PARTITIONED):
            raise CompileError("the module is partitioned already")
        for function in program.entry_points():
            _Partitioner(function, program.mesh(), program.ranges()).run()
        route_rows(program)
        program.set(PARTITIONED, True)
        rewrite(program, *SIMPLIFICATIONS)


class _Partitioner:
    def __init__(self, function: ir.Operation, mesh: Axes, ranges: Ranges) -> None:
        self._function, self._mesh, self._ranges = function, mesh, ranges
        self._provenance = Provenance(function)
        self._global_ops = operations.ops_in(operations.body(function))
        self._homes: dict[ir.Value, Sharding] = {}
        results = (op.result for op in self._global_ops if op.results)
        for value in (*operations.body(function).arguments, *results):
            if found := annotating.annotation_of(value, mesh):
                self._homes[value] = found.sharding
                annotating.note(value, None)
        # For each value of the whole graph, the shares that have been built.
        self._shares: dict[ir.Value, dict[Sharding, ir.Value]] = {}
        self._filled: dict[tuple[ir.Value, Sharding, Number], ir.Value] = {}

    def run(self) -> None:
        *body, end = list(self._global_ops)
        for op in body:
            with ir.InsertionPoint(op), op.location:
                self._visit(op)
        with ir.InsertionPoint(end), end.location:
            outputs = [self._deliver(value) for value in end.operands]
        self._global_ops.remove(end)
        end.erase()
        finish_function(self._function, outputs)
        for op in reversed(self._global_ops):
            if op.results and not operations.is_used(op.result):
                op.erase()

    def is_free(self, value: ir.Value) -> bool:
        return self._provenance.is_free(value)

    def wish(self, value: ir.Value) -> Sharding | None:
        found = self._homes.get(value) or next(iter(self._shares.get(value, ())), None)
        return (
            None
            if found is None or (value not in self._homes and self._is_lazy(value))
            else found.settled
        )

    def _home(self, value: ir.Value) -> Sharding:
        return self._homes.get(value) or Sharding.replicated(tensors.rank(value))

    def _is_lazy(self, value: ir.Value) -> bool:
        """Whether it is built anew for each sharding that is asked of it."""
        return value in self._provenance.derived or kind_of(producer(value)) == Kind.VIEW

    def _is_whole(self, value: ir.Value) -> bool:
        return value in self._provenance.constants or value in self._provenance.given_whole

    def _visit(self, op: ir.Operation, may_rewrite: bool = True) -> None:
        if op.name == "oar.update":
            op.operands[1] = self.local(
                op.operands[1], Sharding.replicated(tensors.rank(op.operands[1]))
            )
        elif op.name == "oar.append":
            self._append(op)
        elif op.name == "oar.shard":
            self._constrain(op)
        elif not (self._is_lazy(op.result) or self._is_whole(op.result)):
            found = find_signature(op)
            if found is None or kind_of(op) == Kind.ATTENTION:
                raise CompileError(f"{operations.where(op)} cannot be partitioned")
            chosen = self._choose(op, found)
            plain = assignments.needing_no_rewrite(found, chosen)
            if may_rewrite and plain != chosen:
                self._rewrite(op, found, chosen)
            else:
                split = self._split(op, found, plain)
                self._shares[op.result] = {self._yield_of(split): _build(split)}

    def _append(self, op: ir.Operation) -> None:
        cache, rows = op.operands
        sharding = self._home(op.result).settled.with_layout(0, ())
        share = self.local(rows, sharding)
        shape = sharding.local_shape(tensors.shape(op.result))
        # A cache may have only one user.
        op.operands[0] = rows
        cache.set_type(tensors.tensor_type(shape, tensors.dtype(cache)))
        self._shares[op.result] = {sharding: ops.append(cache, share)}

    def _constrain(self, op: ir.Operation) -> None:
        (value,), home = op.operands, self._home(op.result)
        earlier, users = self._shares.get(value, {}), operations.users(op.result)
        is_pending = bool(earlier) and all(sharding.pending for sharding in earlier)
        is_only_sliced = [user.name for user in users] == [op.name] and all(
            step.kind == "slice" for step in resharding.plan(home, self._home(users[0].result))
        )
        if is_pending and is_only_sliced and len(operations.users(value)) == 1:
            # An all-reduce and then a slice are one reduce-scatter.
            self._shares[op.result] = earlier
        else:
            self._shares[op.result] = {home: self.local(value, home)}

    def _split(self, op: ir.Operation, found: Signature, assignment: Assignment) -> Split:
        home = self._home(op.result)
        used = {axis for layout in assignment.values() for axis in layouts.axes_of(layout)}
        if home.pending and home.combiner == "sum" and RULES[op.name].is_linear(op):
            terms = [n for n, v in enumerate(op.operands) if self._home(v).pending == home.pending]
            is_reduced = bool(assignments.pending_of(assignment, self._mesh)[0])
            if len(terms) == 1 and not is_reduced and used.isdisjoint(home.pending):
                return Split(op, found, assignment, self, home.pending, only_term=terms[0])
        stays_pending = RULES[op.name].is_additive and home.combiner == "sum"
        pending = home.pending if stays_pending and used.isdisjoint(home.pending) else ()
        return Split(op, found, assignment, self, pending)

    def _yield_of(self, split: Split) -> Sharding:
        pending, combiner = assignments.pending_of(split.assignment, self._mesh)
        return (
            Sharding(split.sharding(-1).dimensions, pending, combiner)
            if pending
            else split.sharding(-1)
        )

    def _choose(self, op: ir.Operation, found: Signature) -> Assignment:
        wishes = [self.wish(value) for value in (*op.operands, op.result)]
        reads_weights = has_factors(op) or kind_of(op) == Kind.GATHER
        weights = [n for n, v in enumerate(op.operands) if v in self._provenance.constants]
        options = assignments.candidates(found, wishes, weights if reads_weights else ())

        def cost(assignment: Assignment) -> float:
            split = self._split(op, found, assignment)
            wanted = [(value, split.sharding(n)) for n, value in enumerate(op.operands)]
            # The scores of a ring have one axis twice, and are functions of a position.
            total = sum(self._cost(v, s) for v, s in wanted if len(set(s.axes)) == len(s.axes))
            made = self._yield_of(split)
            return total + self._traffic(op.result, made, wishes[-1] or made.settled)

        return min(options, key=cost) if options[1:] else options[0]

    def _rewrite(self, op: ir.Operation, found: Signature, assignment: Assignment) -> None:
        decompose = RULES[op.name].decompose
        new = (
            in_smaller_blocks(op, found, assignment)
            if cut_blocks(found, assignment)
            else decompose and decompose(op)
        )
        assert new is not None
        added = _ops_between(new, set(op.operands))
        if op.result in self._homes:
            self._homes[new] = self._homes[op.result]
        op.result.replace_all_uses_with(new)
        place = self._global_ops.index(op)
        self._global_ops[place:place] = added
        for each in added:
            self._provenance.add(each)
            with ir.InsertionPoint(each):
                self._visit(each, may_rewrite=False)

    def _traffic(self, value: ir.Value, source: Sharding, target: Sharding) -> float:
        shape, element = tensors.describe_type(value.type)
        return resharding.traffic(
            resharding.plan(source, target), shape, element.itemsize, self._ranges.typical
        )

    def _held(self, value: ir.Value, target: Sharding) -> list[Sharding]:
        """The shardings from which another may be made, the latest first."""
        if value not in self._shares and self._is_whole(value):
            return [self._home(value).settled]
        return [s for s in reversed(self._shares[value]) if resharding.is_reachable(s, target)]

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

    def _cost(self, value: ir.Value, sharding: Sharding) -> float:
        return self._route(value, sharding)[0]

    def _route(self, value: ir.Value, sharding: Sharding) -> tuple[float, Sharding | None]:
        """The least traffic, and the sharding to start from, or None to build a lazy value anew."""
        if self.is_free(value) or sharding in self._shares.get(value, ()):
            return 0, None
        if not self._is_lazy(value):
            routes = [(self._traffic(value, s, sharding), s) for s in self._held(value, sharding)]
            return min(routes, key=lambda route: route[0])
        split = self._lazy_split(value, sharding)
        rest = self._traffic(value, split.sharding(-1), sharding)
        best: tuple[float, Sharding | None] = (
            rest + self._cost(split.op.operands[0], split.sharding(0)),
            None,
        )
        # Only what a slice keeps of its operand need travel.
        home = self._home(value).settled
        if split.op.name == "oar.slice" and best[0] and sharding != home and not sharding.pending:
            for held in (*reversed(self._shares.get(value, {})), home):
                if resharding.is_reachable(held, sharding):
                    cost = self._cost(value, held) + self._traffic(value, held, sharding)
                    best = (cost, held) if cost < best[0] else best
        return best

    def local(self, value: ir.Value, sharding: Sharding, fill: Number | None = None) -> ir.Value:
        if fill is not None and any(map(layouts.is_padded, sharding.dimensions)):
            if (value, sharding, fill) not in self._filled:
                self._filled[value, sharding, fill] = self._with_fill(value, sharding, fill)
            return self._filled[value, sharding, fill]
        if sharding not in self._shares.get(value, ()):
            share = self._make(value, sharding)
            self._shares.setdefault(value, {})[sharding] = (
                ops.cast(share, tensors.dtype(value)) if not sharding.pending else share
            )
        return self._shares[value][sharding]

    def _with_fill(self, value: ir.Value, sharding: Sharding, fill: Number) -> ir.Value:
        """Behind the views if it can be, so that their user still absorbs them."""
        if kind_of(producer(value)) == Kind.VIEW and self._route(value, sharding)[1] is None:
            split = self._lazy_split(value, sharding)
            source = {f for dimension in split.signature.tensors[0] for f in factors_in(dimension)}
            padded = {f for f, layout in split.assignment.items() if layouts.is_padded(layout)}
            if split.sharding(-1) == sharding and padded <= source and not split.windows():
                return _build(replace(split, supplier=_Filling(self, fill)))
        return shares.fill_padding(self.local(value, sharding), sharding, fill)

    def _make(self, value: ir.Value, sharding: Sharding) -> ir.Value:
        home, source = self._home(value).settled, self._route(value, sharding)[1]
        with (producer(value) or self._function).location:
            if self._is_lazy(value) and source is None:
                split = self._lazy_split(value, sharding)
                return self._reshard(value, _build(split), split.sharding(-1), sharding)
            if source is None or (
                value not in self._shares and sharding == home and not self._is_lazy(value)
            ):
                return self._reshard(
                    value, value, Sharding.replicated(tensors.rank(value)), sharding
                )
            if source.pending and not sharding.pending and sharding != home:
                # Reduced once for all of its users.
                source = home if len(operations.users(value)) > 1 else source
            share = self.local(value, source)
            for step in resharding.plan(source, sharding):
                share = self._shares[value][step.result] = self._take(value, step, share)
            return share

    def _reshard(
        self, value: ir.Value, share: ir.Value, source: Sharding, target: Sharding
    ) -> ir.Value:
        for step in resharding.plan(source, target):
            share = self._take(value, step, share)
        is_constant = value in self._provenance.constants
        return ops.materialize(share) if is_constant and source != target else share

    def _take(self, value: ir.Value, step: resharding.Step, share: ir.Value) -> ir.Value:
        share = resharding.take_step(step, share)
        if (
            step.kind == "slice"
            and layouts.is_padded(step.cut[1])
            and not self._provenance.derived.get(value)
        ):
            # Or else a matmul would have all of the padded tensor stored.
            share = ops.materialize(share)
        return share if step.result.pending else ops.cast(share, tensors.dtype(value))

    def _deliver(self, value: ir.Value) -> ir.Value:
        whole = Sharding.replicated(tensors.rank(value))
        if self._cost(value, whole) == 0:
            return self.local(value, whole)
        home = self._home(value).settled
        choices = [home] if self._is_lazy(value) else [s.settled for s in self._held(value, whole)]
        held = home if home in choices or not choices[-1].axes else choices[-1]
        share = self.local(value, held)
        for step in resharding.plan(held, whole):
            share = resharding.take_step(step, share, delivery=True)
        return share


@dataclass(frozen=True)
class _Filling:
    """Supplies a view's operand with its padding filled."""

    partitioner: _Partitioner
    fill: Number

    def local(self, value: ir.Value, sharding: Sharding, fill: Number | None = None) -> ir.Value:
        return self.partitioner.local(value, sharding, self.fill)

    def wish(self, value: ir.Value) -> Sharding | None:
        return self.partitioner.wish(value)

    def is_free(self, value: ir.Value) -> bool:
        return self.partitioner.is_free(value)


def _build(split: Split) -> ir.Value:
    return _BUILDERS.get(split.op.name, same_op)(split)


def _ops_between(result: ir.Value, operands: set[ir.Value]) -> list[ir.Operation]:
    """Those that compute a value from some others, operands first."""
    op = producer(result)
    if op is None or result in operands:
        return []
    operands.add(result)
    return [each for operand in op.operands for each in _ops_between(operand, operands)] + [op]
