"""The tier for sm_80 and later, which takes any layout: see device/mma_gemm.cuh."""

from __future__ import annotations

import functools
from collections.abc import Callable

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.templates import LINE_BYTES, SWIZZLE_PERIOD, Lambda
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier, Tiling, suffix_of
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import SHARED, Frame
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS, Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import operations
from oarlock_dialects.dtypes import DType

MOST_STAGES = 4
# Warps stand in two rows, and each has this many columns of the tile.
_WARP_COLUMNS = 32


def mma_tier(contraction: Contraction, architecture: Architecture) -> Tier:
    tiles = mma_tiles(contraction, contraction.left.access.dtype)
    return Tier(tiles, functools.partial(_build, architecture))


def mma_tiles(contraction: Contraction, dtype: DType) -> list[Tile]:
    depth = templates.step_terms(dtype)
    width = choose_width(contraction.shape.columns, (128, 64), contraction.ranges)
    return [Tile(128, width, depth), Tile(64, 64, depth)]


def new_frame(contraction: Contraction, variant: Variant) -> Frame:
    assert variant.tile is not None
    warps = 2 * variant.tile.columns // _WARP_COLUMNS
    return Frame(contraction.kernel, 32 * warps, suffix_of("mma", variant))


def _build(
    architecture: Architecture, contraction: Contraction, variant: Variant
) -> list[LaunchShape]:
    frame = new_frame(contraction, variant)
    tiling = Tiling(contraction, variant, frame)
    stage_bytes = (tiling.tile.rows + tiling.tile.columns) * LINE_BYTES
    stages = min(MOST_STAGES, (architecture.shared_bytes - SWIZZLE_PERIOD) // stage_bytes)
    frame.shared_bytes = SWIZZLE_PERIOD + stages * stage_bytes
    factors = zip(
        (contraction.left, contraction.right), templates.depth_major(contraction), strict=True
    )
    in_batch = functools.partial(contraction.in_batch, frame)
    fetches = [fetcher(in_batch, factor, along_depth) for factor, along_depth in factors]
    with frame.building():
        types = templates.plain_types(contraction)
        templates.call_template("mma_gemm", types, tiling, [stages], lambdas=fetches)
    return tiling.launches()


def fetcher(in_batch: Callable[[Lanes], Position], factor: Factor, along_depth: bool) -> Lambda:
    """For one chunk: an asynchronous copy if it is one aligned run, or else through registers."""
    access = factor.access

    def fetch(shared: Pointer, batch: Lanes, index: Lanes, term: Lanes) -> None:
        width = WIDEST_ACCESS // access.dtype.itemsize
        chunk = factor.chunk(in_batch(batch), index, term, width, along_depth)
        source = chunk.position.aligned_run(access)
        if source is None:
            shared.store(chunk.load(), aligned=True)
            return
        is_data = chunk.position.holds(access.guards)
        is_inside = chunk.is_inside if is_data is None else chunk.is_inside & is_data
        source = source.unless(~is_inside, chunk.position.frame.operands[access.source])
        operands = [shared.address, source.address, is_inside.value]
        operations.create("oar.extern", operands, [], callee="copy_async")

    return Lambda(SHARED, access.dtype, 3, fetch)
