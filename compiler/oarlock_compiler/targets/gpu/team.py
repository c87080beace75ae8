"""Threads of a block that share one reduction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_dialects.dtypes import BOOL, I32

Combine = Callable[[Lanes, Lanes], Lanes]
# Each round through shared memory joins at most 2**this partial results.
_BITS_IN_A_ROUND = 3


def vector_of(scalars: Sequence[Lanes]) -> Lanes:
    dtype, width = scalars[0].dtype, len(scalars)
    values = [scalar.value for scalar in scalars]
    op = ir.Operation.create("vector.from_elements", [lanes_type(dtype, width)], values)
    return Lanes(op.result, dtype, width)


class Team:
    """Its members are neighbours, or else the teams are interleaved. `size` is a power of two."""

    def __init__(self, frame: Frame, size: int, is_interleaved: bool) -> None:
        self._frame, self._thread = frame, frame.thread()
        self.size = size
        self.in_a_block = frame.threads // size
        self._stride = self.in_a_block if is_interleaved else 1
        self.member = self._thread // self._stride % size
        self.number = self._thread % self.in_a_block if is_interleaved else self._thread // size

    def all_reduce(self, value: Lanes, combine: Combine) -> Lanes:
        """Every thread of the block must get here. All members get the very same result."""
        gpu = self._frame.gpu
        # The bits of a thread's number in which members differ.
        bits = [self._stride << shift for shift in range(self.size.bit_length() - 1)]
        while bits and bits[0] < gpu.warp_size and gpu.has_shuffles and value.width is None:
            value = combine(value, self._shuffle(value, bits.pop(0)))
        for first in range(0, len(bits), _BITS_IN_A_ROUND):
            value = self._exchange(value, combine, bits[first : first + _BITS_IN_A_ROUND])
        return value

    def all_reduce_lanes(self, vector: Lanes, combine: Combine) -> Lanes:
        """As `all_reduce`, but a lane at a time, so that shuffles can do it."""
        numbers = range(vector.width or 1)
        return vector_of([self.all_reduce(vector.lane(number), combine) for number in numbers])

    def _shuffle(self, value: Lanes, bit: int) -> Lanes:
        settings = (
            lanes.constant(number, I32).value for number in (bit, self._frame.gpu.warp_size)
        )
        op = ir.Operation.create(
            "gpu.shuffle",
            [value.value.type, lanes_type(BOOL)],
            [value.value, *settings],
            {"mode": ir.Attribute.parse("#gpu<shuffle_mode xor>")},
        )
        return Lanes(op.results[0], value.dtype)

    def _exchange(self, value: Lanes, combine: Combine, bits: Sequence[int]) -> Lanes:
        frame, width = self._frame, value.width or 1
        slots = frame.shared(value.dtype, frame.threads * width, reused_as="exchange")
        (slots + self._thread * width).store(value, aligned=True)
        frame.barrier()
        first = slots + (self._thread & ~sum(bits)) * width
        result = first.load(value.width, aligned=True)
        for other in range(1, 2 ** len(bits)):
            result = combine(
                result, (first + other * bits[0] * width).load(value.width, aligned=True)
            )
        frame.barrier()
        return result
