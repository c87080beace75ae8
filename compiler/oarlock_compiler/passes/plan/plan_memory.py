from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.budget.holdings import planned_functions
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.storage import (
    ALIGNMENT,
    DEFAULT_ALIGNMENT,
    Group,
    Storage,
    writes_results,
)
from oarlock_compiler.passes.sharding.auto.goal import Evaluate, calls_of
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

_CACHE_LINE = 64
_Integers = NDArray[np.int64]


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Places the results of steps in one arena, but for outputs, caches and updates in place.

    Results share memory when their lives do not overlap. The order of the blocks is chosen at the
    example sizes, largest first; the offsets are sizes that keep that order for every call. The
    function's `oar.arena` is the arena's size. What falls back to the CPU has an arena of its own.
    In a training step the order is chosen at the planned sizes, where the offsets are then exact.
    """

    name = "plan-memory"
    # What a kernel assumes of each of its buffers.
    alignment: int = DEFAULT_ALIGNMENT

    def run(self, program: Program) -> None:
        planned = calls_of(program)[0].evaluate if Training.of(program) else None
        for function in planned_functions(program):
            self._plan(function, program.ranges(), planned)

    def arena_bytes(self, function: ir.Operation, planned: Evaluate) -> int:
        """What the device's arena will take at most, at the planned sizes."""
        lives = self._storage(function).arena_lives()
        groups = [group for group in lives if not is_fallback(group.values[0].owner)]
        counts = [planned(tensors.byte_count(group.values[0])) for group in groups]
        lengths = [max(-(-count // self._unit), 1) * self._unit for count in counts]
        starts = _tightest(lengths, _Rivals([lives[group] for group in groups]))
        return int((starts + lengths).max(initial=0))

    @property
    def _unit(self) -> int:
        return max(self.alignment, _CACHE_LINE)

    def _storage(self, function: ir.Operation) -> Storage:
        if self.alignment != DEFAULT_ALIGNMENT:
            function.attributes[ALIGNMENT] = operations.to_attribute(self.alignment)
        return Storage(function)

    def _plan(self, function: ir.Operation, ranges: Ranges, planned: Evaluate | None) -> None:
        storage, unit = self._storage(function), self._unit
        lives = storage.arena_lives()
        offsets: dict[Group, Size] = {}
        for on_host in (True, False):
            groups = [group for group in lives if is_fallback(group.values[0].owner) == on_host]
            counts = (tensors.byte_count(group.values[0]) for group in groups)
            padded = [sizes.ceil_div(count, unit) * unit for count in counts]
            rivals = _Rivals([lives[group] for group in groups])
            if planned is None:
                places, arena = _lay_out(padded, rivals, ranges)
            else:
                places, arena = _lay_out_exactly(padded, rivals, ranges, planned, unit)
            offsets |= dict(zip(groups, places, strict=True))
        for op in filter(writes_results, storage.ops):
            groups = [storage.group(result) for result in op.results]
            if not offsets.keys().isdisjoint(groups):
                places = [offsets.get(group, 0) for group in groups]
                op.attributes["offsets"] = tensors.sizes_attribute(places)
        function.attributes["oar.arena"] = tensors.sizes_attribute([arena])


class _Rivals:
    """For a block, which blocks are needed at some time when it is."""

    def __init__(self, lives: Sequence[tuple[int, int]]) -> None:
        self.firsts, self.lasts = np.array(lives, np.int64).reshape(-1, 2).T

    def __call__(self, block: int) -> NDArray[np.bool_]:
        firsts, lasts = self.firsts, self.lasts
        found: NDArray[np.bool_] = (firsts <= lasts[block]) & (lasts >= firsts[block])
        return found


def _lay_out(blocks: Sequence[Size], rivals: _Rivals, ranges: Ranges) -> tuple[list[Size], Size]:
    """Each block's offset, and the end of them all."""
    if not blocks:
        return [], 0
    # Never empty, so that rivals always have distinct example offsets.
    lengths = _checked([max(ranges.example(size), 1) for size in blocks])
    starts = _first_fit(lengths, rivals, np.argsort(-lengths, kind="stable"))
    *offsets, end = _stack(*_as_vectors(blocks, ranges), starts, rivals)
    return offsets, end


def _lay_out_exactly(
    blocks: Sequence[Size], rivals: _Rivals, ranges: Ranges, planned: Evaluate, unit: int
) -> tuple[list[Size], Size]:
    """Term by term, a block of a fixed size never takes the room of one that grows.

    So a second layout starts from the planned offsets, and adds what the blocks have grown by.
    Both keep the blocks in one order, and then so does the lesser of each two offsets.
    """
    if not blocks:
        return [], 0
    lengths = [max(planned(size), unit) for size in blocks]
    starts = _tightest(lengths, rivals)
    terms, coefficients = _as_vectors(blocks, ranges)
    changes = [sizes.maximum(sign * (t - planned(t)), 0) for sign in (1, -1) for t in terms]
    growths = _stack(changes, np.hstack([coefficients, -coefficients]).clip(0), starts, rivals)
    exact = [*starts.tolist(), int((starts + lengths).max())]
    layouts = zip(_stack(terms, coefficients, starts, rivals), exact, growths, strict=True)
    *offsets, end = (sizes.minimum(bound, start + growth) for bound, start, growth in layouts)
    return offsets, end


def _checked(lengths: Sequence[int]) -> _Integers:
    if sum(lengths) >> 63:
        raise OverflowError("the intermediate results need more bytes than 64 bits can count")
    return np.array(lengths, np.int64)


def _tightest(counts: Sequence[int], rivals: _Rivals) -> _Integers:
    """The best of a few orders in which to place the blocks."""
    lengths, spans = _checked(counts), rivals.lasts - rivals.firsts + 1
    merits = (lengths, lengths * spans.astype(float), spans)
    layouts = (_first_fit(lengths, rivals, np.argsort(-merit, kind="stable")) for merit in merits)
    return min(layouts, key=lambda starts: int((starts + lengths).max(initial=0)))


def _first_fit(lengths: _Integers, rivals: _Rivals, order: _Integers) -> _Integers:
    starts = np.full(len(lengths), -1, np.int64)
    for block in order:
        placed = rivals(block) & (starts >= 0)
        starts[block] = _lowest_gap(starts[placed], lengths[placed], lengths[block])
    return starts


def _stack(
    terms: Sequence[Size], coefficients: _Integers, starts: _Integers, rivals: _Rivals
) -> list[Size]:
    """Offsets in the order of `starts`, and then their end.

    An upper bound of several sizes is taken term by term, since nested maxima grow fast.
    """
    offsets = np.zeros_like(coefficients)
    for block in np.argsort(starts, kind="stable"):
        if (below := rivals(block) & (starts < starts[block])).any():
            offsets[block] = (offsets[below] + coefficients[below]).max(axis=0)

    def size_of(row: _Integers) -> Size:
        return sizes.total(n * term for n, term in zip(row.tolist(), terms, strict=True) if n)

    return list(map(size_of, (*offsets, (offsets + coefficients).max(axis=0))))


def _lowest_gap(starts: _Integers, lengths: _Integers, wanted: int) -> int:
    order = np.argsort(starts)
    # Each candidate is the end of all the blocks before one.
    candidates = np.concatenate([[0], np.maximum.accumulate((starts + lengths)[order])])
    fits = np.append(candidates[:-1] + wanted <= starts[order], True)
    return int(candidates[fits.argmax()])


def _as_vectors(blocks: Sequence[Size], ranges: Ranges) -> tuple[list[Size], _Integers]:
    """Terms that are never negative, and for each size its coefficient of each."""
    found = {size: dict(_terms(size, ranges)) for size in dict.fromkeys(blocks)}
    terms = list(dict.fromkeys(term for parts in found.values() for term in parts))
    rows = {size: [parts.get(term, 0) for term in terms] for size, parts in found.items()}
    return terms, np.array([rows[size] for size in blocks], np.int64)


def _terms(size: Size, ranges: Ranges) -> Iterator[tuple[Size, int]]:
    parts = [(sizes.from_term((1, factors)), number) for number, factors in sizes.terms(size)]
    yield from parts if all(ranges.at_most(0, term) for term, _ in parts) else [(size, 1)]
