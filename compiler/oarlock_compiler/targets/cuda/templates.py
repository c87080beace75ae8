"""Calls a kernel template of device/, giving it lambdas that are built as IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from oarlock_compiler.targets.gpu.contraction import Contraction, Place, Tiling
from oarlock_compiler.targets.gpu.frame import PRIVATE, SHARED
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, pointer_type
from oarlock_dialects import operations
from oarlock_dialects.dtypes import BF16, F16, F32, DType

# As in device/tiles.cuh.
LINE_BYTES, PANEL_LINES, SWIZZLE_PERIOD = 128, 64, 1024
PATCH_BYTES = 16 * 40 * 4
_FINISHED_LANES = 8


@dataclass(frozen=True)
class Lambda:
    """It takes a pointer to some address space, and then so many indices."""

    space: int
    pointee: DType
    indices: int
    build: Callable[..., Any]


def factor_type(contraction: Contraction) -> str | None:
    """None if tensor cores cannot multiply these factors."""
    dtype = contraction.left.access.dtype
    return "tf32" if contraction.product.is_tf32 else {BF16: "bf16", F16: "f16"}.get(dtype)


def step_terms(contraction: Contraction) -> int:
    return LINE_BYTES // contraction.left.access.dtype.itemsize


def depth_major(contraction: Contraction) -> list[bool]:
    """For each factor, how its tiles lie in shared memory. TF32 has only one way."""
    factors = (contraction.left, contraction.right)
    return [factor.is_depth_major or contraction.product.is_tf32 for factor in factors]


def call_template(
    name: str,
    contraction: Contraction,
    tiling: Tiling,
    settings: Sequence[int],
    *,
    operands: Sequence[ir.Value] = (),
    more_of_place: Callable[[Place], Sequence[Lanes]] = lambda place: (),
    lambdas: Sequence[Lambda] = (),
) -> None:
    """`name<F, A, B, ROWS, COLUMNS, settings>(items, operands, locate, finish, lambdas)`."""
    frame, tile = tiling.frame, tiling.tile

    def locate(fields: Pointer, item: Lanes) -> None:
        place = tiling.locate(item)
        for number, value in enumerate([*vars(place).values(), *more_of_place(place)]):
            (fields + number).store(value)

    def finish(sums: Pointer, batch: Lanes, split: Lanes, row: Lanes, column: Lanes) -> None:
        tiling.hand_on(batch, split, row, column, sums.load(_FINISHED_LANES, aligned=True))

    majors = ("Major::k" if is_k else "Major::mn" for is_k in depth_major(contraction))
    arguments = [f"Factor::{factor_type(contraction)}", *majors, tile.rows, tile.columns, *settings]
    callee = f"{name}<{', '.join(map(str, arguments))}>"
    lambdas = [
        Lambda(PRIVATE, frame.index_dtype, 1, locate),
        Lambda(SHARED, F32, 4, finish),
        *lambdas,
    ]
    op = ir.Operation.create(
        "oar.extern",
        operands=[frame.size(tiling.items).value, *operands],
        attributes=operations.to_attributes({"callee": callee}),
        regions=len(lambdas),
    )
    for region, entry in zip(op.regions, lambdas, strict=True):
        kinds = [pointer_type(entry.space), *[lanes_type(frame.index_dtype)] * entry.indices]
        block = region.blocks.append(*kinds)
        pointer, *indices = block.arguments
        with ir.InsertionPoint(block):
            entry.build(
                Pointer(pointer, entry.pointee), *(Lanes(i, frame.index_dtype) for i in indices)
            )
