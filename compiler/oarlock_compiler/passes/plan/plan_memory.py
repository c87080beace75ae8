from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.storage import (
    ALIGNMENT,
    DEFAULT_ALIGNMENT,
    Group,
    Storage,
    writes_results,
)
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
    """

    name = "plan-memory"
    # What a kernel assumes of each of its buffers.
    alignment: int = DEFAULT_ALIGNMENT

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            self._plan(function, program.ranges())

    def _plan(self, function: ir.Operation, ranges: Ranges) -> None:
        if self.alignment != DEFAULT_ALIGNMENT:
            function.attributes[ALIGNMENT] = operations.to_attribute(self.alignment)
        storage, unit = Storage(function), max(self.alignment, _CACHE_LINE)
        lives = storage.arena_lives()
        offsets: dict[Group, Size] = {}
        for on_host in (True, False):
            groups = [group for group in lives if is_fallback(group.values[0].owner) == on_host]
            counts = (tensors.byte_count(group.values[0]) for group in groups)
            padded = [sizes.ceil_div(count, unit) * unit for count in counts]
            places, arena = _lay_out(padded, [lives[group] for group in groups], ranges)
            offsets |= dict(zip(groups, places, strict=True))
        for op in filter(writes_results, storage.ops):
            groups = [storage.group(result) for result in op.results]
            if not offsets.keys().isdisjoint(groups):
                places = [offsets.get(group, 0) for group in groups]
                op.attributes["offsets"] = tensors.sizes_attribute(places)
        function.attributes["oar.arena"] = tensors.sizes_attribute([arena])


def _lay_out(
    blocks: Sequence[Size], lives: Sequence[tuple[int, int]], ranges: Ranges
) -> tuple[list[Size], Size]:
    """Each block's offset, and the end of them all."""
    if not blocks:
        return [], 0
    firsts, lasts = np.array(lives, np.int64).T

    def rivals(block: int) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = (firsts <= lasts[block]) & (lasts >= firsts[block])
        return found

    # Never empty, so that rivals always have distinct example offsets.
    examples = [max(ranges.example(size), 1) for size in blocks]
    if sum(examples) >> 63:
        raise OverflowError("the intermediate results need more bytes than 64 bits can count")
    lengths, starts = np.array(examples, np.int64), np.full(len(blocks), -1, np.int64)
    for block in np.argsort(-lengths, kind="stable"):
        placed = rivals(block) & (starts >= 0)
        starts[block] = _lowest_gap(starts[placed], lengths[placed], lengths[block])

    # An upper bound of several sizes is taken term by term, since nested maxima grow fast.
    terms, coefficients = _as_vectors(blocks, ranges)
    offsets = np.zeros_like(coefficients)
    for block in np.argsort(starts, kind="stable"):
        if (below := rivals(block) & (starts < starts[block])).any():
            offsets[block] = (offsets[below] + coefficients[below]).max(axis=0)

    def size_of(row: _Integers) -> Size:
        return sizes.total(n * term for n, term in zip(row.tolist(), terms, strict=True) if n)

    return list(map(size_of, offsets)), size_of((offsets + coefficients).max(axis=0))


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
