"""Kernels of elementwise work and reductions, and with them matrix-vector products.

A team of threads finishes each work item. Either the item is a row, and the team's vectors run
along each reduction in turn; or it is one vector of results, and the team divides the terms of
each. Neighbouring threads touch neighbouring vectors both ways.

A row that is quantized has a further level, its blocks. Those go to parts of the team, each within
a warp.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mlir import ir

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.gpu.team import Team
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import (
    Generic,
    goes_by_rows,
    levels_of,
    outer_and_inner_loops,
)
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_compiler.targets.loops.position import Position, Step
from oarlock_compiler.targets.loops.vectorize_body import combiner_of, run_body, store_results
from oarlock_dialects import sizes, tensors
from oarlock_dialects.sizes import Size

_MOST_LANES = 8
# The time of a matrix-vector product goes into reading its codes.
_MOST_LANES_OF_CODES = 16
_LARGEST_TEAM = 1024
# So many members of a row's team read a whole line of the cache at a time.
_FEWEST_MEMBERS = 8
# The vectors of a row that a member takes, if it keeps them for a later pass, and if it does not.
_KEPT_VECTORS, _STREAMED_VECTORS = 4, 8
# Interleaved teams leave this many neighbours reading one run of memory.
_FEWEST_INTERLEAVED = 8
# The threads that keep a multiprocessor busy.
_BUSY_THREADS = 1024
# A dynamic size is taken to be at least this, since examples tend to be small.
_TYPICAL_SIZE = 128
# In a transposition, so many neighbours write one 32-byte sector, and the next read along another.
_SECTOR_VECTORS = 2

# The results of the reductions around a position.
_Reduced = dict[ir.Value, Lanes]


def build_loop_kernel(
    kernel: Kernel, generics: Sequence[Generic], suffix: str = "", is_chosen: Size = 1
) -> LaunchShape:
    return _LoopKernel(kernel, generics, suffix).build(is_chosen)


def _power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


class _LoopKernel:
    def __init__(self, kernel: Kernel, generics: Sequence[Generic], suffix: str) -> None:
        self._kernel = kernel
        self._last, self._levels = generics[-1], levels_of(generics)
        self._reductions = [generic for level in self._levels for generic in level.reductions]
        self._has_side_results = len(generics) - len(self._reductions) > 1
        self._outer, inner = outer_and_inner_loops(generics)
        self._reads_again = bool(inner) or len(self._reductions) > 1
        # Codes are laid out along the sum, whatever the addresses of their scales suggest.
        self._by_rows = generics[0].is_scaled or goes_by_rows(generics)
        # The lanes of an item, and the number of items along its last loop.
        self._width = None if self._by_rows else self._choose_width(generics, self._outer[-1])
        self._vectors = sizes.ceil_div(self._last.count(self._outer[-1:]), self._width or 1)
        self._items = self._last.count(self._outer[:-1]) * self._vectors
        self._team_size = self._row_team() if self._by_rows else self._interleaved_team()
        self._frame = Frame(kernel, max(BLOCK_THREADS, self._team_size), suffix)

    def _choose_width(self, generics: Sequence[Generic], loop: str) -> int | None:
        """Enough lanes that the narrowest run along the loop takes a whole access."""
        accesses = [access for generic in generics for access in generic.accesses()]
        runs = [access.dtype for access in accesses if sizes.slope(access.offset, loop) == 1]
        # If all passes have one width, each thread stores the codes of the values that it read.
        if loop in generics[-1].parallel or self._has_side_results:
            runs.append(tensors.dtype(self._kernel.buffers[-1]))
        most = _MOST_LANES_OF_CODES if generics[0].is_scaled else _MOST_LANES
        width = min(most, WIDEST_ACCESS // min((t.itemsize for t in runs), default=WIDEST_ACCESS))
        # A lone loop can end in a partial vector, and leave the others aligned.
        is_lone = not self._reductions and len(self._outer) == 1
        while not is_lone and generics[-1].extent(loop) % width != 0:
            width //= 2
        return width if width > 1 else None

    def _row_width(self, generic: Generic, loops: list[str]) -> int | None:
        return self._choose_width([generic], loops[-1]) if loops else None

    def _typical_length(self, size: Size) -> int:
        dimensions = self._kernel.ranges.dimensions.values()
        values = {d.name: max(d.example, min(d.maximum, _TYPICAL_SIZE)) for d in dimensions}
        return max(1, sizes.evaluate(size, values))

    def _threads_to_spare(self) -> int:
        """For each item, at the example sizes."""
        items = max(1, self._kernel.ranges.example(self._items))
        return self._kernel.gpu.multiprocessors * _BUSY_THREADS // items

    def _longest_pass(self, depth: int) -> int:
        """In vectors, inside one turn of a level."""
        levels = self._levels[depth:]
        around = sum(len(level.loops) for level in self._levels[: depth + 1])
        generics = [self._last, *(generic for level in levels for generic in level.reductions)]
        passes = [(generic, generic.parallel[around:] + generic.reduced) for generic in generics]
        return max(
            self._typical_length(generic.count(loops)) // (self._row_width(generic, loops) or 1)
            for generic, loops in passes
        )

    def _row_team(self) -> int:
        vectors, warp = self._longest_pass(0), self._kernel.gpu.warp_size
        # The registers of all those vectors are worth it only where they spare the team barriers.
        kept = _KEPT_VECTORS if vectors <= _KEPT_VECTORS * warp else _KEPT_VECTORS // 2
        share = kept if self._reads_again else _STREAMED_VECTORS
        # Few members repeat the work that is done once for a row, unless threads are to spare.
        wanted = max(min(vectors, _FEWEST_MEMBERS), vectors // share)
        plenty = max(min(vectors, warp), vectors // 2)
        wanted = max(wanted, min(plenty, self._threads_to_spare()))
        return min(_power_of_two_above(wanted), _LARGEST_TEAM)

    def _interleaved_team(self) -> int:
        terms = max((self._typical_length(g.count(g.reduced)) for g in self._reductions), default=1)
        wanted = min(terms // 8, self._threads_to_spare())
        return min(_power_of_two_above(wanted), BLOCK_THREADS // _FEWEST_INTERLEAVED)

    def build(self, is_chosen: Size) -> LaunchShape:
        frame = self._frame
        with frame.building():
            team = Team(frame, self._team_size, not self._by_rows)
            count = frame.size(self._items)

            def block(number: Lanes) -> None:
                item = number * team.in_a_block + team.number
                if team.size == 1:
                    lanes.when(item < count, lambda: self._item(team, item, None))
                else:
                    # A team past the end repeats the last item, so as to meet every barrier.
                    self._item(team, lanes.minimum(item, count - 1), item < count)

            frame.for_each_block((count + (team.in_a_block - 1)) // team.in_a_block, block)
        return frame.launch(sizes.ceil_div(self._items, team.in_a_block) * is_chosen)

    def _item(self, team: Team, item: Lanes, is_real: Lanes | None) -> None:
        start, width = Position(self._frame, self._last.ranges), self._width
        if width is None:
            self._run_level(0, team, start.unflatten(item, self._outer), is_real, {})
            return
        loop = self._outer[-1]
        at, vector = self._locate_vector(start, item)
        first, extent = vector * width, self._last.extent(loop)

        def finish(is_partial: bool) -> None:
            self._run_level(0, team, at.vector_at(loop, first, width, is_partial), is_real, {})

        if extent % width == 0:
            finish(False)
        else:
            is_whole = first + width <= at.size(extent)
            lanes.branch(is_whole, lambda: finish(False), (), lambda: finish(True))

    def _locate_vector(self, start: Position, item: Lanes) -> tuple[Position, Lanes]:
        """The position in all outer loops but the last, and the number of the vector in that."""
        *others, last = self._outer
        read_along = [
            loop
            for access in self._last.accesses()
            if sizes.slope(access.offset, last) not in (0, 1)
            for loop in others
            if sizes.slope(access.offset, loop) == 1
        ]
        near = _SECTOR_VECTORS if read_along and self._vectors % _SECTOR_VECTORS == 0 else 1
        order = [*(loop for loop in others if loop not in read_along[:1]), "_far", *read_along[:1]]
        ranges = start.ranges.with_loops({"_far": self._vectors // near})
        at = start.within(ranges).unflatten(item // near, order)
        return at.within(start.ranges), at.values["_far"] * near + item % near

    def _run_level(
        self, depth: int, team: Team, position: Position, is_real: Lanes | None, outer: _Reduced
    ) -> None:
        level, *deeper = self._levels[depth:]
        reduced = dict(outer)
        for generic in level.reductions:
            at = position.within(generic.ranges)
            reduced[generic.op.result] = self._reduce(team, generic, at, reduced)

        def store(results: Sequence[Generic], loops: list[str]) -> None:
            def step(at: Position, _: list[Lanes]) -> None:
                store_results(results, at, reduced)

            width = self._row_width(self._last, loops)
            lanes.when(is_real, lambda: self._share(team, position, loops, width, step))

        if level.results:
            store(level.results, [])
        if len(deeper) == 1 and not deeper[0].reductions:
            store(deeper[0].results, deeper[0].loops)
        elif deeper:
            self._run_in_parts(depth + 1, team, position, is_real, reduced)

    def _run_in_parts(
        self, depth: int, team: Team, position: Position, is_real: Lanes | None, reduced: _Reduced
    ) -> None:
        """Parts of the team share out a level's loops. All take as many turns, as teams do."""
        frame, loops = self._frame, self._levels[depth].loops
        size = min(_power_of_two_above(self._longest_pass(depth)), frame.gpu.warp_size, team.size)
        part, count = Team(frame, size, False), position.size(self._last.count(loops))

        def turn(first: Lanes, _: list[Lanes]) -> None:
            item = first + team.member // size
            at = position.unflatten(lanes.minimum(item, count - 1), loops)
            is_inside = item < count if is_real is None else is_real & (item < count)
            self._run_level(depth, part, at, is_inside, reduced)

        lanes.loop(0, count, team.size // size, turn)

    def _reduce(self, team: Team, generic: Generic, position: Position, reduced: _Reduced) -> Lanes:
        def step(at: Position, carried: list[Lanes]) -> list[Lanes]:
            return [run_body(generic, at, reduced, carried[0])]

        width = self._row_width(generic, generic.reduced) if self._by_rows else None
        start = lanes.constant(generic.identity, generic.dtype, width or position.width)
        (partial,) = self._share(team, position, generic.reduced, width, step, [start])
        combine = combiner_of(generic)
        if width:
            partial = functools.reduce(combine, map(partial.lane, range(width)))
        return team.all_reduce(partial, combine)

    def _share(
        self,
        team: Team,
        position: Position,
        loops: Sequence[str],
        width: int | None,
        step: Step,
        carried: Sequence[Lanes] = (),
    ) -> list[Lanes]:
        """This member's part of some loops. The width divides the last."""
        if team.size == 1 and width is None:
            return position.nest(loops, step, carried)
        count = sizes.product(position.ranges.extents[loop] for loop in loops)
        first, stride = team.member * (width or 1), team.size * (width or 1)
        turns = _KEPT_VECTORS if self._reads_again else 1
        if isinstance(count, int) and count % stride == 0 and count <= turns * stride:
            # With no loop, the values that one pass computes are still there for the next.
            for start in range(0, count, stride):
                carried = step(position.run(first + start, loops, width), list(carried)) or []
            return list(carried)
        return lanes.loop(
            first,
            position.size(count),
            stride,
            lambda item, values: step(position.run(item, loops, width), values),
            carried,
        )
