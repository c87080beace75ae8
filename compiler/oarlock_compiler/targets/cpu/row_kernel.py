"""A matmul of one row and packed weights, which takes as long as reading the weights does.

A core fetches several runs of memory side by side much faster than one, and best with no prefetch
instructions. So the panels are cut into a few long streams, and work item `i` takes panel `i` of
each. Every sum has its terms in the order of the tiled kernel, and so the same bits.
"""

from __future__ import annotations

from oarlock_compiler.targets.cpu.contraction_kernel import store_rows
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.panels import is_packed
from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_compiler.targets.cpu.tiling import choose_streams, panel_bytes
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import Generic
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

# Bytes of weights that are worth handing to another thread.
_TASK_BYTES = 1 << 16


def serves_one_row(product: Generic, processor: Processor) -> Size:
    """1 at the sizes that this kernel takes, and 0 at the others."""
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    *rows, column = product.parallel
    extents = [product.extent(loop) for loop in (column, *product.reduced)]
    if len(extents) != 2 or sizes.names_in(extents) or 0 in extents:
        return 0
    width = panel_bytes(processor) // product.dtype.itemsize
    if left.guards or not is_packed(right, product.ranges, column, product.reduced, width):
        return 0
    count = product.count(rows)
    return product.ranges.indicator(count, 1) - product.ranges.indicator(count, 2)


def build_row_kernel(frame: Frame, product: Generic, epilogue: Generic) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    (*rows, column), (term,) = product.parallel, product.reduced
    vector = frame.lanes_of(product.dtype)
    width = panel_bytes(frame.processor) // product.dtype.itemsize
    panels, depth = sizes.ceil_div(product.extent(column), width), product.extent(term)
    assert isinstance(panels, int) and isinstance(depth, int)
    streams = choose_streams(panels)
    items = -(-panels // streams)
    kept = frame.scratch(product.dtype, streams * width)
    start = Position(frame, product.ranges).at(dict.fromkeys([*rows, term], constant(0)))

    def item(number: Lanes) -> None:
        # A stream that has run out reads the last panel again, and stores nothing.
        firsts = (lanes.minimum(number + n * items, panels - 1) * width for n in range(streams))
        weights = frame.operands[right.source]
        pointers = [weights + start.at({column: first}).size(right.offset) for first in firsts]

        def step(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
            element = narrow_floats.widen(start.at({term: k}).load(left), left.dtype).spread(vector)
            lines = (pointer + k * width for pointer in pointers)
            loaded = ((line + n).load(vector) for line in lines for n in range(0, width, vector))
            return [
                lanes.multiply_add(element, narrow_floats.widen(factor, right.dtype), total)
                for factor, total in zip(loaded, sums, strict=True)
            ]

        zeros = [constant(0, product.dtype, vector)] * (streams * width // vector)
        for position, total in enumerate(lanes.loop(0, start.size(depth), 1, step, zeros)):
            (kept + position * vector).store(total)

        def finish(panel: Lanes, _: list[Lanes]) -> None:
            sums, only_row = kept + panel // items * width, (constant(0), constant(1))
            store_rows(start, product, epilogue, rows, only_row, panel * width, width, sums)

        lanes.loop(number, start.size(panels), items, finish)

    frame.for_each_item(items, item)
    return items, -(-_TASK_BYTES // (streams * width * depth * right.dtype.itemsize))
