"""Scan, sort and scatter: a thread for each part that no other touches."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.sequential_kernels import SEQUENTIAL_KERNELS, Scatter
from oarlock_dialects import sizes

# Long threads are few, so small blocks spread them over more multiprocessors.
_LINE_THREADS = 64


def build_sequential_kernel(kernel: Kernel, op: ir.Operation) -> list[LaunchShape]:
    if op.name == "oar.scatter":
        return [_copy_base(kernel, op), _apply_updates(kernel, op)]
    frame = Frame(kernel, _LINE_THREADS)
    with frame.building():
        lines, _ = SEQUENTIAL_KERNELS[op.name](frame, op)
    return [frame.launch(sizes.ceil_div(lines, frame.threads))]


def _copy_base(kernel: Kernel, op: ir.Operation) -> LaunchShape:
    frame = Frame(kernel, BLOCK_THREADS, "_copy")
    with frame.building():
        scatter = Scatter(frame, op)
        base, count = scatter.base, sizes.product(scatter.base.shape)
        frame.for_each_item(
            count, lambda item: scatter.copy_base(base.start.unflatten(item, base.loops))
        )
    return frame.launch(sizes.ceil_div(count, frame.threads))


def _apply_updates(kernel: Kernel, op: ir.Operation) -> LaunchShape:
    frame = Frame(kernel, _LINE_THREADS, "_update")
    with frame.building():
        scatter = Scatter(frame, op)
        start, apart = scatter.updates.start, scatter.independent_loops
        in_order = [loop for loop in scatter.updates.loops if loop not in apart]
        count = sizes.product(start.ranges.extents[loop] for loop in apart)

        def item(number: Lanes) -> None:
            start.unflatten(number, apart).nest(in_order, lambda at, _: scatter.update(at))

        frame.for_each_item(count, item)
    return frame.launch(sizes.ceil_div(count, frame.threads))
