"""A matmul of one row and packed weights, which takes as long as reading the weights does.

A core fetches several runs of memory side by side much faster than one, and best with no prefetch
instructions. So the panels are cut into a few long streams, and work item `i` takes panel `i` of
each. Every sum has its terms in the order of the tiled kernel, and so the same bits.
"""

from __future__ import annotations

from oarlock_compiler.targets.cpu.contraction_kernel import store_rows
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.panels import is_packed, panel_address
from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_compiler.targets.cpu.products import Products, group_of
from oarlock_compiler.targets.cpu.tiling import choose_streams, panel_bytes
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Generic
from oarlock_compiler.targets.loops.lanes import Lanes, constant
from oarlock_compiler.targets.loops.memory import Pointer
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
    if left.guards or product.scales[0]:
        return 0
    if not is_packed(right, product.ranges, column, product.reduced, width, group_of(product)):
        return 0
    count = product.count(rows)
    return product.ranges.indicator(count, 1) - product.ranges.indicator(count, 2)


def build_row_kernel(frame: Frame, product: Generic, epilogue: Generic) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    left, right = product.inputs[:2]
    assert left is not None and right is not None
    (*rows, column), (term,) = product.parallel, product.reduced
    products = Products(frame, product)
    vector, width = frame.lanes_of(product.dtype), products.width
    panels, depth = sizes.ceil_div(product.extent(column), width), product.extent(term)
    assert isinstance(panels, int) and isinstance(depth, int)
    streams = choose_streams(panels)
    items = -(-panels // streams)
    kept = frame.scratch(product.dtype, streams * width)
    start = Position(frame, product.ranges).at(dict.fromkeys([*rows, term], constant(0)))

    def row(position: Lanes) -> Pointer:
        return frame.operands[left.source] + start.at({term: position}).size(left.offset)

    def item(number: Lanes) -> None:
        # A stream that has run out reads the last panel again, and stores nothing.
        firsts = [lanes.minimum(number + n * items, panels - 1) * width for n in range(streams)]
        pointers = [panel_address(start.at({column: first}), right) for first in firsts]

        def step(position: Lanes, sums: list[Lanes]) -> list[Lanes]:
            return products.step([row], pointers, position, sums)

        def add_terms(first: Lanes, stop: Lanes, sums: list[Lanes]) -> list[Lanes]:
            return lanes.loop(first, stop, products.group, step, sums)

        slots = [kept + offset for offset in range(0, streams * width, vector)]
        products.add_up(start, firsts, (constant(0), start.size(depth)), add_terms, slots)

        def finish(panel: Lanes, _: list[Lanes]) -> None:
            sums, only_row = kept + panel // items * width, (constant(0), constant(1))
            store_rows(start, product, epilogue, rows, only_row, panel * width, width, sums)

        lanes.loop(number, start.size(panels), items, finish)

    frame.for_each_item(items, item)
    return items, -(-_TASK_BYTES // (streams * width * depth * right.dtype.itemsize))
