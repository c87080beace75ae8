"""The best rates that a device has been measured to reach, and the least time that they allow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    # By precision, operations a second in a large matmul.
    flops: Mapping[str, float]
    # By the bytes that a kernel touches, bytes a second.
    bandwidths: Mapping[int, float]

    def bandwidth(self, working_set: int) -> float | None:
        """For data that stays in whichever cache holds so many bytes.

        It is never less than for a larger set: a small kernel's time is mostly its launch.
        """
        held = max((size for size in self.bandwidths if size <= working_set), default=0)
        return max((rate for size, rate in self.bandwidths.items() if size >= held), default=None)

    def memory_seconds(self, weight_bytes: int, other_bytes: int, footprint: int) -> float | None:
        """A weight was last read a call ago, with `footprint` bytes touched since.

        Activations have just been written, so only their own size decides where they are.
        """
        slow, fast = self.bandwidth(footprint), self.bandwidth(other_bytes)
        return weight_bytes / slow + other_bytes / fast if slow and fast else None
