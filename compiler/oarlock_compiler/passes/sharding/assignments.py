"""The ways to split one op that its tensors' shardings suggest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from oarlock_compiler.passes.sharding.projection import Assignment, cut_blocks, onto_factors
from oarlock_dialects import layouts
from oarlock_dialects.layouts import Layout, axes_of
from oarlock_dialects.mesh import Axes
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Factor, Role, Signature, Window


def assign(found: Signature, wishes: Iterable[tuple[int, Sharding]]) -> Assignment:
    """Each tensor in turn, by its number, splits the factors that it can with axes still unused."""
    chosen: dict[Factor, Layout] = {}
    windowed = {d.factor for tensor in found.tensors for d in tensor if isinstance(d, Window)}
    # Experts, like what is read through windows, must be held in one run.
    in_one_run = windowed | set((found.dispatch or ())[1:])
    for number, sharding in wishes:
        for dimension, wanted in zip(found.tensors[number], sharding.dimensions, strict=True):
            for factor, layout in onto_factors(dimension, wanted).items():
                axes, old = axes_of(layout), axes_of(chosen.get(factor, ()))
                if set(axes) > set(old) and _are_unused(found, chosen, factor, axes):
                    is_plain = len(layout) == 1 and not layout[0].folded
                    needs_plain = factor in in_one_run and not is_plain
                    chosen[factor] = layouts.evenly(factor.size, axes) if needs_plain else layout
    return chosen


def _are_unused(found: Signature, chosen: Assignment, factor: Factor, axes: Axes) -> bool:
    for other, layout in chosen.items():
        is_ring = {factor, other} == set(found.ring or ()) and axes_of(layout) == axes
        may_share = is_ring or _is_dispatch(found, {factor: axes, other: axes_of(layout)})
        if other != factor and not may_share and not set(axes).isdisjoint(axes_of(layout)):
            return False
    return True


def _is_dispatch(found: Signature, pair: Mapping[Factor, Axes]) -> bool:
    if found.dispatch is None or pair.keys() != set(found.dispatch):
        return False
    rows, experts = found.dispatch
    return set(pair[experts]) <= set(pair[rows])


def candidates(
    found: Signature, wishes: Sequence[Sharding | None], leaders: Collection[int]
) -> list[Assignment]:
    """One with each tensor's wish granted first, but always after those of the `leaders`."""
    result = len(wishes) - 1
    listed = [(n, wish) for n in (result, *range(result)) if (wish := wishes[n]) and wish.axes]
    first = [entry for entry in listed if entry[0] in leaders]
    options: list[Assignment] = []
    for entry in listed:
        if (option := assign(found, [*first, entry, *listed])) not in options:
            options.append(option)
    return options or [{}]


def needing_no_rewrite(found: Signature, assignment: Assignment) -> Assignment:
    """Without the splits for which the op would have to be replaced by others."""
    cut = {blocks.factor for blocks in cut_blocks(found, assignment)}
    return {f: each for f, each in assignment.items() if f not in cut and f.role != Role.DECOMPOSED}


def pending_of(assignment: Assignment, mesh: Axes) -> tuple[Axes, str]:
    """Rows that travel to their experts leave nothing pending."""
    kept = {a for f, each in assignment.items() if f.role != Role.REDUCED for a in axes_of(each)}
    reduced = {
        factor: layout
        for factor, layout in assignment.items()
        if factor.role == Role.REDUCED and kept.isdisjoint(axes_of(layout))
    }
    names = {axis.name for layout in reduced.values() for axis in axes_of(layout)}
    return tuple(a for a in mesh if a.name in names), next((f.combiner for f in reduced), "sum")
