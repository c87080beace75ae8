"""What the shared GPU lowering needs to know of a chip."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_dialects.errors import CompileError

# The threads of a block, in all but the longest reductions and a target's own kernels.
BLOCK_THREADS = 256


@dataclass(frozen=True)
class Gpu:
    warp_size: int
    # Without shuffles, threads exchange values through shared memory.
    has_shuffles: bool
    # Tiles and teams are sized to keep this many busy. Any number runs them rightly.
    multiprocessors: int
    # The most that one block may have.
    shared_bytes: int
    converts_e4m3: bool = False
    # Whether its spellings have `math.exp2` for f32, within 2 units in the last place.
    has_exp2: bool = False

    def __post_init__(self) -> None:
        if self.warp_size < 1 or BLOCK_THREADS % self.warp_size or self.multiprocessors < 1:
            raise CompileError(
                f"a GPU needs a multiprocessor, and a warp size that divides {BLOCK_THREADS}"
            )
