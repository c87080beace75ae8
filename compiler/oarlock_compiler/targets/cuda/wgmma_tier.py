"""The tier for sm_90, for factors that a tensor map can describe: see device/wgmma_gemm.cuh.

FP8 has a template of its own, device/wgmma_fp8_gemm.cuh, which promotes its sums.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.instructions import FP8, has_column_scales
from oarlock_compiler.targets.cuda.templates import (
    LINE_BYTES,
    PATCH_BYTES,
    SWIZZLE_PERIOD,
)
from oarlock_compiler.targets.cuda.tensor_maps import Strided, strided
from oarlock_compiler.targets.gpu.contraction import (
    Contraction,
    Place,
    Tier,
    Tiling,
    suffix_of,
)
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects.dtypes import F32

_WARPGROUP_THREADS, _WARPGROUP_ROWS = 128, 64
_MOST_STAGES = 8
_BARRIER_BYTES = 2 * _MOST_STAGES * 8
# With FP8, a stage has a scale for each row, and for each column or each of so many panels.
_PANEL_SCALES = 2


def wgmma_tier(contraction: Contraction, architecture: Architecture) -> Tier | None:
    factors = zip(
        (contraction.left, contraction.right), templates.depth_major(contraction), strict=True
    )
    views = [
        view for factor, major in factors if (view := strided(factor, major, contraction.ranges))
    ]
    if len(views) < 2 or not contraction.ranges.at_most(1, contraction.shape.depth):
        return None
    depth = templates.step_terms(contraction.left.access.dtype)
    # The widest tile has no registers left for a scale of each column.
    choices = (128, 64) if has_column_scales(contraction) else (256, 128, 64)
    width = choose_width(contraction.shape.columns, choices, contraction.ranges)
    widths = dict.fromkeys((width, min(width, 128)))
    tiles = [*(Tile(128, columns, depth) for columns in widths), Tile(64, 64, depth)]
    return Tier(tiles, functools.partial(_build, architecture, views))


def _build(
    architecture: Architecture,
    views: Sequence[Strided],
    contraction: Contraction,
    variant: Variant,
) -> list[LaunchShape]:
    tile = variant.tile
    assert tile is not None
    counts = (tile.rows, tile.columns)
    maps = [view.tensor_map(contraction.kernel, n) for view, n in zip(views, counts, strict=True)]
    consumers = tile.rows // _WARPGROUP_ROWS
    frame = Frame(
        contraction.kernel, (1 + consumers) * _WARPGROUP_THREADS, suffix_of("wgmma", variant), maps
    )
    tiling = Tiling(contraction, variant, frame)
    factors, by_column = (contraction.left, contraction.right), has_column_scales(contraction)
    is_fp8 = contraction.left.access.dtype in FP8
    scale_bytes = (
        is_fp8 * (tile.rows + (tile.columns if by_column else _PANEL_SCALES)) * F32.itemsize
    )
    stage_bytes = (tile.rows + tile.columns) * LINE_BYTES + scale_bytes
    other_bytes = SWIZZLE_PERIOD + 4 * consumers * PATCH_BYTES + _BARRIER_BYTES
    stages = min(_MOST_STAGES, (architecture.shared_bytes - other_bytes) // stage_bytes)
    frame.shared_bytes, frame.is_persistent = other_bytes + stages * stage_bytes, True

    def coordinates(place: Place) -> list[Lanes]:
        at = contraction.in_batch(frame, place.batch)
        return [at.size(size) for view in views for size in view.coordinates]

    call = functools.partial(
        templates.call_template, operands=frame.tensor_maps, more_of_place=coordinates
    )
    with frame.building():
        if is_fp8:
            has_scales = int(any(factor.scales for factor in factors))
            readers = [templates.scale_reader(contraction, tiling, factor) for factor in factors]
            types = [f"Factor::{templates.FACTORS[factor.access.dtype]}" for factor in factors]
            settings = [stages, has_scales, int(by_column)]
            call("wgmma_fp8_gemm", types, tiling, settings, lambdas=readers)
        else:
            call("wgmma_gemm", templates.plain_types(contraction), tiling, [stages])
    return tiling.launches([size for view in views for size in view.scalars])
