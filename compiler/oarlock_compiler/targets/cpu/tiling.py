"""Chooses the tiles of a contraction from the processor's registers and caches."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_dialects.sizes import Size

# Each row of a tile needs a general register for its address.
_TILE_ROWS = 6
# Whole tiles, and enough that a panel is fetched once for 128 tokens.
_BLOCK_ROWS = 132
# When the sum is blocked, this many panels reuse each block of the left operand.
_BLOCK_PANELS = 4
_L2_SHARE = 0.8
_STREAMS = (4, 3)
# Whole tiles and whole vectors.
_STRIP_ROWS = 48
_BLOCK_STRIPS = 12
_MOST_COPY_LANES = 16
_MOST_DEPTH = 768
_MOST_BLOCK_COLUMNS = 256
# The time of a broadcast from the left factor, in multiply-adds.
_LOAD_COST = 0.5
_NEGLIGIBLE_WASTE = 0.02


@dataclass(frozen=True)
class Tiles:
    # The accumulators: `rows` times `vectors` registers of `lanes` elements.
    rows: int
    vectors: int
    lanes: int
    # A lower tile that still keeps the multipliers busy. Mixing the two wastes at most one row.
    short_rows: int
    # A thread works at once on at most this many rows, and this many panels of one tile's width.
    block_rows: int
    block_panels: int
    # Steps of the sum that are done for all of those before the next are begun.
    block_depth: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tile_vectors(processor: Processor) -> int:
    """As many as fit beside one row of the right operand and one broadcast of the left."""
    return (processor.vector_registers - 1) // (_TILE_ROWS + 1)


def panel_bytes(processor: Processor) -> int:
    return tile_vectors(processor) * processor.vector_bytes


def choose_streams(panels: int) -> int:
    """For one row. Of the counts that read about as fast, one that deals out evenly to threads."""
    return next(
        (count for count in _STREAMS if panels % (2 * count) == 0), min(panels, _STREAMS[0])
    )


def choose_tiles(
    processor: Processor, element_bytes: int, depth: int, left_bytes: int = 0
) -> Tiles:
    """`depth` is the number of terms in each sum. `left_bytes` is for a narrower left factor."""
    # The block of the left operand stays in L2 while panels of the right one stream past it.
    budget = int(processor.l2_bytes * _L2_SHARE) // (left_bytes or element_bytes)
    depth_blocks = -(-depth * _BLOCK_ROWS // budget) or 1
    block_depth = -(-depth // depth_blocks) or 1
    return Tiles(
        rows=_TILE_ROWS,
        vectors=tile_vectors(processor),
        lanes=processor.vector_bytes // element_bytes,
        short_rows=_TILE_ROWS - 2,
        block_rows=_BLOCK_ROWS,
        block_panels=1 if depth_blocks == 1 else _BLOCK_PANELS,
        block_depth=block_depth,
    )


def last_panel_vectors(tiles: Tiles, columns: Size) -> int:
    """The width of the tiles of the last panel. Narrower ones are code that has to pay."""
    if not isinstance(columns, int) or not columns:
        return tiles.vectors
    needed = -(-columns // tiles.lanes)
    spare = -needed % tiles.vectors
    return tiles.vectors - (spare if spare > _NEGLIGIBLE_WASTE * needed else 0)


@dataclass(frozen=True)
class CopiedTiles:
    """Of a contraction that copies its factors as it goes."""

    rows: int
    vectors: int
    lanes: int
    # The right factor is copied in blocks of this many panels and terms.
    block_panels: int
    block_depth: int
    # The rows of a work item, and the most items whose unfinished sums are kept at once.
    strip_rows: int = _STRIP_ROWS
    block_strips: int = _BLOCK_STRIPS

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def copy_lanes(self) -> int:
        """Divides a strip's rows and a block's depth."""
        return min(self.lanes, _MOST_COPY_LANES)


def choose_copied_tiles(
    processor: Processor, element_bytes: int, rows: int, depth: int, columns: int
) -> CopiedTiles:
    """The sizes are the largest that a call may have."""
    lanes, most = processor.vector_bytes // element_bytes, tile_vectors(processor)

    def time(vectors: int) -> float:
        """A narrow tile wastes fewer lanes, but loads more for each product."""
        return _rounded_up(columns, vectors * lanes) * (1 + _LOAD_COST / vectors)

    vectors = min((count for count in (4, 2, 1) if count <= most), key=time)
    # The copied panels take half of L2, and a strip of the left factor some of the rest.
    lines = processor.l2_bytes // 2 // (vectors * processor.vector_bytes)
    block_depth = _rounded_up(_even_share(depth, min(lines // 2, _MOST_DEPTH)), _MOST_COPY_LANES)
    panels = max(1, min(lines // block_depth, _MOST_BLOCK_COLUMNS // (vectors * lanes)))
    return CopiedTiles(
        rows=_even_share(rows, _TILE_ROWS) if rows <= _STRIP_ROWS // 2 else _TILE_ROWS,
        vectors=vectors,
        lanes=lanes,
        block_panels=_even_share(-(-columns // (vectors * lanes)), panels),
        block_depth=block_depth,
    )


@dataclass(frozen=True)
class PatchTiles:
    """Of Winograd's convolution."""

    # What is transformed at once.
    channels: int
    columns: int
    # The register tiles of patches in a work item, and the items that share transformed weights.
    item_tiles: int = 5
    run_items: int = 2

    @property
    def most_patches(self) -> int:
        return self.item_tiles * self.run_items * _TILE_ROWS


def suits_winograd(pixels: int, patches: int, channels: int, columns: int) -> bool:
    """With few of any, the transforms cost more than the products that they save."""
    fills_patches = 3 * pixels > 2 * 4 * patches
    return fills_patches and patches >= 12 and min(channels, columns) >= 32


def choose_patch_tiles(processor: Processor, channels: int, columns: int) -> PatchTiles:
    """The transformed factors and the sums stay in L2."""
    most = 64 if processor.l2_bytes >= 1 << 20 else 32
    block = _rounded_up(_even_share(channels, most), processor.vector_bytes // 4)
    is_narrow = 4 * _rounded_up(columns, 32) <= 3 * _rounded_up(columns, 64)
    return PatchTiles(block, 32 if is_narrow else 64)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return -(-total // -(-total // most))
