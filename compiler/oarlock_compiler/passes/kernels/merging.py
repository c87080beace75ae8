"""Merges groups that walk the same elements in the same order into kernels with several results.

One must read the other's result, or both the same operand, element for element. An optimizer's
update is then one kernel, and a matmul stores both an activation and its argument. The later group
runs as early as the first if its operands are ready by then, or else the first waits for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.kernels.groups import MOST_OPS, Group
from oarlock_compiler.passes.placement import is_fallback
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.scopes import Scopes
from oarlock_dialects.sizes import Size

_MOST_RESULTS = 6
# Of the kernels that read one value, only the nearest few are tried.
_MOST_READERS = 4
_OWN_KERNELS = (Kind.SEQUENTIAL, Kind.ATTENTION, Kind.BARRIER)


@dataclass(eq=False)
class Cluster:
    """One launch."""

    ops: list[ir.Operation]
    # The loops run over the last.
    results: list[ir.Value]
    # It runs just before this op.
    anchor: ir.Operation

    @staticmethod
    def of(group: Group) -> Cluster:
        return Cluster(group.ops, [*group.side_results[::-1], group.ops[0].result], group.ops[0])


def merge_groups(function: ir.Operation, groups: Sequence[Group]) -> list[Cluster]:
    """Both are in an order in which they can run."""
    return _Merging(function, groups).clusters()


class _Merging:
    def __init__(self, function: ir.Operation, groups: Sequence[Group]) -> None:
        body = operations.ops_in(operations.body(function))
        self._scopes = Scopes(function)
        self._times = {op: time for time, op in enumerate(body)}
        # When something other than a kernel first needs a value. Updates wait for the call's end.
        self._deadlines: dict[ir.Value, int] = {}
        for op in (op for op in reversed(body) if op.name not in RULES):
            time = len(body) if op.name == "oar.update" else self._times[op]
            self._deadlines |= {v: min(time, self._deadlines.get(v, time)) for v in op.operands}

        # Each cluster's operands, and whether it reads each in step with its results.
        self._operands: dict[Cluster, dict[ir.Value, bool]] = {}
        self._makers: dict[ir.Value, Cluster] = {}
        self._readers: dict[ir.Value, dict[Cluster, None]] = defaultdict(dict)
        waiting = []
        for group in groups:
            cluster, is_plain = Cluster.of(group), _is_plain(group)
            own = {op.result for op in group.ops}
            operands = [value for value in group.indices if value not in own]
            self._operands[cluster] = {v: is_plain and group.reads_in_step(v) for v in operands}
            self._makers |= dict.fromkeys(cluster.results, cluster)
            for value in operands:
                self._readers[value][cluster] = None
            waiting += [cluster] * is_plain

        self._open: set[Cluster] = set()
        self._in_step: dict[ir.Value, list[Cluster]] = defaultdict(list)
        # From the last, so that an update is whole before a part of it could join its gradient.
        for cluster in reversed(waiting):
            self._place(cluster)

    def clusters(self) -> list[Cluster]:
        return sorted(self._operands, key=self._time)

    def _time(self, cluster: Cluster) -> int:
        return self._times[cluster.anchor]

    def _place(self, cluster: Cluster) -> None:
        shared = [value for value, in_step in self._operands[cluster].items() if in_step]
        for values in (list(cluster.results), shared):
            others = {c for value in values for c in self._in_step[value][-_MOST_READERS:]}
            for other in sorted(others, key=self._time):
                if other in self._open and (anchor := self._meeting_place(cluster, other)):
                    self._absorb(cluster, other, anchor)
        self._open.add(cluster)
        for value, in_step in self._operands[cluster].items():
            if in_step:
                self._in_step[value] = [c for c in self._in_step[value] if c in self._open]
                self._in_step[value].append(cluster)

    def _meeting_place(self, *pair: Cluster) -> ir.Operation | None:
        first, second = sorted(pair, key=self._time)
        ops = {*first.ops, *second.ops}
        operands = self._operands[second]
        if (
            len(ops) > 2 * MOST_OPS
            or sum(kind_of(op) == Kind.CONTRACTION for op in ops) > 1
            or self._scopes.of(first.anchor) != self._scopes.of(second.anchor)
            or not _share_loops([*first.results, *second.results])
            or not all(operands.get(value, True) for value in first.results)
            or len(self._results_of(first, second)) > _MOST_RESULTS
        ):
            return None
        outside = (value for value in operands if value not in first.results)
        if all(self._ready_time(value) < self._time(first) for value in outside):
            return first.anchor
        needed = [self._deadlines[value] for value in first.results if value in self._deadlines]
        needed += [self._time(c) for v in first.results for c in self._readers[v] if c != second]
        return second.anchor if all(time > self._time(second) for time in needed) else None

    def _ready_time(self, value: ir.Value) -> int:
        if value in self._makers:
            return self._time(self._makers[value])
        op = operations.producer(value)
        return -1 if op is None or kind_of(op) == Kind.STORED else self._times[op]

    def _results_of(self, first: Cluster, second: Cluster) -> list[ir.Value]:
        """Those that something else needs. The one with the most axes is last."""
        needed = [
            value
            for value in (*first.results, *second.results)
            if value in self._deadlines or self._readers[value].keys() - {first, second}
        ]
        return sorted(needed, key=lambda value: len(_long_sizes(value)))

    def _absorb(self, cluster: Cluster, other: Cluster, anchor: ir.Operation) -> None:
        first, second = sorted((other, cluster), key=self._time)
        made = [*first.results, *second.results]
        cluster.results = self._results_of(first, second)
        cluster.ops, cluster.anchor = list(dict.fromkeys([*second.ops, *first.ops])), anchor
        self._open.remove(other)
        operands = self._operands[cluster]
        for value, in_step in self._operands.pop(other).items():
            operands[value] = in_step and operands.get(value, True)
            del self._readers[value][other]
            self._readers[value][cluster] = None
        for value in made:
            self._makers[value] = cluster
            self._readers[value].pop(cluster, None)
            operands.pop(value, None)


def _is_plain(group: Group) -> bool:
    """Elementwise work, perhaps on a contraction's sums, that is more than a copy."""
    kinds = {kind_of(op) for op in group.ops}
    return (
        not (group.reduction_scopes or group.side_results or group.quantizes)
        and not is_fallback(group.ops[0])
        and kinds.isdisjoint(_OWN_KERNELS)
        and kinds != {Kind.VIEW}
    )


def _long_sizes(value: ir.Value) -> tuple[Size, ...]:
    return tuple(size for size in tensors.shape(value) if size != 1)


def _share_loops(values: Sequence[ir.Value]) -> bool:
    """Whether they have one shape, except that some may have all of their rows on one axis."""
    shapes = set(map(_long_sizes, values))
    matrices = {(sizes.product(shape[:-1]), shape[-1:]) for shape in shapes}
    return len(matrices) == 1 and sum(len(shape) > 2 for shape in shapes) <= 1
