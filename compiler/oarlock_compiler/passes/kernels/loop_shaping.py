"""Splits and merges a kernel's loops, so that its addresses are linear and its loops long."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from oarlock_compiler.passes.kernels.loops import KernelLoops
from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

_MOST_SPLITS = 16


@dataclass(eq=False)
class Formula:
    """A size that the kernel computes. Reshaping the loops rewrites it in place."""

    size: Size


# Whether a formula may split a loop, leaving an inner loop of some extent.
MaySplit = Callable[[Formula, str, Size], bool]


def split_loops(
    loops: KernelLoops, nests: Sequence[list[str]], formulas: Sequence[Formula], may_split: MaySplit
) -> None:
    """Where `floordiv(i, n)` is used and n divides the extent, i becomes `n*outer + inner`."""
    homes = {name: nest for nest in nests for name in nest}
    for _ in range(_MOST_SPLITS):
        candidates = (
            (name, inner)
            for formula in formulas
            for name, inner in _divided_loops(formula.size)
            if name in homes and may_split(formula, name, inner)
            if loops.ranges.extents[name] % inner == 0 and loops.ranges.extents[name] != inner
        )
        if (chosen := next(candidates, None)) is None:
            return
        name, inner = chosen
        parts = [loops.variable(loops.ranges.extents[name] // inner), loops.variable(inner)]
        nest = homes.pop(name)
        nest[nest.index(name) : nest.index(name) + 1] = parts
        homes.update(dict.fromkeys(parts, nest))
        whole = {name: sizes.dimension(parts[0]) * inner + sizes.dimension(parts[1])}
        for formula in formulas:
            formula.size = loops.ranges.simplify(sizes.substitute(formula.size, whole))


def _divided_loops(size: Size) -> Iterator[tuple[str, Size]]:
    """Each variable under a division, and how many of its steps make one step of the quotient."""
    for operator, operands in sizes.atoms(size):
        if operator == "floordiv" and operands:
            dividend, divisor = operands
            for name in sorted(sizes.names(dividend)):
                step = sizes.slope(dividend, name)
                if step is None or (isinstance(step, int) and step <= 0):
                    continue
                if divisor % step == 0 and divisor != step:
                    yield name, divisor // step


def merge_loops(loops: KernelLoops, nest: list[str], formulas: Sequence[Formula]) -> None:
    """Joins neighbours that every formula uses only as `outer*extent + inner`."""
    for position in reversed(range(1, len(nest))):
        outer, inner = nest[position - 1 : position + 1]
        outer_extent, inner_extent = loops.extents([outer, inner])
        whole = {inner: sizes.dimension(outer) * inner_extent + sizes.dimension(inner)}
        shortened = [sizes.substitute(formula.size, {outer: 0}) for formula in formulas]
        if all(
            loops.ranges.simplify(sizes.substitute(short, whole)) == formula.size
            for short, formula in zip(shortened, formulas, strict=True)
        ):
            merged = loops.variable(outer_extent * inner_extent)
            nest[position - 1 : position + 1] = [merged]
            for short, formula in zip(shortened, formulas, strict=True):
                formula.size = sizes.substitute(short, {inner: sizes.dimension(merged)})
