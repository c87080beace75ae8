"""How one dimension is split over the mesh.

A dimension is a product of runs, major first, and mesh axes may split each. All devices hold chunks
of one size, so that one program serves them all: what lies past the end of a run is padding.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from oarlock_dialects import sizes
from oarlock_dialects.mesh import Axes, Axis, device_count
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class Run:
    size: Size
    axes: Axes
    chunk: Size
    # There are two chunks for each device, which takes one from each end. That balances a triangle.
    folded: bool = False

    @property
    def local(self) -> Size:
        return self.chunk * (1 + self.folded)

    @property
    def padded(self) -> Size:
        return self.local * device_count(self.axes)


# Only the first run may have no axes. A dimension that is not split has no runs.
Layout = tuple[Run, ...]


def whole(size: Size) -> Run:
    return Run(size, (), size)


def evenly(size: Size, axes: Iterable[Axis], folded: bool = False) -> Layout:
    axes = tuple(axes)
    chunk = sizes.ceil_div(size, device_count(axes) * (1 + folded))
    return (Run(size, axes, chunk, folded),) if axes and size != 0 else ()


def axes_of(layout: Layout) -> Axes:
    return tuple(axis for run in layout for axis in run.axes)


def local_size(layout: Layout, size: Size) -> Size:
    return sizes.product(run.local for run in layout) if layout else size


def is_padded(layout: Layout) -> bool:
    return any(run.padded != run.size for run in layout)


def join(runs: Iterable[Run]) -> Layout:
    """The one spelling of a product of runs."""
    joined: list[Run] = []
    for run in runs:
        if run == whole(1):
            continue
        last = joined[-1] if joined else None
        if last and not run.axes:
            joined[-1] = replace(last, size=last.size * run.size, chunk=last.chunk * run.size)
        elif last and last.local == 1 and not (is_padded((last, run)) or run.folded):
            joined[-1] = Run(last.size * run.size, last.axes + run.axes, run.chunk)
        else:
            joined.append(run)
    return tuple(joined) if any(run.axes for run in joined) else ()


def product(layouts: Sequence[Layout], factors: Sequence[Size]) -> Layout:
    """The layout of a dimension, from those of its factors."""
    if len(layouts) == 1:
        return layouts[0]
    parts = (layout or (whole(size),) for layout, size in zip(layouts, factors, strict=True))
    return join(run for part in parts for run in part)


@functools.lru_cache(maxsize=1 << 12)
def factorize(layout: Layout, factors: tuple[Size, ...]) -> tuple[Layout, ...]:
    """The inverse of `product`, or else the nearest layouts that have one."""
    if len(factors) == 1 or not layout:
        return (layout,) * len(factors)
    runs, parts = list(layout), list[Layout]()
    for factor in reversed(factors):
        taken: list[Run] = []
        while factor != 1:
            run = runs.pop()
            if factor % run.size != 0:
                if run.size % factor != 0:
                    return (evenly(factors[0], axes_of(layout)), *[()] * (len(factors) - 1))
                major, run = _cut(run, factor)
                runs.append(major)
            taken.insert(0, run)
            factor //= run.size
        parts.insert(0, join(taken))
    return tuple(parts)


def _cut(run: Run, minor: Size) -> tuple[Run, Run]:
    major = run.size // minor
    if run.chunk % minor == 0:
        return replace(run, size=major, chunk=run.chunk // minor), whole(minor)
    for count in range(1, len(run.axes)):
        outer, inner = run.axes[:count], run.axes[count:]
        if device_count(outer) == major and run.padded == run.size and not run.folded:
            return Run(major, outer, 1), Run(minor, inner, run.chunk)
    if isinstance(run.chunk, int) and isinstance(minor, int):
        return replace(run, size=major, chunk=-(-run.chunk // minor)), whole(minor)
    return evenly(major, run.axes, run.folded)[0], whole(minor)


def without(layout: Layout, axes: Collection[Axis]) -> tuple[Layout, Layout] | None:
    """The layout once it is gathered over some axes, and how they split what a device then holds.

    There is none unless those are the minor axes of each run that has them.
    """
    kept, gathered = [], []
    for run in layout:
        outer = tuple(axis for axis in run.axes if axis not in axes)
        inner = run.axes[len(outer) :]
        if outer != run.axes[: len(outer)] or (outer and inner and run.folded):
            return None
        if not inner:
            kept.append(run)
            gathered.append(whole(run.local))
        elif not outer:
            kept.append(whole(run.size))
            gathered.append(run)
        else:
            kept.append(Run(run.size, outer, run.chunk * device_count(inner)))
            gathered.append(Run(kept[-1].chunk, inner, run.chunk))
    return join(kept), join(gathered)


def refinement(coarse: Layout, fine: Layout) -> Layout | None:
    """How to split what a device holds in one layout to reach another, if that is all it takes."""
    parts = without(fine, set(axes_of(fine)) - set(axes_of(coarse)))
    return parts[1] if parts and parts[0] == coarse else None


def in_blocks(layout: Layout, extent: int) -> Layout | None:
    """The layout of a dimension's blocks, unless a device's share would cut one."""
    if not layout:
        return ()
    *outer, last = layout
    if last.chunk % extent != 0 or (outer and last.size % extent != 0):
        return None
    size, chunk = sizes.ceil_div(last.size, extent), last.chunk // extent
    return join([*outer, replace(last, size=size, chunk=chunk)])
