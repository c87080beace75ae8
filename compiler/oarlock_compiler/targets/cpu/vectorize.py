from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass, run_upstream
from oarlock_compiler.passes.kernels.form_kernels import launched_kernels
from oarlock_compiler.targets.base import LaunchShape, declare_kernel, new_code_module
from oarlock_compiler.targets.cpu.contraction_kernel import build_contraction_kernel
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.loop_kernel import TASK_ELEMENTS, build_loop_kernel
from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_compiler.targets.loops.generics import generics_of
from oarlock_compiler.targets.loops.sequential_kernels import SEQUENTIAL_KERNELS, sequential_op
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.program import Program, returned
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class Vectorize(Pass):
    """Turns linalg kernels into loops over vectors, in a nested module `@code`.

    Each kernel stays as a declaration that says how to launch it.
    """

    name = "cpu-vectorize"
    # As after `cpu:` in a target. Empty means this machine.
    processor: str = ""

    def run(self, program: Program) -> None:
        processor, ranges = find_processor(self.processor), program.ranges()
        code = new_code_module(program, "builtin.module")
        with ir.InsertionPoint(operations.body(code)):
            for symbol, kernel in launched_kernels(program).items():
                with kernel.location:
                    frame = Frame(kernel, processor, ranges)
                    with frame.building():
                        work, grain = _build(frame, kernel)
                    scalars = tuple(map(sizes.dimension, frame.dimensions))
                    launch = LaunchShape(symbol, scalars, work, grain, frame.scratch_bytes)
                    declare_kernel(kernel, [launch])
        run_upstream("canonicalize, cse", code)


def _build(frame: Frame, kernel: ir.Operation) -> tuple[Size, Size]:
    if tensors.element_count(returned(kernel)[0]) == 0:
        return 0, 1
    if sequential := sequential_op(kernel):
        count, length = SEQUENTIAL_KERNELS[sequential.name](frame, sequential)
        return count, sizes.ceil_div(TASK_ELEMENTS // 8, sizes.maximum(length, 1))
    generics = generics_of(kernel, frame.ranges)
    if generics[0].is_contraction:
        return build_contraction_kernel(frame, *generics)
    return build_loop_kernel(frame, generics)
