"""A scatter, as a copy of its base and then its updates. Each returns its items and their grain."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.loop_kernel import TASK_ELEMENTS
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position, Step
from oarlock_compiler.targets.loops.sequential_kernels import Operand, Scatter
from oarlock_dialects import dtypes, sizes
from oarlock_dialects.sizes import Size

# The elements of the last axis that one item takes.
_CHUNK = 256


def build_base_copy(frame: Frame, op: ir.Operation) -> tuple[Size, Size]:
    scatter = Scatter(frame, op)
    base = scatter.base
    chunks = sizes.ceil_div(base.shape[-1], _CHUNK)

    def item(number: Lanes) -> None:
        row, chunk = number // base.start.divisor(chunks), number % base.start.divisor(chunks)
        at = base.start.unflatten(row, base.loops[:-1])
        _along_chunk(frame, base, at, chunk, lambda here, _: scatter.copy_base(here))

    count = sizes.product(base.shape[:-1]) * chunks
    is_elsewhere = frame.operands[base.access.source].differs(frame.result)
    lanes.branch(is_elsewhere, lambda: frame.for_each_item(count, item))
    length = sizes.maximum(sizes.minimum(base.shape[-1], _CHUNK), 1)
    return count, sizes.ceil_div(TASK_ELEMENTS, length)


def build_updates(frame: Frame, op: ir.Operation) -> tuple[Size, Size]:
    """Whole rows are updated in vectors, and shared out by column. All else takes one thread."""
    scatter = Scatter(frame, op)
    updates = scatter.updates
    if not scatter.updates_rows:
        updates.start.nest(updates.loops, lambda at, _: scatter.update(at))
        return 1, 1

    def item(chunk: Lanes) -> None:
        def row(at: Position, _: list[Lanes]) -> None:
            _along_chunk(frame, updates, at, chunk, lambda here, _: scatter.update(here))

        updates.start.nest(updates.loops[:-1], row)

    chunks = sizes.ceil_div(updates.shape[-1], _CHUNK)
    frame.for_each_item(chunks, item)
    rows = sizes.maximum(sizes.product(updates.shape[:-1]), 1)
    return chunks, sizes.ceil_div(TASK_ELEMENTS // _CHUNK, rows)


def _along_chunk(frame: Frame, operand: Operand, at: Position, chunk: Lanes, step: Step) -> None:
    bounds = (chunk * _CHUNK, lanes.minimum((chunk + 1) * _CHUNK, at.size(operand.shape[-1])))
    at.vector_loop(operand.loops[-1], frame.lanes_of(dtypes.F32), step, bounds=bounds)
