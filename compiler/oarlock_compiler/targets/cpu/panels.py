"""Gives a contraction its right operand as panels: `width` adjacent columns for each step."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import LANE, VECTOR, Position
from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

_GROUP, _MEMBER = "_group", "_member"


def is_packed(
    access: Access, ranges: Ranges, column: str, steps: Sequence[str], width: int, group: int = 1
) -> bool:
    """Whether each panel, the last included, is one run of the operand's memory.

    In it, each column has a `group` of terms side by side.
    """
    panels, groups = (
        sizes.ceil_div(ranges.extents[column], width),
        ranges.extents[steps[-1]] // group,
    )
    ranges = ranges.with_loops({VECTOR: panels, LANE: width, _GROUP: groups, _MEMBER: group})
    split = {
        column: sizes.dimension(VECTOR) * width + sizes.dimension(LANE),
        steps[-1]: sizes.dimension(_GROUP) * group + sizes.dimension(_MEMBER),
    }
    offset = ranges.simplify(sizes.substitute(access.offset, split))
    stride: Size = 1
    for loop in (_MEMBER, LANE, _GROUP, *reversed(steps[:-1])):
        if ranges.extents[loop] != 1 and sizes.slope(offset, loop) != stride:
            return False
        stride *= ranges.extents[loop]
    return ranges.at_most(offset, tensors.element_count(access.source) * (1 + access.is_packed) - 1)


def panel_address(at: Position, access: Access) -> Pointer:
    offset = at.size(access.offset)
    return at.frame.operands[access.source] + (offset // 2 if access.is_packed else offset)


class Panels:
    def __init__(
        self,
        frame: Frame,
        start: Position,
        access: Access,
        column: str,
        steps: Sequence[str],
        width: int,
        capacity: Size,
        group: int,
    ) -> None:
        """`steps` are the loops of the sum, and `capacity` the most steps asked for at once."""
        self._access, self._column, self._steps, self._width = access, column, steps, width
        self._columns = start.ranges.extents[column]
        self._copy: Pointer | None = None
        if not is_packed(access, start.ranges, column, steps, width, group):
            self._copy = frame.last_scratch(dtypes.widened(access.dtype), capacity * width)

    @property
    def are_copied(self) -> bool:
        return self._copy is not None

    def packed_address(self, at: Position, column: Lanes, first: Lanes) -> Pointer | None:
        """Where a panel's step `first` of the outermost loop lies, if the operand is packed."""
        if self._copy is not None:
            return None
        origin = {**dict.fromkeys(self._steps, lanes.constant(0)), self._steps[0]: first}
        return panel_address(at.at({**origin, self._column: column}), self._access)

    def get(self, at: Position, column: Lanes, first: Lanes, stop: Lanes) -> Pointer:
        """The panel that starts at a column, over a range of the outermost loop of the sum."""
        if packed := self.packed_address(at, column, first):
            return packed
        assert self._copy is not None
        copy = self._copy

        def copy_steps(is_partial: bool) -> None:
            vector = at.vector_at(self._column, column, self._width, is_partial)

            def step(here: Position, carried: list[Lanes]) -> list[Lanes]:
                line = narrow_floats.widen(here.load(self._access), self._access.dtype)
                (copy + carried[0]).store(line.spread(self._width))
                return [carried[0] + self._width]

            def outer(index: Lanes, carried: list[Lanes]) -> list[Lanes]:
                return vector.at({self._steps[0]: index}).nest(self._steps[1:], step, carried)

            lanes.loop(first, stop, 1, outer, [lanes.constant(0)])

        if self._columns % self._width == 0:
            copy_steps(False)
        else:
            is_whole = column + self._width <= at.size(self._columns)
            lanes.branch(is_whole, lambda: copy_steps(False), (), lambda: copy_steps(True))
        return copy
