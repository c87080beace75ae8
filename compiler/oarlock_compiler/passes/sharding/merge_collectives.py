from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_compiler.passes.sharding.shares import narrow
from oarlock_dialects import operations, ops, sizes, tensors
from oarlock_dialects.ops.collectives import COLLECTIVES, RECV, SEND
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of

_MERGEABLE = COLLECTIVES - {SEND, RECV}


@dataclass(frozen=True)
class MergeCollectives(Pass):
    """Makes one collective of several of a kind, if each is ready before any of them is needed.

    That costs a copy, so only small ones are merged, and the keys and values of a ring. In
    training, gradients are merged into buckets, each of which travels while the next is computed.
    """

    name = "merge-collectives"
    # Of each one's input, at the largest of the example sizes and 8.
    most_bytes: int = 1 << 16
    # In training. A gradient of more than a quarter of this travels alone, with no copy.
    bucket_bytes: int = 1 << 22
    # In training: each one more slows the kernel that joins them.
    most_members: int = 16

    def run(self, program: Program) -> None:
        if program.mesh():
            for function in program.entry_points():
                for batch in self._batches(
                    function, program.ranges(), Training.of(program) is not None
                ):
                    _merge(batch)
            clean_up(program)

    def _batches(self, function: ir.Operation, ranges: Ranges, trains: bool) -> list[_Batch]:
        batches: list[_Batch] = []
        latest: dict[Hashable, _Batch] = {}
        for op in operations.ops_in(operations.body(function)):
            needed = [b for b in latest.values() if not b.results.isdisjoint(op.operands)]
            for batch in needed:
                if _can_wait(op):
                    batch.results.update(op.results)
                    batch.waiting.append(op)
                else:
                    latest = {key: other for key, other in latest.items() if other is not batch}
            if op.name in _MERGEABLE and self._is_worth_merging(op, ranges, trains):
                key = (op.name, tensors.dtype(op.result), *operations.attributes_of(op).items())
                if key not in latest:
                    batches.append(latest.setdefault(key, _Batch()))
                latest[key].members.append(op)
                latest[key].results.add(op.result)
                if trains and self._is_full(latest[key], ranges):
                    del latest[key]
        return [batch for batch in batches if len(batch.members) > 1]

    def _is_worth_merging(self, op: ir.Operation, ranges: Ranges, trains: bool) -> bool:
        is_small = _sent(op, ranges) <= (self.bucket_bytes // 4 if trains else self.most_bytes)
        return len(op.operands) == 1 and (is_small or "cyclic" in op.attributes)

    def _is_full(self, batch: _Batch, ranges: Ranges) -> bool:
        size = sum(_sent(op, ranges) for op in batch.members)
        return size >= self.bucket_bytes or len(batch.members) >= self.most_members


def _sent(op: ir.Operation, ranges: Ranges) -> int:
    return ranges.typical(tensors.byte_count(op.operands[0]))


@dataclass(eq=False)
class _Batch:
    members: list[ir.Operation] = field(default_factory=list)
    # The views of their results, which move behind the merged collective.
    waiting: list[ir.Operation] = field(default_factory=list)
    results: set[ir.Value] = field(default_factory=set)


def _can_wait(op: ir.Operation) -> bool:
    is_view = kind_of(op) in (Kind.VIEW, Kind.PIECEWISE) and len(op.operands) == 1
    return is_view or op.name == "oar.update"


def _merge(batch: _Batch) -> None:
    last = batch.members[-1]
    # The axis that has a row for each device stays, on either side.
    sent = int(last.name in ("oar.reduce_scatter", "oar.all_to_all"))
    received = int(last.name in ("oar.all_gather", "oar.all_to_all"))
    counts = [sizes.product(tensors.shape(op.operands[0])[sent:]) for op in batch.members]
    with ir.InsertionPoint(last), last.location:
        rows = tensors.shape(last.operands[0])[:sent]
        parts = zip(batch.members, counts, strict=True)
        flat = ops.concat([ops.reshape(op.operands[0], [*rows, n]) for op, n in parts], sent)
        shape = [*tensors.shape(last.result)[:received], sizes.total(counts)]
        merged = operations.rebuild(last, [flat], shape)
        starts = itertools.accumulate([0, *counts[:-1]])
        for op, start, count in zip(batch.members, starts, counts, strict=True):
            own = narrow(merged, received, start, count)
            op.result.replace_all_uses_with(ops.reshape(own, tensors.shape(op.result)))
    for op in batch.waiting:
        if op.is_before_in_block(last):
            op.move_before(last)
