from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from mlir import ir

from oarlock_compiler.backend import (
    LaunchShape,
    Pass,
    custom_op,
    declare_kernel,
    launched_kernels,
    new_code_module,
    remark,
    run_upstream,
)
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier
from oarlock_compiler.targets.gpu.custom_kernel import build_custom_kernel
from oarlock_compiler.targets.gpu.description import Gpu
from oarlock_compiler.targets.gpu.few_queries import few_queries
from oarlock_compiler.targets.gpu.flash import Flash, FlashTier
from oarlock_compiler.targets.gpu.flash_gradient import GradientTier, sweeps_of
from oarlock_compiler.targets.gpu.frame import Kernel, describe
from oarlock_compiler.targets.gpu.grouped_kernel import build_grouped_kernel
from oarlock_compiler.targets.gpu.index_type import attention_index_dtype, choose_index_dtype
from oarlock_compiler.targets.gpu.loop_kernel import build_loop_kernel
from oarlock_compiler.targets.gpu.matrix_instruction import MatrixInstruction
from oarlock_compiler.targets.gpu.matrix_tier import matrix_tier
from oarlock_compiler.targets.gpu.sequential_kernels import build_sequential_kernel
from oarlock_compiler.targets.gpu.simt_flash import simt_flash
from oarlock_compiler.targets.gpu.simt_flash_gradient import simt_flash_gradient
from oarlock_compiler.targets.gpu.simt_tier import simt_tier
from oarlock_compiler.targets.gpu.tiling import choose_variants, tiles_queries
from oarlock_compiler.targets.gpu.widening import describe_widening
from oarlock_compiler.targets.loops.attention import Attention, flash_op
from oarlock_compiler.targets.loops.attention_gradient import AttentionGradient, flash_gradient_op
from oarlock_compiler.targets.loops.generics import generics_of
from oarlock_compiler.targets.loops.groups import Groups, grouped_op
from oarlock_compiler.targets.loops.sequential_kernels import sequential_op
from oarlock_dialects import operations, tensors
from oarlock_dialects.dtypes import F32, I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.attending import TILE
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges

_KIT = Path(__file__).parent
# A kernel's launches, and the builders of the tiers that made any of them.
_Built = tuple[list[LaunchShape], Sequence[Callable[..., object]]]


@dataclass(frozen=True)
class LowerToGpu(Pass):
    """Turns linalg kernels into functions of the gpu dialect, in a nested module `@code`.

    Each kernel stays as a declaration that says how to launch them. A contraction gets a function
    for each tile that some size in its range calls for.
    """

    name = "lower-to-gpu"
    # Matmuls and convolutions use the first of these that takes their factors.
    matrix_instructions: ClassVar[Sequence[MatrixInstruction]] = ()

    warp_size: int = 32
    # 0 for a chip that has none.
    shuffles: int = 1
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10

    def gpu(self) -> Gpu:
        return Gpu(self.warp_size, bool(self.shuffles), self.multiprocessors, self.shared_bytes)

    def tier(self, contraction: Contraction) -> Tier:
        """A target with kernels of its own overrides this."""
        if found := matrix_tier(contraction, self.matrix_instructions):
            return found
        is_plain_f32 = contraction.left.access.dtype == F32 and not contraction.product.is_tf32
        cause = "the other factor is f32, so it" if is_plain_f32 else "it"
        reason = f"{cause} uses no tensor cores"
        message = describe_widening(contraction, contraction.product.dtype, reason)
        return dataclasses.replace(simt_tier(contraction), remark=message)

    def flash_tier(self, flash: Flash) -> FlashTier:
        """And this."""
        return simt_flash

    def gradient_tier(self, gradient: AttentionGradient) -> GradientTier:
        """And this, for the gradients of attention."""
        return simt_flash_gradient

    def run(self, program: Program) -> None:
        gpu, code, ranges = self.gpu(), new_code_module(program, "gpu.module"), program.ranges()
        with ir.InsertionPoint(operations.body(code)):
            for op in launched_kernels(program).values():
                with op.location:
                    if custom := custom_op(op):
                        launch = build_custom_kernel(Kernel(op, gpu, ranges, I64), custom)
                        declare_kernel(op, [launch])
                        continue
                    launches, builders = self._build(program, op, gpu, ranges)
                    declare_kernel(op, launches, reused=all(map(_is_of_the_kit, builders)))
        for function in operations.ops_in(operations.body(code)):
            _check_shared_memory(function, gpu)
        run_upstream("canonicalize, cse", code)

    def _build(self, program: Program, op: ir.Operation, gpu: Gpu, ranges: Ranges) -> _Built:
        if tensors.element_count(returned(op)[0]) == 0:
            return [], []
        if sequential := sequential_op(op):
            return build_sequential_kernel(Kernel(op, gpu, ranges, I64), sequential), []
        if grouped := grouped_op(op):
            return [build_grouped_kernel(Kernel(op, gpu, ranges, I64), Groups(grouped, ranges))], []
        if found := flash_op(op):
            attention = Attention(found, ranges)
            kernel = Kernel(op, gpu, ranges, attention_index_dtype(attention))
            return self._build_flash(Flash(kernel, attention))
        if found := flash_gradient_op(op):
            gradient = AttentionGradient(found, ranges)
            more = [gradient.cotangent, gradient.baseline, gradient.statistics]
            kernel = Kernel(op, gpu, ranges, attention_index_dtype(gradient, more))
            build = self.gradient_tier(gradient)
            return list(map(build, sweeps_of(kernel, gradient))), [build]
        generics = generics_of(op, ranges)
        kernel = Kernel(op, gpu, ranges, choose_index_dtype(generics))
        if not generics[0].is_contraction:
            return [build_loop_kernel(kernel, generics)], []

        contraction = Contraction(kernel, *generics)
        tier = self.tier(contraction)
        launches = []
        variants = choose_variants(contraction.shape, tier.tiles, gpu.multiprocessors, ranges)
        is_tiled = any(variant.tile for variant in variants)
        if tier.remark and is_tiled:
            remark(program, self.name, contraction.product.op, tier.remark)
        for variant in variants:
            if variant.tile is None:
                launches.append(build_loop_kernel(kernel, generics, "_vector", variant.is_chosen))
            else:
                launches += tier.build(contraction, variant)
        return launches, [tier.build] if is_tiled else []

    def _build_flash(self, flash: Flash) -> _Built:
        attention = flash.attention
        is_tiled = tiles_queries(attention.queries, attention.keys, flash.items(TILE), flash.ranges)
        variants = [(few_queries, 1 - is_tiled), (self.flash_tier(flash), is_tiled)]
        reached = [(build, is_chosen) for build, is_chosen in variants if is_chosen != 0]
        return [build(flash, size) for build, size in reached], [build for build, _ in reached]


def _is_of_the_kit(builder: Callable[..., object]) -> bool:
    """By the file of its code, since a wrapper may have taken on the names of what it wraps."""
    while isinstance(builder, functools.partial):
        builder = builder.func
    return inspect.isfunction(builder) and Path(inspect.getfile(builder)).parent == _KIT


def _check_shared_memory(function: ir.Operation, gpu: Gpu) -> None:
    kernel = describe(function)
    if kernel.shared_bytes > gpu.shared_bytes:
        raise CompileError(
            f"{operations.where(function)}: the kernel {kernel.symbol} needs {kernel.shared_bytes} "
            f"bytes of shared memory, but the chip gives a block only {gpu.shared_bytes}"
        )
