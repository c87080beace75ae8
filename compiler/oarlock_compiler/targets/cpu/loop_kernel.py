"""Kernels of elementwise work and reductions.

Either each row is finished by itself, with the lanes running along each reduction in turn, or the
lanes run across the last parallel loop and every lane does the reductions of its own element.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import (
    Generic,
    goes_by_rows,
    levels_of,
    outer_and_inner_loops,
)
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position, Step
from oarlock_compiler.targets.loops.vectorize_body import combiner_of, run_body, store_results
from oarlock_dialects import dtypes, sizes
from oarlock_dialects.sizes import Size

# Elements in a work item: enough to pay for finding its position.
_ITEM_ELEMENTS = 1 << 10
# Elements that are worth handing to another thread.
TASK_ELEMENTS = 1 << 13


def build_loop_kernel(frame: Frame, generics: Sequence[Generic]) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    return _LoopKernel(frame, generics).build()


class _LoopKernel:
    def __init__(self, frame: Frame, generics: Sequence[Generic]) -> None:
        self._frame = frame
        self._last, self._levels = generics[-1], levels_of(generics)
        self._reductions = [generic for level in self._levels for generic in level.reductions]
        self._outer, self._inner = outer_and_inner_loops(generics)
        self._by_rows = goes_by_rows(generics)

    def build(self) -> tuple[Size, Size]:
        last, outer = self._last, self._outer
        start = Position(self._frame, last.ranges)
        if not outer:
            self._finish(start, [])
            return 1, 1

        # A work item is a chunk of one loop, and all of the loops inside it.
        cost = last.count(self._inner) + sizes.total(
            g.count(g.parallel[len(outer) :] + g.reduced) for g in self._reductions
        )
        depth = len(outer) - 1
        while depth and self._typical(cost * last.extent(outer[depth])) < _ITEM_ELEMENTS:
            cost *= last.extent(outer[depth])
            depth -= 1
        chunked, extent = outer[depth], last.extent(outer[depth])
        across = None if self._by_rows else outer[-1]
        width = self._width(last, outer[-1])
        unit = width if chunked == across else 1
        chunk = max(1, _ITEM_ELEMENTS // (self._typical(cost) * unit)) * unit
        chunks = sizes.ceil_div(extent, chunk)

        def inside(position: Position, _: list[Lanes]) -> None:
            if across is None:
                position.nest(outer[depth + 1 :], self._finish)
            else:
                self._vector_nest(position, last, outer[depth + 1 :], self._finish)

        def item(number: Lanes, _: list[Lanes]) -> None:
            leading = number // start.divisor(chunks)
            position = start.unflatten(leading, outer[:depth])
            first = (number - leading * start.size(chunks)) * chunk
            stop = lanes.minimum(first + chunk, start.size(extent))
            if chunked == across:
                position.vector_loop(chunked, width, self._finish, bounds=(first, stop))
            else:
                lanes.loop(first, stop, 1, lambda i, _: inside(position.at({chunked: i}), []))

        lanes.loop(self._frame.begin, self._frame.end, 1, item)
        item_cost = sizes.maximum(cost * sizes.minimum(extent, chunk), 1)
        return last.count(outer[:depth]) * chunks, sizes.ceil_div(TASK_ELEMENTS, item_cost)

    def _typical(self, size: Size) -> int:
        return max(1, self._frame.ranges.example(size))

    def _width(self, generic: Generic, loop: str) -> int:
        """Several registers at once hide latency, where the loop is long enough to fill them."""
        native, extent = self._frame.lanes_of(dtypes.F32), generic.extent(loop)
        if not isinstance(extent, int):
            return 2 * native
        if generic.reduced and extent % (4 * native) == 0:
            return 4 * native
        return 2 * native if extent % (2 * native) == 0 or extent >= 8 * native else native

    def _vector_nest(
        self,
        position: Position,
        generic: Generic,
        loops: Sequence[str],
        step: Step,
        carried: Sequence[Lanes] = (),
    ) -> list[Lanes]:
        """The last of the loops runs across the lanes."""
        if not loops:
            return position.nest([], step, carried)
        width = self._width(generic, loops[-1])
        return position.nest(
            loops[:-1], lambda at, values: at.vector_loop(loops[-1], width, step, values), carried
        )

    def _finish(self, position: Position, _: list[Lanes]) -> None:
        """Everything inside the outer loops."""
        self._run_level(0, position, {})

    def _run_level(self, depth: int, position: Position, outer: dict[ir.Value, Lanes]) -> None:
        level, reduced = self._levels[depth], dict(outer)
        for generic in level.reductions:
            at = position.within(generic.ranges)
            reduced[generic.op.result] = self._reduce(generic, at, reduced)
        store_results(level.results, position, reduced)

        def deeper(at: Position, _: list[Lanes]) -> None:
            self._run_level(depth + 1, at, reduced)

        if depth + 2 < len(self._levels):
            position.nest(self._levels[depth + 1].loops, deeper)
        elif depth + 1 < len(self._levels):
            self._vector_nest(position, self._last, self._levels[-1].loops, deeper)

    def _reduce(
        self, generic: Generic, position: Position, reduced: dict[ir.Value, Lanes]
    ) -> Lanes:
        def step(at: Position, carried: list[Lanes]) -> list[Lanes]:
            result = run_body(generic, at, reduced, carried[0])
            return [result if at.mask is None else lanes.select(at.mask, result, carried[0])]

        if position.width or not generic.reduced:
            start = lanes.constant(generic.identity, generic.dtype, position.width)
            return position.nest(generic.reduced, step, [start])[0]
        start = lanes.constant(
            generic.identity, generic.dtype, self._width(generic, generic.reduced[-1])
        )
        (partial,) = self._vector_nest(position, generic, generic.reduced, step, [start])
        return partial.reduce(combiner_of(generic))
