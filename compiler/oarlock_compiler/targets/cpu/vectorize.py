from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import (
    Call,
    LaunchShape,
    Pass,
    custom_op,
    declare_kernel,
    launched_kernels,
    new_code_module,
    run_upstream,
)
from oarlock_compiler.targets.cpu.attention_gradient_kernel import build_attention_gradient_kernel
from oarlock_compiler.targets.cpu.attention_kernel import build_attention_kernel
from oarlock_compiler.targets.cpu.contraction_kernel import build_contraction_kernel
from oarlock_compiler.targets.cpu.copying_kernel import build_copying_kernel, needs_copies
from oarlock_compiler.targets.cpu.custom_kernel import Imports, build_custom_kernel
from oarlock_compiler.targets.cpu.decoding_kernel import MOST_QUERIES, build_decoding_kernel
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.grouped_kernels import build_single_rows, build_tiled_groups
from oarlock_compiler.targets.cpu.llvm_faults import hide_store_masks
from oarlock_compiler.targets.cpu.loop_kernel import TASK_ELEMENTS, build_loop_kernel
from oarlock_compiler.targets.cpu.processor import Processor, find_processor
from oarlock_compiler.targets.cpu.row_kernel import build_row_kernel, can_stream, serves_one_row
from oarlock_compiler.targets.cpu.scatter_kernels import build_base_copy, build_updates
from oarlock_compiler.targets.cpu.winograd_kernel import as_winograd, build_winograd_kernel
from oarlock_compiler.targets.loops.attention import Attention, flash_op
from oarlock_compiler.targets.loops.attention_gradient import AttentionGradient, flash_gradient_op
from oarlock_compiler.targets.loops.generics import Generic, generics_of
from oarlock_compiler.targets.loops.groups import Groups, grouped_op
from oarlock_compiler.targets.loops.sequential_kernels import SEQUENTIAL_KERNELS, sequential_op
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# Fills a frame, and returns the number of work items and how many make a task.
Build = Callable[[Frame], tuple[Size, Size]]


@dataclass(frozen=True)
class Vectorize(Pass):
    """Turns linalg kernels into loops over vectors, in a nested module `@code`.

    Each kernel stays as a declaration that says how to launch it.
    """

    name = "cpu-vectorize"
    # As after `cpu:` in a target. Empty means this machine.
    processor: str = ""

    def run(self, program: Program) -> None:
        ranges, code = program.ranges(), new_code_module(program, "builtin.module")
        processor, imports = find_processor(self.processor), Imports()
        with ir.InsertionPoint(operations.body(code)):
            for name, kernel in launched_kernels(program).items():
                with kernel.location:
                    builds = _functions(kernel, ranges, processor, imports).items()
                    launches = [
                        self._launch(name + suffix, kernel, ranges, build)
                        for suffix, build in builds
                    ]
                    declare_kernel(kernel, launches)
            imports.define()
        run_upstream("canonicalize, cse", code)
        if "avx512f" in processor.features:
            hide_store_masks(code)

    def _launch(
        self, symbol: str, kernel: ir.Operation, ranges: Ranges, build: Build
    ) -> LaunchShape:
        frame = Frame(symbol, kernel, find_processor(self.processor), ranges)
        with frame.building():
            work, grain = build(frame)
        scalars = tuple(map(sizes.dimension, frame.dimensions))
        return LaunchShape(symbol, scalars, work, grain, frame.scratch_bytes)


def _functions(
    kernel: ir.Operation, ranges: Ranges, processor: Processor, imports: Imports
) -> dict[str, Build]:
    """By the suffix of each one's name."""
    if custom := custom_op(kernel):
        return {"": lambda frame: build_custom_kernel(frame, kernel, Call.of(custom), imports)}
    if tensors.element_count(returned(kernel)[-1]) == 0:
        return {}
    if flash := flash_op(kernel):
        return _attention_functions(Attention(flash, ranges))
    if backward := flash_gradient_op(kernel):
        gradient = AttentionGradient(backward, ranges)
        return {"": lambda frame: build_attention_gradient_kernel(frame, gradient)}
    if grouped := grouped_op(kernel):
        return _grouped_functions(Groups(grouped, ranges), processor)
    if sequential := sequential_op(kernel):
        if sequential.name == "oar.scatter":
            return {
                "_copy": lambda frame: build_base_copy(frame, sequential),
                "_update": lambda frame: build_updates(frame, sequential),
            }

        def build(frame: Frame) -> tuple[Size, Size]:
            count, length = SEQUENTIAL_KERNELS[sequential.name](frame, sequential)
            return count, sizes.ceil_div(TASK_ELEMENTS // 8, sizes.maximum(length, 1))

        return {"": build}
    generics = generics_of(kernel, ranges)
    if generics[0].is_contraction:
        return _contraction_functions(generics, processor)
    return {"": lambda frame: build_loop_kernel(frame, generics)}


def _contraction_functions(generics: Sequence[Generic], processor: Processor) -> dict[str, Build]:
    def only_if(is_chosen: Size, work: Size, grain: Size) -> tuple[Size, Size]:
        return work * is_chosen, grain

    is_copied = needs_copies(generics[0], processor)
    if not is_copied and (convolution := as_winograd(generics[0])):
        return {"": lambda frame: build_winograd_kernel(frame, convolution, *generics)}
    has_one = serves_one_row(generics[0], processor)
    functions: dict[str, Build] = {}
    if has_one != 1:
        build = build_copying_kernel if is_copied else build_contraction_kernel
        functions[""] = lambda f: only_if(1 - has_one, *build(f, *generics))
    if has_one != 0:
        functions["_row"] = lambda f: only_if(has_one, *build_row_kernel(f, *generics))
    return functions


def _grouped_functions(groups: Groups, processor: Processor) -> dict[str, Build]:
    if not can_stream(groups, processor):
        return {"": lambda frame: build_tiled_groups(frame, groups, least_rows=1)}
    return {
        "": lambda frame: build_tiled_groups(frame, groups, least_rows=2),
        "_row": lambda frame: build_single_rows(frame, groups),
    }


def _attention_functions(attention: Attention) -> dict[str, Build]:
    has_many = attention.ranges.indicator(attention.queries, MOST_QUERIES + 1)
    grain = sizes.ceil_div(TASK_ELEMENTS, sizes.maximum(attention.keys * attention.depth, 1))
    functions: dict[str, Build] = {}
    if has_many != 0:
        functions[""] = lambda frame: (build_attention_kernel(frame, attention) * has_many, 1)
    if has_many != 1:
        functions["_few"] = lambda frame: (
            build_decoding_kernel(frame, attention) * (1 - has_many),
            grain,
        )
    return functions
