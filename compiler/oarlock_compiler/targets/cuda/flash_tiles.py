"""Chooses the tier and the tiles of flash attention on tensor cores."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.templates import LINE_BYTES, PATCH_BYTES, SWIZZLE_PERIOD
from oarlock_dialects.ops.attending import TILE

_WARP_QUERIES, _PATCH_COLUMNS, _LINE_TERMS = 16, 32, 64
# For mbarriers and votes.
_BOOKKEEPING_BYTES = 256
# As in device/wgmma_fp8_flash.cuh. A key and its value have a scale each.
_FP8_KEYS, _FP8_STAGES, _SCALE_BYTES = LINE_BYTES, 3, 8
# As in device/mma_flash_gradient.cuh. Each of its two stages describes its queries.
GRADIENT_THREADS, _DESCRIPTION_BYTES = 32 * TILE // _WARP_QUERIES, 16


@dataclass(frozen=True)
class FlashTiles:
    tier: str
    # Those of a block, and those of a step.
    queries: int
    keys: int
    # The values' width, padded.
    width: int
    threads: int
    shared_bytes: int
    query_stages: int = 1


def choose_flash_tiles(
    architecture: Architecture, depth: int, width: int, most_queries: int, is_strided: bool
) -> FlashTiles:
    """For operands of 16 bits. They are strided if tensor maps can describe them all."""
    choices = _wgmma_tiles if architecture.has_wgmma and is_strided else _mma_tiles
    heights = [2 * TILE, TILE] if most_queries > TILE else [TILE]
    every = (tiles for height in heights for tiles in choices(height, depth, width))
    return next(tiles for tiles in every if tiles.shared_bytes <= architecture.shared_bytes)


def choose_fp8_flash_tiles(
    architecture: Architecture, depth: int, width: int, most_queries: int
) -> FlashTiles:
    queries, padded = (TILE if count <= TILE else 2 * TILE for count in (most_queries, width))
    warps, row_bytes = queries // _WARP_QUERIES, math.ceil(depth / LINE_BYTES) * LINE_BYTES
    rings = _FP8_STAGES * _FP8_KEYS * (row_bytes + padded + _SCALE_BYTES)
    fixed = SWIZZLE_PERIOD + warps * PATCH_BYTES + _BOOKKEEPING_BYTES + rings
    stages = min(2, (architecture.shared_bytes - fixed) // (queries * row_bytes))
    shared_bytes = fixed + stages * queries * row_bytes
    return FlashTiles("wgmma", queries, _FP8_KEYS, padded, 128 + 32 * warps, shared_bytes, stages)


def gradient_shared_bytes(depth: int, width: int) -> int:
    """For a block's own rows, and two stages of the others."""
    rows = 3 * (_row_bytes(depth) + _row_bytes(width)) + 2 * _DESCRIPTION_BYTES
    return SWIZZLE_PERIOD + TILE * rows


def _row_bytes(count: int) -> int:
    return math.ceil(count / _LINE_TERMS) * LINE_BYTES


def _mma_tiles(queries: int, depth: int, width: int) -> list[FlashTiles]:
    padded = math.ceil(width / _PATCH_COLUMNS) * _PATCH_COLUMNS
    tiles = (queries + TILE) * _row_bytes(depth) + TILE * _row_bytes(width)
    threads, shared_bytes = (
        32 * queries // _WARP_QUERIES,
        SWIZZLE_PERIOD + tiles + _BOOKKEEPING_BYTES,
    )
    return [FlashTiles("mma", queries, TILE, padded, threads, shared_bytes)]


def _wgmma_tiles(queries: int, depth: int, width: int) -> list[FlashTiles]:
    """From the best to the smallest."""
    padded = next(columns for columns in (64, 128, 256) if width <= columns)
    warps = queries // _WARP_QUERIES
    fixed = SWIZZLE_PERIOD + warps * PATCH_BYTES + _BOOKKEEPING_BYTES

    def tiles(keys: int, query_stages: int) -> FlashTiles:
        rings = (query_stages * queries + 2 * keys) * _row_bytes(depth) + 2 * keys * 2 * padded
        threads = 128 + 32 * warps
        return FlashTiles("wgmma", queries, keys, padded, threads, fixed + rings, query_stages)

    # The widest sums leave registers for only one tile of scores.
    steps = [2 * TILE, TILE] if padded < 256 else [TILE]
    return [tiles(keys, query_stages) for keys in steps for query_stages in (2, 1)]
