from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass, run_upstream
from oarlock_compiler.passes.kernels.form_kernels import launched_kernels
from oarlock_compiler.targets.base import CODE, LaunchShape, declare_kernel
from oarlock_compiler.targets.cpu.contraction_kernel import build_contraction_kernel
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.loop_kernel import TASK_ELEMENTS, build_loop_kernel
from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_compiler.targets.loops.generics import Generic
from oarlock_compiler.targets.loops.sequential_kernels import SEQUENTIAL_KERNELS
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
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
        with ir.InsertionPoint(program.module.body):
            name = operations.to_attributes({"sym_name": CODE})
            code = ir.Operation.create("builtin.module", attributes=name, regions=1).operation
        with ir.InsertionPoint(code.regions[0].blocks.append()):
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
    body = operations.ops_in(operations.body(kernel))
    if sequential := next((op for op in body if op.name in SEQUENTIAL_KERNELS), None):
        count, length = SEQUENTIAL_KERNELS[sequential.name](frame, sequential)
        return count, sizes.ceil_div(TASK_ELEMENTS // 8, sizes.maximum(length, 1))
    generics = [Generic(op, frame.ranges) for op in body if op.name == "linalg.generic"]
    if not generics:
        raise CompileError(f"{operations.where(kernel)} must be lowered to linalg first")
    if generics[0].is_contraction:
        return build_contraction_kernel(frame, *generics)
    return build_loop_kernel(frame, generics)
