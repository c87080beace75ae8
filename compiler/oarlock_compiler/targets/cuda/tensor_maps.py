"""Describes factors to the tensor memory accelerator, where their layout allows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.cuda.templates import LINE_BYTES, PANEL_LINES
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Kernel
from oarlock_compiler.targets.gpu.image import TensorMap
from oarlock_dialects import sizes
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# A tensor map's address and strides are multiples of this. It has this many axes for batches.
_MAP_ALIGNMENT, _BATCH_AXES = 16, 2


@dataclass(frozen=True)
class Strided:
    """A factor as a tensor map sees it: the contiguous axis, the other one, and then batches."""

    factor: Factor
    along_depth: bool
    # Its offset, extents and strides, as a launch gives them.
    scalars: Sequence[Size]
    # Along the last two axes, in terms of the batch's loops.
    coordinates: Sequence[Size]

    def tensor_map(self, kernel: Kernel, count: int) -> TensorMap:
        """For tiles of so many rows or columns."""
        access = self.factor.access
        box = (
            LINE_BYTES // access.dtype.itemsize,
            count if self.along_depth else PANEL_LINES,
            1,
            1,
        )
        return TensorMap(
            kernel.buffers.index(access.source), access.dtype.itemsize, LINE_BYTES, box
        )


def strided(factor: Factor, along_depth: bool, ranges: Ranges) -> Strided | None:
    access = factor.access

    def count(loops: Sequence[str]) -> Size:
        return sizes.product(ranges.extents[loop] for loop in loops)

    def stride(loops: Sequence[str]) -> Size | None:
        """Of a row-major count over the loops."""
        step = sizes.slope(access.offset, loops[-1])
        if step is None or not sizes.names(step).isdisjoint(ranges.extents):
            return None
        for depth, loop in enumerate(loops[:-1]):
            if sizes.slope(access.offset, loop) != step * count(loops[depth + 1 :]):
                return None
        return step

    inner, outer = (factor.sum_loops, factor.own_loops)[:: 1 if along_depth else -1]
    step = stride(outer)
    if access.guards or stride(inner) != 1 or step is None or step == 0:
        return None
    start = sizes.substitute(access.offset, dict.fromkeys(ranges.extents, 0))
    of_batch = sizes.substitute(access.offset, dict.fromkeys([*inner, *outer], 0)) - start
    batches = _batch_axes(of_batch, ranges)
    if batches is None or len(batches) > _BATCH_AXES:
        return None
    offset, *strides = (size * access.dtype.itemsize for size in (start, step, *batches.values()))
    if not all(
        size % _MAP_ALIGNMENT == 0 and ranges.at_most(0, size) for size in (offset, *strides)
    ):
        return None
    spare = _BATCH_AXES - len(batches)
    last = {loop: extent - 1 for loop, extent in ranges.extents.items()}
    extents = [count(inner), count(outer), *(sizes.substitute(each, last) + 1 for each in batches)]
    scalars = [offset, *extents, *[1] * spare, *strides, *[_MAP_ALIGNMENT] * spare]
    return Strided(factor, along_depth, scalars, [*batches, *[0] * spare])


def _batch_axes(offset: Size, ranges: Ranges) -> dict[Size, Size] | None:
    """The stride of each coordinate, which is a loop or, for grouped heads, a quotient."""

    def varies(size: Size) -> bool:
        return not sizes.names(size).isdisjoint(ranges.extents)

    def rises_from_zero(atom: sizes.Atom) -> bool:
        name, operands = atom
        if name != "floordiv":
            return not operands
        loops = sizes.names(operands[0]) & set(ranges.extents)
        slopes = [sizes.slope(operands[0], loop) for loop in loops]
        return (
            not varies(operands[1])
            and sizes.substitute(operands[0], dict.fromkeys(loops, 0)) == 0
            and all(slope is not None and ranges.at_most(0, slope) for slope in slopes)
        )

    axes: dict[Size, Size] = {}
    for coefficient, atoms in sizes.terms(offset):
        varying = [atom for atom in atoms if varies(sizes.from_term((1, (atom,))))]
        if len(varying) != 1 or not rises_from_zero(varying[0]):
            return None
        coordinate = sizes.from_term((1, (varying[0],)))
        others = tuple(atom for atom in atoms if atom != varying[0])
        axes[coordinate] = axes.get(coordinate, 0) + sizes.from_term((coefficient, others))
    return axes
