"""The loops of one kernel, as variables in the algebra of sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from oarlock_dialects import sizes, tensors
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size


def loop_name(position: int) -> str:
    """What the sizes of `oar.load`, `oar.read` and `oar.evaluate` call a loop or an axis."""
    return f"_i{position}"


def value_name(position: int) -> str:
    """What they call an operand."""
    return f"_v{position}"


def rename(size: Size, old: Iterable[str], new: Iterable[str]) -> Size:
    return sizes.substitute(size, dict(zip(old, map(sizes.dimension, new), strict=False)))


class KernelLoops:
    """A loop for each axis of the kernel's result, and more for its reductions.

    An extent of 1 gets no loop, unless `keeps_all` is true.
    """

    def __init__(self, ranges: Ranges, shape: Sequence[Size], keeps_all: bool = False) -> None:
        self._keeps_all = keeps_all
        self.ranges = ranges.with_loops({})
        self._reductions: list[str] = []
        self.index = tuple(self.reduce_over(size) for size in shape)
        # The loops over the result, outermost first.
        self.parallel = self.take_reductions()

    def variable(self, extent: Size) -> str:
        """A new name for a value in [0, extent)."""
        name = f"_{len(self.ranges.extents)}"
        self.ranges.extents[name] = extent
        return name

    def reduce_over(self, extent: Size) -> Size:
        if extent == 1 and not self._keeps_all:
            return 0
        self._reductions.append(self.variable(extent))
        return sizes.dimension(self._reductions[-1])

    def take_reductions(self) -> tuple[str, ...]:
        """The loops that `reduce_over` has made since the last call."""
        taken, self._reductions = tuple(self._reductions), []
        return taken

    def covers(self, index: Sequence[Size], value: ir.Value) -> bool:
        """Whether some outer loops visit each element of a value once, in row-major order."""
        scope = enclosing(self.parallel, index)
        offset = self.ranges.simplify(sizes.flatten_index(index, tensors.shape(value)))
        steps = sizes.flatten_index(list(map(sizes.dimension, scope)), self.extents(scope))
        is_as_large = sizes.product(self.extents(scope)) == tensors.element_count(value)
        return bool(scope) and is_as_large and offset == steps

    def walk(self, value: ir.Value) -> tuple[Size, ...] | None:
        """The index with which some outer loops cover a value, if any do."""
        for depth in reversed(range(len(self.parallel) + 1)):
            scope = self.parallel[:depth]
            if sizes.product(self.extents(scope)) == tensors.element_count(value):
                steps = list(map(sizes.dimension, scope))
                if [size for size in tensors.shape(value) if size != 1] == self.extents(scope):
                    return tuple(0 if size == 1 else steps.pop(0) for size in tensors.shape(value))
                offset = sizes.flatten_index(steps, self.extents(scope))
                return self.ranges.unflatten(offset, tensors.shape(value))
        return None

    def bearing_on(self, index: Sequence[Size], guards: Iterable[Size]) -> tuple[Size, ...]:
        """Leaves out the guards on other loops than the index's: it is valid even if they fail."""
        used = sizes.names_in(index)
        named = ((guard, sizes.names(guard) & self.ranges.extents.keys()) for guard in guards)
        return tuple(guard for guard, loops in named if not loops or loops & used)

    def extents(self, names: Iterable[str]) -> list[Size]:
        return [self.ranges.extents[name] for name in names]


def enclosing(scope: Sequence[str], index: Iterable[Size]) -> tuple[str, ...]:
    """The loops up to the innermost that an index uses. Its value stays fixed inside the others."""
    used = sizes.names_in(index)
    depth = max((depth + 1 for depth, name in enumerate(scope) if name in used), default=0)
    return tuple(scope[:depth])
