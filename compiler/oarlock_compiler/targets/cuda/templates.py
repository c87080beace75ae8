"""Calls a kernel template of device/, giving it lambdas that are built as IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from oarlock_compiler.targets.gpu.contraction import Contraction, Place, Tiling
from oarlock_compiler.targets.gpu.factors import Chunk, Factor
from oarlock_compiler.targets.gpu.frame import PRIVATE, Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, pointer_type
from oarlock_dialects import operations
from oarlock_dialects.dtypes import BF16, F4E2M1FN, F8E4M3FN, F8E5M2, F16, F32, I8, I32, DType

# As in device/tiles.cuh.
LINE_BYTES, PANEL_LINES, SWIZZLE_PERIOD = 128, 64, 1024
PATCH_BYTES = 16 * LINE_BYTES
FINISHED_LANES = 8
NARROW_FACTORS = {BF16: "bf16", F16: "f16"}
# The names of `Factor` in device/types.cuh.
FACTORS = {
    **NARROW_FACTORS,
    F32: "tf32",
    F8E4M3FN: "e4m3",
    F8E5M2: "e5m2",
    I8: "s8",
    F4E2M1FN: "e2m1",
}


@dataclass(frozen=True)
class Lambda:
    """It takes a pointer to some address space, and then so many indices and floats."""

    space: int
    pointee: DType
    indices: int
    build: Callable[..., Any]
    floats: int = 0


def bits_of(dtype: DType) -> int:
    return 4 if dtype == F4E2M1FN else 8 * dtype.itemsize


def step_terms(dtype: DType) -> int:
    return 8 * LINE_BYTES // bits_of(dtype)


def depth_major(contraction: Contraction) -> list[bool]:
    """For each factor, how its tiles lie in shared memory. Only 16-bit types have two ways."""
    factors = (contraction.left, contraction.right)
    return [x.is_depth_major or x.access.dtype not in NARROW_FACTORS for x in factors]


def major(is_depth_major: bool) -> str:
    return "Major::k" if is_depth_major else "Major::mn"


def plain_types(contraction: Contraction) -> list[str]:
    """`F, A, B`, for factors that are multiplied as they are stored."""
    factor = f"Factor::{FACTORS[contraction.left.access.dtype]}"
    return [factor, *map(major, depth_major(contraction))]


def scale_reader(contraction: Contraction, tiling: Tiling, factor: Factor) -> Lambda:
    """For one step of one row or column. The scale of a factor that has none is 1."""
    if factor.scales is None:
        return Lambda(PRIVATE, F32, 3, lambda scale, *_: scale.store(lanes.constant(1, F32)))
    terms, depth = factor.scales.terms, tiling.tile.depth
    scales, ranges = factor.by_blocks(contraction.ranges)

    def read(found: Pointer, batch: Lanes, index: Lanes, step: Lanes) -> None:
        at = contraction.in_batch(tiling.frame, batch).within(ranges)
        if terms >= depth:
            found.store(scales.chunk(at, index, step // (terms // depth), None, True).load())
        else:
            _copy_bytes(
                scales.chunk(at, index, step * (depth // terms), depth // terms, True), found
            )

    return Lambda(PRIVATE, scales.access.dtype, 3, read)


def _copy_bytes(chunk: Chunk, words: Pointer) -> None:
    """Into words that hold zeros. It moves whole words where it can."""
    source, count = chunk.position.aligned_run(chunk.access), chunk.position.width or 1
    if source is None:
        words.store(chunk.load())
        return

    def copy() -> None:
        if count == 2:
            words.to(I32).store(source.to(np.dtype(np.int16)).load().cast("arith.extui", I32))
        else:
            words.to(I32).store(
                source.to(I32).load(count // 4 if count > 4 else None, aligned=True)
            )

    lanes.when(chunk.is_inside, copy)


def call_template(
    name: str,
    types: Sequence[str],
    tiling: Tiling,
    settings: Sequence[int],
    *,
    operands: Sequence[ir.Value] = (),
    more_of_place: Callable[[Place], Sequence[Lanes]] = lambda place: (),
    lambdas: Sequence[Lambda] = (),
) -> None:
    """`name<types, ROWS, COLUMNS, settings>(items, operands, locate, finish, lambdas)`."""
    frame, tile = tiling.frame, tiling.tile

    def locate(fields: Pointer, item: Lanes) -> None:
        place = tiling.locate(item)
        for number, value in enumerate([*vars(place).values(), *more_of_place(place)]):
            (fields + number).store(value)

    def finish(sums: Pointer, batch: Lanes, split: Lanes, row: Lanes, column: Lanes) -> None:
        tiling.hand_on(batch, split, row, column, sums.load(FINISHED_LANES))

    arguments = [*types, tile.rows, tile.columns, *settings]
    own = [Lambda(PRIVATE, frame.index_dtype, 1, locate), Lambda(PRIVATE, tiling.dtype, 4, finish)]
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
