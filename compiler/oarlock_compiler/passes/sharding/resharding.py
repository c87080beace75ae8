"""The cheapest steps from one sharding of a tensor to another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from oarlock_compiler.passes.sharding import shares
from oarlock_dialects import layouts, mesh, ops, sizes, tensors
from oarlock_dialects.layouts import Layout, axes_of
from oarlock_dialects.mesh import Axes, Axis, device_count
from oarlock_dialects.ops import collectives, reductions
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.sizes import Size

# What starting a collective costs, as bytes.
_LATENCY_BYTES = 4096
# Micro-batches run in turn. They can add to a total, but all else makes them wait for the last.
_ACROSS_MICRO_BATCHES = 1e15


@dataclass(frozen=True)
class Step:
    # A collective's name, or `slice`, or `scatter_terms`, which makes a whole value a pending one.
    kind: str
    source: Sharding
    result: Sharding
    axes: Axes
    # A dimension, and the layout of the shares that are joined along it, or cut from it.
    joined: tuple[int, Layout] = (0, ())
    cut: tuple[int, Layout] = (0, ())
    shift: int = 0


@functools.lru_cache(maxsize=1 << 12)
def plan(source: Sharding, target: Sharding) -> tuple[Step, ...]:
    """Whatever shrinks the data comes first, and whatever grows it last."""
    steps: list[Step] = []
    while source != target:
        steps.append(next(_possible_steps(source, target)))
        source = steps[-1].result
    return tuple(steps)


def is_reachable(source: Sharding, target: Sharding) -> bool:
    """A share that has travelled round a ring can only travel on."""
    return (
        source == target or not any(axis.lag for axis in source.axes) or _is_a_turn(source, target)
    )


def _is_a_turn(source: Sharding, target: Sharding) -> bool:
    """The scores of a ring have its axis twice, and so cannot be passed on."""
    is_once = len({axis.name for axis in source.axes}) == len(source.axes)
    return is_once and _at_rest(source) == _at_rest(target)


def with_lags(layout: Layout, lags: Callable[[Axis], int]) -> Layout:
    return tuple(replace(r, axes=tuple(replace(a, lag=lags(a)) for a in r.axes)) for r in layout)


def _at_rest(sharding: Sharding) -> Sharding:
    dimensions = tuple(with_lags(layout, lambda _: 0) for layout in sharding.dimensions)
    return replace(sharding, dimensions=dimensions)


def _possible_steps(now: Sharding, target: Sharding) -> Iterator[Step]:
    numbers = range(len(now.dimensions))
    if _is_a_turn(now, target):
        yield _turn_ring(now, target)
    unsettled = (now.dimensions[n] for n in numbers if now.dimensions[n] != target.dimensions[n])
    busy = {axis.name for axes in (now.pending, *map(axes_of, unsettled)) for axis in axes}
    idle = [axis for axis in target.axes if axis.name not in busy]
    for number, layout, cut in _cuts(now, target, idle):
        yield Step("slice", now, now.with_layout(number, layout), axes_of(cut), cut=(number, cut))

    kept = target.pending if target.combiner == now.combiner else ()
    if due := tuple(axis for axis in now.pending if axis not in kept):
        for number, layout, cut in _cuts(now, target, due):
            result = _reduced(now, axes_of(cut)).with_layout(number, layout)
            yield Step("reduce_scatter", now, result, axes_of(cut), cut=(number, cut))
        yield Step("all_reduce", now, _reduced(now, due), due)

    gathers = [(n, *found) for n in numbers if (found := _gather(now, target, n))]
    for source, coarse, joined in gathers:
        for number, layout, cut in _cuts(now, target, axes_of(joined)):
            if number != source and axes_of(cut) == axes_of(joined):
                result = now.with_layout(source, coarse).with_layout(number, layout)
                yield Step("all_to_all", now, result, axes_of(cut), (source, joined), (number, cut))
    for source, coarse, joined in gathers:
        result = now.with_layout(source, coarse)
        yield Step("all_gather", now, result, axes_of(joined), (source, joined))
    added = tuple(axis for axis in target.pending if axis not in now.pending)
    yield Step("scatter_terms", now, target, added)


def _turn_ring(now: Sharding, target: Sharding) -> Step:
    old, new = next(pair for pair in zip(now.axes, target.axes, strict=True) if pair[0] != pair[1])
    dimensions = (with_lags(d, lambda a: new.lag if a == old else a.lag) for d in now.dimensions)
    result = replace(now, dimensions=tuple(dimensions))
    return Step("permute", now, result, (old,), shift=(new.lag - old.lag) % old.size)


def _reduced(sharding: Sharding, axes: Collection[Axis]) -> Sharding:
    pending = tuple(axis for axis in sharding.pending if axis not in axes)
    return replace(sharding, pending=pending) if pending else sharding.settled


def _cuts(
    now: Sharding, target: Sharding, allowed: Collection[Axis]
) -> Iterator[tuple[int, Layout, Layout]]:
    """Each dimension that these axes bring nearer to the target: its new layout, and the cut."""
    for number, (old, wanted) in enumerate(zip(now.dimensions, target.dimensions, strict=True)):
        later = set(axes_of(wanted)) - set(axes_of(old)) - set(allowed)
        if (parts := layouts.without(wanted, later)) and (cut := layouts.refinement(old, parts[0])):
            yield number, parts[0], cut


def _gather(now: Sharding, target: Sharding, number: int) -> tuple[Layout, Layout] | None:
    """The least gathering after which a dimension can be cut to the target's layout."""
    old, wanted = now.dimensions[number], target.dimensions[number]
    parts = layouts.without(old, set(axes_of(old)) - set(axes_of(wanted)))
    if parts is None or layouts.refinement(parts[0], wanted) is None:
        parts = (), old
    return parts if parts[1] else None


def traffic(
    steps: Sequence[Step],
    shape: Sequence[Size],
    element_bytes: int,
    evaluate: Callable[[Size], int],
) -> float:
    """The bytes that one device sends."""
    total = 0.0
    for step in steps:
        if step.kind not in ("slice", "scatter_terms"):
            if step.kind != "all_reduce" and any(
                axis.name == mesh.MICRO_BATCH for axis in step.axes
            ):
                total += _ACROSS_MICRO_BATCHES
            larger = step.result if step.kind == "all_gather" else step.source
            count = evaluate(sizes.product(larger.local_shape(shape)))
            share = 1 if step.kind == "permute" else 1 - 1 / device_count(step.axes)
            total += _LATENCY_BYTES + count * element_bytes * share * (
                1 + (step.kind == "all_reduce")
            )
    return total


def take_step(step: Step, value: ir.Value, delivery: bool = False) -> ir.Value:
    if step.kind == "slice":
        return shares.take_share(value, *step.cut)
    if step.kind == "permute":
        return collectives.permute(value, step.axes, step.shift, cyclic=True)
    if step.kind == "all_reduce":
        return collectives.all_reduce(step.source.combiner, value, step.axes)
    if step.kind == "all_gather":
        return shares.join_shares(collectives.all_gather(value, step.axes, delivery), *step.joined)
    if step.kind == "scatter_terms":
        place = ops.size(mesh.position(step.axes), tensors.shape(value))
        nothing = reductions.identity(step.result.combiner, tensors.dtype(value))
        is_first = ops.compare("eq", place, ops.full_like(place, 0))
        return ops.select(is_first, value, ops.full_like(value, nothing))
    stacked = shares.stack_shares(value, *step.cut)
    if step.kind == "reduce_scatter":
        return collectives.reduce_scatter(step.source.combiner, stacked, step.axes)
    return shares.join_shares(collectives.all_to_all(stacked, step.axes), *step.joined)
