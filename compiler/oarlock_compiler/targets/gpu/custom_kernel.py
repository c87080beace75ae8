"""A function with Oarlock's parameters, which runs a user's `__global__` function in each block."""

from __future__ import annotations

import math

from mlir import ir

from oarlock_compiler.backend import Call, LaunchShape
from oarlock_compiler.targets.gpu.frame import Frame, Kernel
from oarlock_compiler.targets.loops.custom_arguments import has_work, if_sizes_fit, number
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects import operations, sizes

# On the `oar.extern` that stands for the user's function: the attributes of its `Call`.
CALL = "oar.call"


def build_custom_kernel(kernel: Kernel, op: ir.Operation) -> LaunchShape:
    """The callee gets the block's number, the grid's sizes, and each argument that is not null."""
    call = Call.of(op)
    frame, count = Frame(kernel, math.prod(call.threads)), sizes.product(call.blocks)
    buffers = [pointer.address for pointer in (*frame.operands.values(), *frame.results)]
    callee = f"{operations.attribute(kernel.op, 'sym_name')}_block"

    def run(block: Lanes) -> None:
        operands = [block.value, *(number(frame, size).value for size in call.blocks)]
        for parameter, value in call.arguments():
            if not parameter.is_pointer:
                operands.append(number(frame, value, as_float=parameter.dtype.kind == "f").value)
            elif value >= 0:
                operands.append(buffers[value])
        operations.create("oar.extern", operands, [], callee=callee, **{CALL: Call.attributes(op)})

    with frame.building():
        if_sizes_fit(frame, call, lambda: frame.for_each_block(number(frame, count), run))
    # One block runs even if the grid's size is negative, and reports that.
    return frame.launch(sizes.maximum(count, 1) * has_work(kernel.op))
