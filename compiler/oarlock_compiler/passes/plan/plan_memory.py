from __future__ import annotations

import functools
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.placement import is_fallback
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Atom, Size

_CACHE_LINE = 64
_ALIGNMENT = "oar.alignment"


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Places the results of launches and collectives in one arena, but for outputs and caches.

    Results share memory when their lives do not overlap. The order of the blocks is chosen at the
    example sizes, largest first; the offsets are sizes that keep that order for every call. The
    function's `oar.arena` is the arena's size. What falls back to the CPU has an arena of its own.
    """

    name = "plan-memory"
    # What a kernel assumes of each of its buffers.
    alignment: int = 16

    def run(self, program: Program) -> None:
        for function in program.entry_points():
            self._plan(function, program.ranges())

    def _plan(self, function: ir.Operation, ranges: Ranges) -> None:
        if self.alignment != PlanMemory.alignment:
            function.attributes[_ALIGNMENT] = operations.to_attribute(self.alignment)
        blocks = _find_blocks(function, ranges, max(self.alignment, _CACHE_LINE))
        _place_at_example_sizes(blocks)
        for block in sorted(blocks, key=lambda block: block.example_offset):
            below = (other for other in block.rivals if other.example_offset < block.example_offset)
            block.offset = _upper_bound({other.offset + other.size for other in below}, ranges)
        offsets = {block.value: block.offset for block in blocks}
        for launch in (block.value.owner.operation for block in blocks):
            places = [offsets.get(result, 0) for result in launch.results]
            launch.attributes["offsets"] = tensors.sizes_attribute(places)
        arena = _upper_bound({b.offset + b.size for b in blocks if not b.is_on_host}, ranges)
        function.attributes["oar.arena"] = tensors.sizes_attribute([arena])


class _Block:
    def __init__(self, value: ir.Value, ranges: Ranges, alignment: int) -> None:
        self.value, self.is_on_host = value, is_fallback(value.owner)
        size = tensors.byte_count(value)
        self.size = sizes.ceil_div(size, alignment) * alignment
        # Never empty, so that rivals always have distinct example offsets.
        self.example_size = max(ranges.example(self.size), 1)
        # The blocks that are alive at some same time.
        self.rivals: list[_Block] = []
        self.example_offset = -1
        self.offset: Size = 0


def writes_results(op: ir.Operation) -> bool:
    """Whether the op is a step that needs memory for its results."""
    return op.name in ("oar.launch", "oar.transfer") or op.name in COLLECTIVES


def appends_in_place(function: ir.Operation) -> dict[ir.Value, ir.Operation]:
    """The results that their launches write straight to a cache, and each one's `oar.append`."""
    found: dict[ir.Value, ir.Operation] = {}
    alignment = operations.attribute(function, _ALIGNMENT, PlanMemory.alignment)
    for op in operations.ops_in(operations.body(function)):
        if op.name == "oar.append" and operations.producer(
            rows := op.operands[1], "oar.launch", "oar.transfer"
        ):
            row_bytes = sizes.product(tensors.shape(rows)[1:]) * tensors.dtype(rows).itemsize
            if row_bytes % alignment == 0:
                found.setdefault(rows, op)
    return found


def arena_lives(function: ir.Operation) -> dict[ir.Value, tuple[int, int]]:
    """For each result in the arena, the positions of the first and the last op that need it."""
    body = operations.ops_in(operations.body(function))
    outputs = {*returned(function), *appends_in_place(function)}
    times = {op: time for time, op in enumerate(body)}
    last_use: dict[ir.Value, int] = {}
    for time, op in enumerate(body):
        # Updates take effect when the call ends.
        until = len(body) if op.name == "oar.update" else time
        if "overlapped" in op.attributes:
            until = min(times[user] for result in op.results for user in operations.users(result))
        # A collective writes even a result that nothing reads.
        touched = (*op.operands, *op.results)
        last_use.update({value: max(until, last_use.get(value, 0)) for value in touched})
    return {
        result: (time, last_use[result])
        for time, op in enumerate(body)
        if writes_results(op)
        for result in op.results
        if result not in outputs
    }


def _find_blocks(function: ir.Operation, ranges: Ranges, alignment: int) -> list[_Block]:
    lives = arena_lives(function)
    blocks: list[_Block] = []
    alive: list[_Block] = []
    for value, (first, _) in lives.items():
        alive = [other for other in alive if lives[other.value][1] >= first]
        block = _Block(value, ranges, alignment)
        for other in (other for other in alive if other.is_on_host == block.is_on_host):
            other.rivals.append(block)
            block.rivals.append(other)
        alive.append(block)
        blocks.append(block)
    return blocks


def _place_at_example_sizes(blocks: list[_Block]) -> None:
    for block in sorted(blocks, key=lambda block: -block.example_size):
        offset = 0
        placed = [other for other in block.rivals if other.example_offset >= 0]
        for other in sorted(placed, key=lambda other: other.example_offset):
            if offset + block.example_size <= other.example_offset:
                break
            offset = max(offset, other.example_offset + other.example_size)
        block.example_offset = offset


def _upper_bound(ends: set[Size], ranges: Ranges) -> Size:
    """At least each size. Term by term where that is sound, since nested maxima grow fast."""
    coefficients: dict[tuple[Atom, ...], list[int]] = {}
    for end in ends:
        for coefficient, factors in sizes.terms(end):
            coefficients.setdefault(factors, []).append(coefficient)
    bound: Size = 0
    for factors, found in coefficients.items():
        found += [0] * (len(found) < len(ends))
        monomial = sizes.from_term((1, factors))
        if len(set(found)) > 1 and not ranges.at_most(0, monomial):
            return functools.reduce(sizes.maximum, sorted(ends, key=str))
        bound += max(found) * monomial
    return bound
