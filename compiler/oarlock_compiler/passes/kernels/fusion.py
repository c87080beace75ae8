"""Decides which ops share a kernel.

A kernel computes one value, its root, and any producers that it can compute on the way at no extra
cost. Walking from the last op to the first, each op knows every position at which its users will
read it, as an expression over their kernels' loops. It joins them or becomes a root itself.

A kernel that quantizes may do more, since it reads each row several times anyway: it reduces at two
depths, pads its last block, and stores values that it computes on the way, such as its scales.
Where kernels may have several results, any other stores the statistics that later ones need.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.passes.kernels.groups import MOST_OPS, Group
from oarlock_compiler.passes.kernels.loops import KernelLoops, enclosing
from oarlock_compiler.passes.kernels.recomputing import is_worth_recomputing
from oarlock_compiler.passes.placement import is_fallback, joins_any_kernel
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.attending import is_score_term, scores_shape, shares_kernel
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import RULES, Index, Kind, kind_of, reads_of
from oarlock_dialects.scopes import Scopes
from oarlock_dialects.sizes import Size

# Limits that keep a kernel's source, and the time to compile it, small.
_MOST_READS_OF_A_VIEW = 8
_MOST_NESTED_RESHAPES = 6


@dataclass(frozen=True)
class _Access:
    """One place where a kernel needs a value. With no index, it needs the value in memory."""

    index: Index | None
    # The loops around that place.
    scope: tuple[str, ...] = ()
    guards: tuple[Size, ...] = ()
    reshapes: int = field(default=0, compare=False)
    # In attention's mask or bias: the loops over the queries and the keys.
    scores: frozenset[str] | None = None

    @property
    def is_dense(self) -> bool:
        """Whether the value would take memory for each pair of a query and a key."""
        used = sizes.names_in(self.index or ())
        return self.scores is not None and len(used & self.scores) == 2


def find_groups(function: ir.Operation, ranges: Ranges, several_results: bool) -> list[Group]:
    """The kernels of a function of primitives, in an order in which they can run."""
    return _Fusion(function, ranges, several_results).groups[::-1]


class _Fusion:
    def __init__(self, function: ir.Operation, ranges: Ranges, several_results: bool) -> None:
        self.groups: list[Group] = []
        self._ranges = ranges
        self._accesses: dict[ir.Value, dict[Group, set[_Access]]] = defaultdict(dict)
        body = operations.ops_in(operations.body(function))
        self._scopes = Scopes(function)
        self._times = {op: time for time, op in enumerate(body)}
        self._statistics = _find_statistics(body) if several_results else set()
        self._epilogues = _find_epilogues(body)
        self._activations = _find_activations(body, self._epilogues)
        # The first op that needs each of these in memory, and is not part of a kernel.
        results = {v: op for op in body[::-1] if op.name not in RULES for v in op.operands}
        for op in reversed(body):
            if kind_of(op) in (None, Kind.STORED):
                continue
            accesses = self._accesses.pop(op.result, {})
            if self.groups and shares_kernel(op, self.groups[-1].ops):
                self.groups[-1].side_results.append(op.result)
                self.groups[-1].ops.append(op)
                continue
            if op.result in results or (accesses and not self._can_join(op, accesses)):
                if group := self._find_host(op, accesses, results):
                    group.side_results.append(op.result)
                    accesses = {group: accesses[group]}
                else:
                    group = Group(KernelLoops(ranges, tensors.shape(op.result)), len(self.groups))
                    self.groups.append(group)
                    accesses = {group: {_Access(group.loops.index, group.loops.parallel)}}
            for group, places in accesses.items():
                self._join(op, group, places)

    def _find_host(
        self,
        op: ir.Operation,
        accesses: dict[Group, set[_Access]],
        results: dict[ir.Value, ir.Operation],
    ) -> Group | None:
        """The kernel that is first to need a value, if it can store it for the rest."""
        if not accesses or op.result in self._epilogues:
            return None
        host = max(accesses, key=lambda group: group.number)
        is_on_the_way = host.quantizes and kind_of(op) == Kind.ELEMENTWISE
        if host.has_contraction or not (is_on_the_way or op.result in self._statistics):
            return None
        if op.result in results and results[op.result].is_before_in_block(host.ops[0]):
            return None
        if self._scopes.of(op) != self._scopes.of(host.ops[0]):
            return None
        places = accesses[host]
        is_whole = any(
            place.index and not place.guards and host.loops.covers(place.index, op.result)
            for place in places
        )
        return host if is_whole and self._can_join(op, {host: places}) else None

    def _can_join(self, op: ir.Operation, accesses: dict[Group, set[_Access]]) -> bool:
        kind = kind_of(op)
        everywhere = [place for places in accesses.values() for place in places]
        is_dense = any(place.is_dense for place in everywhere)
        is_free = kind == Kind.GENERATED or _only_widens(op) or (is_dense and _is_recomputable(op))
        if (
            (is_free or kind in (Kind.VIEW, Kind.PIECEWISE))
            and op.operands
            and (
                any(len(places) > _MOST_READS_OF_A_VIEW for places in accesses.values())
                or any(place.reshapes > _MOST_NESTED_RESHAPES for place in everywhere)
                or any(len(group.ops) > 2 * MOST_OPS for group in accesses)
            )
        ):
            return False
        if kind == Kind.VIEW:
            return True
        if not all(_may_share_a_device(op, group, is_free) for group in accesses):
            return False
        if kind in (Kind.SEQUENTIAL, Kind.ATTENTION, Kind.BARRIER) or any(
            p.index is None for p in everywhere
        ):
            return False
        if is_free:
            return True
        if any(place.scores is not None for place in everywhere):
            return False
        if len(accesses) > 1 and not is_worth_recomputing(op, len(accesses), self._times):
            return False
        return all(self._fits(op, group, places) for group, places in accesses.items())

    def _fits(self, op: ir.Operation, group: Group, places: set[_Access]) -> bool:
        if len(group.ops) >= MOST_OPS:
            return False
        if not (_is_border(op, group, places) or self._is_computed_once(op, group, places)):
            return False
        if group.quantizes and op.result in self._activations and len(places) > 1:
            # An epilogue computes it once, where this kernel would in each of its passes.
            return False
        place, *others = places
        if kind_of(op) == Kind.REDUCTION:
            return not others and _can_take_reduction(group, place)
        if op.result in self._epilogues:
            return not others and _can_take_contraction(group, place, op.result)
        return True

    def _is_computed_once(self, op: ir.Operation, group: Group, places: set[_Access]) -> bool:
        """At most once for each element, in each pass that the kernel makes over its data."""
        count = self._ranges.typical(tensors.element_count(op.result))
        evaluations: dict[tuple[str, ...], int] = defaultdict(int)
        for place in places:
            steps = self._ranges.typical(sizes.product(group.loops.extents(place.scope)))
            is_padded = group.quantizes and place.guards and steps < 2 * count
            evaluations[place.scope] += min(steps, count) if is_padded else steps
        # An op that can fail is computed whole, so that no bad value goes unreported.
        fewest = count if RULES[op.name].check(op) else 0
        return all(fewest <= evaluated <= count for evaluated in evaluations.values())

    def _join(self, op: ir.Operation, group: Group, places: set[_Access]) -> None:
        group.ops.append(op)
        kind = kind_of(op)
        group.has_contraction |= kind == Kind.CONTRACTION
        group.quantizes |= _makes_codes(op)
        for place in places:
            if kind == Kind.REDUCTION:
                group.reduction_scopes.add(place.scope)
            for operand, access in zip(
                op.operands, _operand_accesses(op, group, place), strict=True
            ):
                known = self._accesses[operand].setdefault(group, set())
                known -= {old for old in known if old == access and old.reshapes < access.reshapes}
                known.add(access)
                index = None if access.guards else access.index
                group.indices.setdefault(operand, set()).add(index)


def _may_share_a_device(op: ir.Operation, group: Group, is_free: bool) -> bool:
    on_host = is_fallback(group.ops[0])
    return is_fallback(op) == on_host or joins_any_kernel(op) or (is_free and on_host)


def _is_recomputable(op: ir.Operation) -> bool:
    return kind_of(op) in (Kind.ELEMENTWISE, Kind.PIECEWISE) and not RULES[op.name].check(op)


def _is_border(op: ir.Operation, group: Group, places: set[_Access]) -> bool:
    """Padding that a reduction's windows meet in whole rows. A test is cheaper than a copy."""
    if op.name != "oar.pad" or any(attribute(op, "interior")):
        return False
    keeps_rows = all(attribute(op, side)[-1] == 0 for side in ("low", "high"))
    is_reduced = all(set(place.scope) - set(group.loops.parallel) for place in places)
    return keeps_rows and is_reduced and not operations.producer(op.operands[0], "oar.transpose")


def _makes_codes(op: ir.Operation) -> bool:
    if op.name != "oar.cast" or tensors.dtype(op.operands[0]) != dtypes.F32:
        return False
    return tensors.dtype(op.result).itemsize == 1 and tensors.dtype(op.result) != dtypes.BOOL


def _only_widens(op: ir.Operation) -> bool:
    """Reading a narrow float is cheaper than reading a wide copy of it, however often."""
    return (
        op.name == "oar.cast"
        and dtypes.is_narrow_float(tensors.dtype(op.operands[0]))
        and tensors.dtype(op.result) == dtypes.F32
    )


def _operand_accesses(op: ir.Operation, group: Group, place: _Access) -> list[_Access]:
    kind, count = kind_of(op), len(op.operands)
    reshapes = place.reshapes + (op.name == "oar.reshape")
    reads_memory = kind in (Kind.CONTRACTION, Kind.SEQUENTIAL) or op.name == "oar.unpack"
    if place.index is None or reads_memory or kind == Kind.GENERATED:
        return [_Access(None, reshapes=reshapes)] * count
    if kind == Kind.ATTENTION:
        names = [group.loops.variable(size) for size in scores_shape(op)]
        score = _Access(
            tuple(map(sizes.dimension, names)), tuple(names), scores=frozenset(names[-2:])
        )
        return [score if is_score_term(op, n) else _Access(None) for n in range(count)]
    if kind == Kind.GATHER:
        return [_Access(None)] + [place] * (count - 1)
    if kind == Kind.ELEMENTWISE:
        return [place] * count
    reads = reads_of(op, place.index, group.loops)
    scope = place.scope + group.loops.take_reductions()
    guards = () if kind == Kind.REDUCTION else place.guards
    return [
        _Access(
            read.index,
            enclosing(scope, read.index + read.guards),
            group.loops.bearing_on(read.index, guards + read.guards)
            if group.quantizes
            else guards + read.guards,
            0 if kind == Kind.REDUCTION else reshapes,
            place.scores,
        )
        for read in reads
    ]


def _can_take_reduction(group: Group, place: _Access) -> bool:
    parallel = group.loops.parallel
    if place.guards or group.has_contraction or place.scope != parallel[: len(place.scope)]:
        return False
    # With no loop around it, a reduction would leave all of the kernel to one thread.
    depths = len(group.reduction_scopes | {place.scope})
    return depths <= 1 + group.quantizes and bool(place.scope or not parallel)


def _can_take_contraction(group: Group, place: _Access, value: ir.Value) -> bool:
    """The kernel's innermost loop must run over the contraction's columns."""
    loops = group.loops
    if place.guards or group.has_contraction or group.reduction_scopes or group.side_results:
        return False
    if not place.index or not loops.parallel or place.scope != loops.parallel:
        return False
    column = loops.parallel[-1]
    return (
        place.index[-1] == sizes.dimension(column)
        and loops.extents([column]) == [tensors.shape(value)[-1]]
        and column not in sizes.names_in(place.index[:-1])
    )


def _find_epilogues(body: list[ir.Operation]) -> set[ir.Value]:
    """Contractions, and the elementwise ops that alone use them.

    These stay with the contraction, and do not join a later kernel that could not take it too.
    """
    epilogues: set[ir.Value] = set()
    for op in body:
        kind = kind_of(op)
        follows = (
            kind == Kind.ELEMENTWISE
            and not _only_widens(op)
            and any(
                operand in epilogues
                and len(operations.users(operand)) == 1
                and is_fallback(operand.owner) == is_fallback(op)
                for operand in op.operands
            )
        )
        if follows or kind == Kind.CONTRACTION:
            epilogues.add(op.result)
    return epilogues


def _find_statistics(body: list[ir.Operation]) -> set[ir.Value]:
    """Reductions, and functions of nothing else, such as a norm's mean."""
    found: set[ir.Value] = set()
    for op in body:
        varying = [v for v in op.operands if kind_of(operations.producer(v)) != Kind.GENERATED]
        is_function = kind_of(op) == Kind.ELEMENTWISE and varying and found.issuperset(varying)
        if is_function or kind_of(op) == Kind.REDUCTION:
            found.add(op.result)
    return found


def _find_activations(body: list[ir.Operation], epilogues: set[ir.Value]) -> set[ir.Value]:
    """The epilogues, and functions of nothing else. Some, like GELU, use their argument twice."""
    found = set(epilogues)
    for op in body:
        varying = [value for value in op.operands if not operations.producer(value, "oar.full")]
        is_function = kind_of(op) == Kind.ELEMENTWISE and not _only_widens(op)
        if is_function and varying and found.issuperset(varying):
            found.add(op.result)
    return found
