"""What a backend says of its chip."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError


@dataclass(frozen=True)
class Chip:
    # An op with an operand or a result of another dtype runs on the CPU. None admits them all.
    dtypes: Collection[DType] | None = None
    # The threads that run in lockstep.
    warp_size: int = 1
    # The bytes of each on-chip memory that one block or core has, such as "shared".
    memories: Mapping[str, int] = field(default_factory=dict)
    # Each buffer starts at a multiple of this many bytes from the start of its allocation.
    alignment: int = 16

    def __post_init__(self) -> None:
        for name, number in {"warp size": self.warp_size, "alignment": self.alignment}.items():
            if number < 1 or number & (number - 1):
                raise CompileError(f"a chip's {name} must be a power of two, not {number}")
