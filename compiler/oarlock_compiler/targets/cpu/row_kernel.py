"""A matmul of one row and packed weights, which takes as long as reading the weights does.

A core fetches several runs of memory side by side much faster than one, and floats best with no
prefetch instructions. So the panels are cut into a few long streams, and work item `i` takes panel
`i` of each. A sum of floats has its terms in the order of the tiled kernel, and so the same bits.

Codes are widened in registers and summed a block at a time. Each such sum is then scaled, and added
to the total.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from oarlock_compiler.targets.cpu.codes import Codes
from oarlock_compiler.targets.cpu.epilogues import Epilogues
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.panels import is_packed, panel_address
from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_compiler.targets.cpu.products import Products, Row, codes_of, group_of
from oarlock_compiler.targets.cpu.tiling import choose_streams, panel_bytes
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic, LoopNest
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

# Bytes of weights that are worth handing to another thread.
_TASK_BYTES = 1 << 16
_CACHE_LINE = 64
# Widening keeps a core too busy to run far ahead by itself.
_PREFETCH_BYTES = 512


def can_stream(product: LoopNest, processor: Processor) -> bool:
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    column = product.parallel[-1]
    extents = [product.extent(loop) for loop in (column, *product.reduced)]
    if len(extents) != 2 or sizes.names_in(extents) or 0 in extents:
        return False
    width = panel_bytes(processor) // product.dtype.itemsize
    if left.guards or product.scales[0]:
        return False
    return is_packed(right, product.ranges, column, product.reduced, width, group_of(product))


def serves_one_row(product: Generic, processor: Processor) -> Size:
    """1 at the sizes that this kernel takes, and 0 at the others."""
    if not can_stream(product, processor):
        return 0
    count = product.count(product.parallel[:-1])
    return product.ranges.indicator(count, 1) - product.ranges.indicator(count, 2)


def build_row_kernel(frame: Frame, product: Generic, *epilogues: Generic) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    streams, rows = Streams(frame, product), product.parallel[:-1]
    start = Position(frame, product.ranges).at(dict.fromkeys(rows, constant(0)))
    finish = Epilogues(frame, product, epilogues, streams.width)

    def store(column: Lanes, sums: Pointer) -> None:
        finish.store(start, (constant(0), constant(1)), column, sums)

    frame.for_each_item(streams.items, lambda number: streams.run(start, number, store))
    return streams.items, streams.grain


class Streams:
    """The work items of one row."""

    def __init__(self, frame: Frame, product: LoopNest) -> None:
        left, right = product.inputs[:2]
        assert left is not None and right is not None
        self._frame, self._left, self._right = frame, left, right
        self._column, (self._term,) = product.parallel[-1], product.reduced
        self._products, self._vector = Products(frame, product), frame.lanes_of(product.dtype)
        self.width = self._products.width
        self._codes, self._dtype = codes_of(product, self.width), product.dtype
        panels = sizes.ceil_div(product.extent(self._column), self.width)
        depth = product.extent(self._term)
        assert isinstance(panels, int) and isinstance(depth, int)
        self._panels, self._depth, self._count = panels, depth, choose_streams(panels)
        self.items = -(-panels // self._count)
        self.grain = -(-_TASK_BYTES // (self._count * self.width * depth * right.dtype.itemsize))
        self._kept = frame.scratch(product.dtype, self._count * self.width)

    def run(self, at: Position, number: Lanes, store: Callable[[Lanes, Pointer], None]) -> None:
        """`store` takes the first column of each panel, and its sums."""
        products, width, items = self._products, self.width, self.items
        start, left = at.at({self._term: constant(0)}), self._frame.operands[self._left.source]
        # A stream that has run out reads the last panel again, and stores nothing.
        firsts = [
            lanes.minimum(number + n * items, self._panels - 1) * width for n in range(self._count)
        ]
        pointers = [panel_address(start.at({self._column: first}), self._right) for first in firsts]

        def row(position: Lanes) -> Pointer:
            return left + start.at({self._term: position}).size(self._left.offset)

        def step(position: Lanes, sums: list[Lanes]) -> list[Lanes]:
            return products.step([row], pointers, position, sums)

        slots = [self._kept + offset for offset in range(0, self._count * width, self._vector)]
        sums = [constant(0, self._dtype, self._vector)] * len(slots)
        if self._codes is None:
            sums = lanes.loop(0, start.size(self._depth), products.group, step, sums)
        for slot, value in zip(slots, sums, strict=True):
            slot.store(value)
        if self._codes is not None:
            self._add_codes(
                self._codes, start, row, list(zip(firsts, pointers, strict=True)), slots
            )

        def finish(panel: Lanes, _: list[Lanes]) -> None:
            store(panel * width, self._kept + panel // items * width)

        lanes.loop(number, start.size(self._panels), items, finish)

    def _add_codes(
        self,
        codes: Codes,
        at: Position,
        row: Row,
        panels: list[tuple[Lanes, Pointer]],
        slots: list[Pointer],
    ) -> None:
        """Each panel comes with its first column."""
        products = self._products
        per_line = max(_CACHE_LINE // codes.line, codes.group)
        length = math.gcd(per_line, self._depth, codes.unit if codes.has_scales else 0)

        def step(first: Lanes, sums: list[Lanes]) -> list[Lanes]:
            for _, panel in panels:
                (panel + first * codes.line + _PREFETCH_BYTES).prefetch()
            for term in (first + n for n in range(0, length, codes.group)):
                lines = zip(*(codes.shrunk(panel, term) for _, panel in panels), strict=True)
                for offset, line in enumerate(lines):
                    right = [part for each in line for part in products.registers(each)]
                    sums = products.multiply([row], term + offset, right, sums)
            return sums

        def block(first: Lanes, stop: Lanes) -> None:
            zeros = [constant(0, self._dtype, self._vector)] * len(slots)
            sums = lanes.loop(first, stop, length, step, zeros)
            scales = (p for c, _ in panels for p in products.registers(codes.scales(at, c, first)))
            for slot, value, scale in zip(slots, sums, scales, strict=True):
                slot.store(lanes.multiply_add(value, scale, slot.load(self._vector)))

        codes.for_each_block(constant(0), at.size(self._depth), block)
