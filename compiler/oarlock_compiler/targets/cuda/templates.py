"""Calls a kernel template of device/, giving it lambdas that are built as IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from oarlock_compiler.targets.gpu.contraction import Contraction, Place, Tiling
from oarlock_compiler.targets.gpu.frame import PRIVATE, SHARED, Frame
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, pointer_type
from oarlock_dialects import operations
from oarlock_dialects.dtypes import BF16, F16, F32, DType

# As in device/tiles.cuh.
LINE_BYTES, PANEL_LINES, SWIZZLE_PERIOD = 128, 64, 1024
PATCH_BYTES = 16 * 40 * 4
FINISHED_LANES = 8
NARROW_FACTORS = {BF16: "bf16", F16: "f16"}


@dataclass(frozen=True)
class Lambda:
    """It takes a pointer to some address space, and then so many indices and floats."""

    space: int
    pointee: DType
    indices: int
    build: Callable[..., Any]
    floats: int = 0


def factor_type(contraction: Contraction) -> str | None:
    """None if tensor cores cannot multiply these factors."""
    dtype = contraction.left.access.dtype
    return "tf32" if contraction.product.is_tf32 else NARROW_FACTORS.get(dtype)


def step_terms(contraction: Contraction) -> int:
    return LINE_BYTES // contraction.left.access.dtype.itemsize


def depth_major(contraction: Contraction) -> list[bool]:
    """For each factor, how its tiles lie in shared memory. TF32 has only one way."""
    factors = (contraction.left, contraction.right)
    return [factor.is_depth_major or contraction.product.is_tf32 for factor in factors]


def major(is_depth_major: bool) -> str:
    return "Major::k" if is_depth_major else "Major::mn"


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
        tiling.hand_on(batch, split, row, column, sums.load(FINISHED_LANES, aligned=True))

    majors = map(major, depth_major(contraction))
    arguments = [f"Factor::{factor_type(contraction)}", *majors, tile.rows, tile.columns, *settings]
    own = [Lambda(PRIVATE, frame.index_dtype, 1, locate), Lambda(SHARED, F32, 4, finish)]
    call(frame, name, arguments, [frame.size(tiling.items).value, *operands], [*own, *lambdas])


def call(
    frame: Frame,
    name: str,
    settings: Sequence[object],
    operands: Sequence[ir.Value],
    lambdas: Sequence[Lambda],
) -> None:
    """`name<settings>(operands, lambdas)`."""
    callee = f"{name}<{', '.join(map(str, settings))}>"
    op = ir.Operation.create(
        "oar.extern",
        operands=list(operands),
        attributes=operations.to_attributes({"callee": callee}),
        regions=len(lambdas),
    )
    for region, entry in zip(op.regions, lambdas, strict=True):
        kinds = [*[frame.index_dtype] * entry.indices, *[F32] * entry.floats]
        block = region.blocks.append(pointer_type(entry.space), *map(lanes_type, kinds))
        pointer, *numbers = block.arguments
        with ir.InsertionPoint(block):
            entry.build(Pointer(pointer, entry.pointee), *map(Lanes, numbers, kinds))
