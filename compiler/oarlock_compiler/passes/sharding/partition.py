from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import explain, remark
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_compiler.passes.sharding import assignments, resharding, split_state
from oarlock_compiler.passes.sharding.causes import Causes
from oarlock_compiler.passes.sharding.cut_blocks import in_smaller_blocks
from oarlock_compiler.passes.sharding.local_experts import route_rows
from oarlock_compiler.passes.sharding.local_ops import Split
from oarlock_compiler.passes.sharding.projection import Assignment, cut_blocks, find_signature
from oarlock_compiler.passes.sharding.provenance import is_trained
from oarlock_compiler.passes.sharding.supply import Supply, build
from oarlock_dialects import layouts, operations, ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import producer
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program, finish_function
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Signature

# On a module whose functions are one device's.
PARTITIONED = "oar.partitioned"
_UNALIGNED = (
    "a dynamic size may put the end of a share inside a block, so the devices gather magnitudes "
    "and scale each term alone, which is slow; compile for fixed sizes"
)


@dataclass(frozen=True)
class Partition(Pass):
    """Turns a graph with shardings into the one program that every device runs, with collectives.

    Each op is split in the way that moves the fewest bytes, but a weight stays where it is. A value
    is resharded only when a user needs that, from the nearest sharding that it has by then, and
    behind any views. Masks and positions are computed again instead. Inputs, outputs and buffers
    stay whole; weights, trained state and caches become shares.
    """

    name = "partition"

    def run(self, program: Program) -> None:
        if not program.mesh():
            return
        if program.get(PARTITIONED):
            raise CompileError("the module is partitioned already")
        causes = Causes(program.main())
        for function in program.entry_points():
            partitioner = _Partitioner(function, program)
            partitioner.run()
            split_state.record(program, partitioner.split_states)
        route_rows(program)
        program.set(PARTITIONED, True)
        rewrite(program, *SIMPLIFICATIONS)
        explain(program, self.name, causes.of_collectives())


class _Partitioner:
    def __init__(self, function: ir.Operation, program: Program) -> None:
        self._function, self._program, self._mesh = function, program, program.mesh()
        self._supply = Supply(function, self._mesh, program.ranges())
        self._has_remarked = False
        self.split_states: dict[str, dict[str, Any]] = {}
        self._global_ops = operations.ops_in(operations.body(function))
        # For each op that was rewritten, the global ops that now stand before it.
        self._rewritten: dict[ir.Operation, list[ir.Operation]] = {}

    def run(self) -> None:
        *body, end = self._global_ops
        for op in body:
            with ir.InsertionPoint(op), op.location:
                self._visit(op)
        with ir.InsertionPoint(end), end.location:
            outputs = [self._supply.deliver(value) for value in end.operands]
        end.erase()
        finish_function(self._function, outputs)
        global_ops = [each for op in body for each in (*self._rewritten.get(op, ()), op)]
        for op in reversed(global_ops):
            if op.results and not operations.is_used(op.result):
                op.erase()

    def _visit(self, op: ir.Operation, may_rewrite: bool = True) -> None:
        if op.name == "oar.update":
            self._update(op)
        elif is_trained(op):
            self._state(op)
        elif op.name == "oar.append":
            self._append(op)
        elif op.name == "oar.shard":
            self._constrain(op)
        elif not (self._supply.is_lazy(op.result) or self._supply.is_whole(op.result)):
            found = find_signature(op)
            if found is None or kind_of(op) == Kind.ATTENTION:
                raise CompileError(f"{operations.where(op)} cannot be partitioned")
            chosen = self._choose(op, found)
            plain = assignments.needing_no_rewrite(found, chosen)
            if may_rewrite and plain != chosen:
                self._rewrite(op, found, chosen)
            else:
                split = self._split(op, found, plain)
                self._supply.built[op.result] = {self._yield_of(split): build(split)}

    def _state(self, op: ir.Operation) -> None:
        home, share = self._supply.home(op.result), op.result
        if home.axes:
            share = split_state.share_of_state(op, home)
            self.split_states[operations.attribute(op, "name")] = split_state.describe(op, home)
        self._supply.built[op.result] = {home: share}

    def _update(self, op: ir.Operation) -> None:
        target, value = op.operands
        sharding = Sharding.replicated(tensors.rank(value))
        if is_trained(producer(target)):
            sharding = self._supply.home(target)
            op.operands[0] = self._supply.built[target][sharding]
        op.operands[1] = self._supply.local(value, sharding)

    def _append(self, op: ir.Operation) -> None:
        cache, rows = op.operands
        sharding = self._supply.home(op.result).settled.with_layout(0, ())
        share = self._supply.local(rows, sharding)
        shape = sharding.local_shape(tensors.shape(op.result))
        # A cache may have only one user.
        op.operands[0] = rows
        cache.set_type(tensors.tensor_type(shape, tensors.dtype(cache)))
        self._supply.built[op.result] = {sharding: ops.append(cache, share)}

    def _constrain(self, op: ir.Operation) -> None:
        (value,), home = op.operands, self._supply.home(op.result)
        earlier, users = self._supply.built.get(value, {}), operations.users(op.result)
        is_pending = bool(earlier) and all(sharding.pending for sharding in earlier)
        is_only_sliced = [user.name for user in users] == [op.name] and all(
            step.kind == "slice"
            for step in resharding.plan(home, self._supply.home(users[0].result))
        )
        if is_pending and is_only_sliced and len(operations.users(value)) == 1:
            # An all-reduce and then a slice are one reduce-scatter.
            self._supply.built[op.result] = earlier
        else:
            self._supply.built[op.result] = {home: self._supply.local(value, home)}

    def _split(self, op: ir.Operation, found: Signature, assignment: Assignment) -> Split:
        home = self._supply.home(op.result)
        used = {axis for layout in assignment.values() for axis in layouts.axes_of(layout)}
        if home.pending and home.combiner == "sum" and RULES[op.name].is_linear(op):
            terms = [
                n for n, v in enumerate(op.operands) if self._supply.home(v).pending == home.pending
            ]
            is_reduced = bool(assignments.pending_of(assignment, self._mesh)[0])
            if len(terms) == 1 and not is_reduced and used.isdisjoint(home.pending):
                return Split(op, found, assignment, self._supply, home.pending, only_term=terms[0])
        stays_pending = RULES[op.name].is_additive and home.combiner == "sum"
        pending = home.pending if stays_pending and used.isdisjoint(home.pending) else ()
        return Split(op, found, assignment, self._supply, pending)

    def _yield_of(self, split: Split) -> Sharding:
        pending, combiner = assignments.pending_of(split.assignment, self._mesh)
        return (
            Sharding(split.sharding(-1).dimensions, pending, combiner)
            if pending
            else split.sharding(-1)
        )

    def _choose(self, op: ir.Operation, found: Signature) -> Assignment:
        wishes = [self._supply.wish(value) for value in (*op.operands, op.result)]
        reads_weights = has_factors(op) or kind_of(op) == Kind.GATHER
        weights = [n for n, v in enumerate(op.operands) if self._supply.provenance.is_weight(v)]
        options = assignments.candidates(found, wishes, weights if reads_weights else ())

        def cost(assignment: Assignment) -> float:
            split = self._split(op, found, assignment)
            wanted = [(value, split.sharding(n)) for n, value in enumerate(op.operands)]
            # The scores of a ring have one axis twice, and are functions of a position.
            total = sum(
                self._supply.cost(v, s) for v, s in wanted if len(set(s.axes)) == len(s.axes)
            )
            made = self._yield_of(split)
            return total + self._supply.traffic(op.result, made, wishes[-1] or made.settled)

        return min(options, key=cost) if options[1:] else options[0]

    def _rewrite(self, op: ir.Operation, found: Signature, assignment: Assignment) -> None:
        decompose, cut = RULES[op.name].decompose, cut_blocks(found, assignment)
        if not self._has_remarked and any(not isinstance(each.factor.size, int) for each in cut):
            remark(self._program, Partition.name, op, _UNALIGNED)
            self._has_remarked = True
        new = in_smaller_blocks(op, found, assignment) if cut else decompose and decompose(op)
        assert new is not None
        added = _ops_between(new, set(op.operands))
        if op.result in self._supply.homes:
            self._supply.homes[new] = self._supply.homes[op.result]
        op.result.replace_all_uses_with(new)
        self._rewritten[op] = added
        for each in added:
            self._supply.provenance.add(each)
            with ir.InsertionPoint(each):
                self._visit(each, may_rewrite=False)


def _ops_between(result: ir.Value, operands: set[ir.Value]) -> list[ir.Operation]:
    """Those that compute a value from some others, operands first."""
    op = producer(result)
    if op is None or result in operands:
        return []
    operands.add(result)
    return [each for operand in op.operands for each in _ops_between(operand, operands)] + [op]
