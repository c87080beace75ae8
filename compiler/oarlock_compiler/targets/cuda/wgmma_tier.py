"""The tier for sm_90, for factors that a tensor map can describe: see device/wgmma_gemm.cuh."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.base import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.templates import (
    LINE_BYTES,
    PANEL_LINES,
    PATCH_BYTES,
    SWIZZLE_PERIOD,
)
from oarlock_compiler.targets.gpu.contraction import (
    Contraction,
    Place,
    Tier,
    Tiling,
    suffix_of,
)
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.image import TensorMap
from oarlock_compiler.targets.gpu.tiling import Tile, Variant, choose_width
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

_WARPGROUP_THREADS, _WARPGROUP_ROWS = 128, 64
_MOST_STAGES = 8
_BARRIER_BYTES = 2 * _MOST_STAGES * 8
# A tensor map's address and strides are multiples of this. It has this many axes for batches.
_MAP_ALIGNMENT, _BATCH_AXES = 16, 2


@dataclass(frozen=True)
class _Strided:
    """A factor as a tensor map sees it: the contiguous axis, the other one, and then batches."""

    offset_bytes: Size
    extents: Sequence[Size]
    stride_bytes: Sequence[Size]
    # None for an axis that is not needed.
    batch_loops: Sequence[str | None]


def wgmma_tier(contraction: Contraction, architecture: Architecture) -> Tier | None:
    factors = zip(
        (contraction.left, contraction.right), templates.depth_major(contraction), strict=True
    )
    views = [view for factor, major in factors if (view := _strided(contraction, factor, major))]
    if len(views) < 2 or not contraction.ranges.at_most(1, contraction.shape.depth):
        return None
    depth = templates.step_terms(contraction)
    width = choose_width(contraction.shape.columns, (256, 128, 64), contraction.ranges)
    widths = dict.fromkeys((width, min(width, 128)))
    tiles = [*(Tile(128, columns, depth) for columns in widths), Tile(64, 64, depth)]
    return Tier(tiles, functools.partial(_build, architecture, views))


def _strided(contraction: Contraction, factor: Factor, along_depth: bool) -> _Strided | None:
    access, ranges = factor.access, contraction.ranges

    def stride(loops: Sequence[str]) -> Size | None:
        """Of a row-major count over the loops."""
        step = sizes.slope(access.offset, loops[-1])
        if step is None or not sizes.names(step).isdisjoint(ranges.extents):
            return None
        for depth, loop in enumerate(loops[:-1]):
            if sizes.slope(access.offset, loop) != step * contraction.count(loops[depth + 1 :]):
                return None
        return step

    inner, outer = (factor.sum_loops, factor.own_loops)[:: 1 if along_depth else -1]
    batches = [loop for loop in contraction.batch_loops if loop in access.loops]
    axes = [outer, *([loop] for loop in batches)]
    strides = [
        step * access.dtype.itemsize for loops in axes if (step := stride(loops)) not in (None, 0)
    ]
    if (
        access.guards
        or stride(inner) != 1
        or len(strides) < len(axes)
        or len(batches) > _BATCH_AXES
    ):
        return None
    offset = (
        sizes.substitute(access.offset, dict.fromkeys(ranges.extents, 0)) * access.dtype.itemsize
    )
    if not all(
        size % _MAP_ALIGNMENT == 0 and ranges.at_most(0, size) for size in (offset, *strides)
    ):
        return None
    spare = _BATCH_AXES - len(batches)
    extents = [*map(contraction.count, (inner, *axes)), *[1] * spare]
    return _Strided(
        offset, extents, [*strides, *[_MAP_ALIGNMENT] * spare], [*batches, *[None] * spare]
    )


def _tensor_map(
    contraction: Contraction, factor: Factor, along_depth: bool, count: int
) -> TensorMap:
    itemsize = factor.access.dtype.itemsize
    box = (LINE_BYTES // itemsize, count if along_depth else PANEL_LINES, 1, 1)
    return TensorMap(
        contraction.kernel.buffers.index(factor.access.source), itemsize, LINE_BYTES, box
    )


def _build(
    architecture: Architecture,
    views: Sequence[_Strided],
    contraction: Contraction,
    variant: Variant,
) -> list[LaunchShape]:
    tile = variant.tile
    assert tile is not None
    left_major, right_major = templates.depth_major(contraction)
    maps = [
        _tensor_map(contraction, contraction.left, left_major, tile.rows),
        _tensor_map(contraction, contraction.right, right_major, tile.columns),
    ]
    consumers = tile.rows // _WARPGROUP_ROWS
    frame = Frame(
        contraction.kernel, (1 + consumers) * _WARPGROUP_THREADS, suffix_of("wgmma", variant), maps
    )
    tiling = Tiling(contraction, variant, frame)
    stage_bytes = (tile.rows + tile.columns) * LINE_BYTES
    other_bytes = SWIZZLE_PERIOD + 4 * consumers * PATCH_BYTES + _BARRIER_BYTES
    stages = min(_MOST_STAGES, (architecture.shared_bytes - other_bytes) // stage_bytes)
    frame.shared_bytes, frame.is_persistent = other_bytes + stages * stage_bytes, True

    def coordinates(place: Place) -> list[Lanes]:
        at = contraction.in_batch(frame, place.batch)
        return [
            at.values[loop] if loop else frame.index(0)
            for view in views
            for loop in view.batch_loops
        ]

    with frame.building():
        templates.call_template(
            "wgmma_gemm",
            contraction,
            tiling,
            [stages],
            operands=frame.tensor_maps,
            more_of_place=coordinates,
        )
    return tiling.launches(
        [s for v in views for s in (v.offset_bytes, *v.extents, *v.stride_bytes)]
    )
