"""Chooses the tiles of a contraction from the processor's registers and caches."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_compiler.targets.cpu.processor import Processor

# Each row of a tile needs a general register for its address.
_TILE_ROWS = 6
# Whole tiles, and enough that a panel is fetched once for 128 tokens.
_BLOCK_ROWS = 132
# When the sum is blocked, this many panels reuse each block of the left operand.
_BLOCK_PANELS = 4
_L2_SHARE = 0.8
_STREAMS = (4, 3)


@dataclass(frozen=True)
class Tiles:
    # The accumulators: `rows` times `vectors` registers of `lanes` elements.
    rows: int
    vectors: int
    lanes: int
    # A lower tile that still keeps the multipliers busy. Mixing the two wastes at most one row.
    short_rows: int
    # A work item covers at most this many rows, and this many panels of one tile's width.
    block_rows: int
    block_panels: int
    # Steps of the sum that are done for all of an item before the next are begun.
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
