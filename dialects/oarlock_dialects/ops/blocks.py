"""Views that give each block of a tensor axes of its own."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_dialects import sizes
from oarlock_dialects.formats import WHOLE, Block, block_counts
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.piecewise import pad
from oarlock_dialects.ops.slices import slice
from oarlock_dialects.ops.views import broadcast, reshape
from oarlock_dialects.sizes import Shape, Size
from oarlock_dialects.tensors import shape


@dataclass(frozen=True)
class Blocking:
    """Each axis becomes one that counts blocks and one within a block, but for those of size 1."""

    whole: Shape
    block: Block

    @property
    def _pairs(self) -> list[tuple[Size, Size]]:
        counts = block_counts(self.whole, self.block)
        return [
            (count, size if extent == WHOLE or count == 1 else extent)
            for size, count, extent in zip(self.whole, counts, self.block, strict=True)
        ]

    @property
    def _axes(self) -> list[tuple[Size, bool]]:
        """Each axis's size, and whether it lies within a block."""
        return [(n, bool(k)) for pair in self._pairs for k, n in enumerate(pair) if n != 1]

    @property
    def shape(self) -> Shape:
        return tuple(size for size, _ in self._axes)

    @property
    def inner_axes(self) -> list[int]:
        return [axis for axis, (_, is_inner) in enumerate(self._axes) if is_inner]

    @property
    def _padded(self) -> Shape:
        return tuple(map(sizes.product, self._pairs))

    def split(self, value: ir.Value, pads_with_zeros: bool = True) -> ir.Value:
        """Where any padding will do, a tensor that `join` made keeps the padding that it had."""
        if self._padded == self.whole:
            return reshape(value, self.shape)
        cut = None if pads_with_zeros else producer(value, "oar.slice")
        if cut and shape(cut.operands[0]) == self._padded and _starts_at_origin(cut):
            return reshape(cut.operands[0], self.shape)
        spare = [full - size for full, size in zip(self._padded, self.whole, strict=True)]
        return reshape(pad(value, [0] * len(spare), spare), self.shape)

    def join(self, value: ir.Value) -> ir.Value:
        value = reshape(value, self._padded)
        is_exact = self._padded == self.whole
        return value if is_exact else slice(value, [0] * len(self.whole), self.whole)

    def repeat(self, per_block: ir.Value) -> ir.Value:
        """An element for each block, over the split shape."""
        outer = [axis for axis in range(len(self.shape)) if axis not in self.inner_axes]
        return broadcast(reshape(per_block, [self.shape[a] for a in outer]), self.shape, outer)


def _starts_at_origin(cut: ir.Operation) -> bool:
    return set(attribute(cut, "starts")) <= {0} and set(attribute(cut, "steps")) <= {1}
