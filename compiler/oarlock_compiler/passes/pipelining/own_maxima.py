"""Has each micro-batch scale its codes by its own maxima, since later ones' are not known yet.

That is only done for `oar.amax`, whose result chooses a scale and changes nothing but a rounding.
A history of maxima still records those of the whole batch.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from mlir import ir

from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.mesh import Axes, Axis
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import collectives
from oarlock_dialects.ranks import axes_named, mentioned_dimensions
from oarlock_dialects.rules import Kind, kind_of

_PASSING_ON = (Kind.VIEW, Kind.PIECEWISE, Kind.BARRIER)
_JOINING = ("oar.all_reduce", "oar.all_gather")


def use_own_maxima(function: ir.Operation, axis: Axis, mesh: Axes) -> None:
    body = operations.ops_in(operations.body(function))
    maxima, varying = set[ir.Value](), set[ir.Value]()
    # What depends on the maxima of all micro-batches, and on any other of their totals.
    joint, totals = set[ir.Value](), set[ir.Value]()
    readers = []
    for op in (op for op in body if op.results):
        operands, is_collective = list(op.operands), op.name in collectives.COLLECTIVES
        passes_on = is_collective or op.name == "oar.select" or kind_of(op) in _PASSING_ON
        if op.name == "oar.amax" or (passes_on and not maxima.isdisjoint(operands)):
            maxima.update(op.results)
        if is_collective and axis.name in attribute(op, "axes"):
            (joint if op.name in _JOINING and operands[0] in maxima else totals).update(op.results)
        elif axis.coordinate in mentioned_dimensions(op) or not varying.isdisjoint(operands):
            varying.update(op.results)
            readers.append(op)
        else:
            numbers = [value for value in operands if tensors.dtype(value) != dtypes.BOOL]
            if not (joint.isdisjoint(operands) or totals.isdisjoint(numbers)):
                # A scale is applied to a total, so all micro-batches must have had that one.
                return
            joint.update(() if joint.isdisjoint(operands) else op.results)
            totals.update(() if totals.isdisjoint(numbers) else op.results)
    _replace(readers, joint, axis, mesh)


def _replace(
    readers: list[ir.Operation], joint: Collection[ir.Value], axis: Axis, mesh: Axes
) -> None:
    @functools.cache
    def own(value: ir.Value) -> ir.Value:
        if value not in joint:
            return value
        op = value.owner.operation
        operands = list(map(own, op.operands))
        with op.location:
            if op.name in _JOINING and axis.name in attribute(op, "axes"):
                return _without_the_others(op, operands[0], axis, axes_named(op, mesh))
            return operations.rebuild(op, operands, tensors.shape(value))

    for op in readers:
        for position, value in enumerate(op.operands):
            if value in joint:
                with ir.InsertionPoint(op):
                    op.operands[position] = own(value)


def _without_the_others(op: ir.Operation, value: ir.Value, axis: Axis, axes: Axes) -> ir.Value:
    """What the collective would give if the other micro-batches were zeros."""
    others = tuple(other for other in axes if other != axis)
    if op.name == "oar.all_reduce":
        return collectives.all_reduce(attribute(op, "kind"), value, others) if others else value
    shape = tensors.shape(value)
    if others:
        value = ops.reshape(
            collectives.all_gather(value, others), [*(a.size for a in others), *shape]
        )
    grid, place = [*(each.size for each in axes), *shape], axes.index(axis)
    spread = ops.broadcast(value, grid, [number for number in range(len(grid)) if number != place])
    is_own = ops.compare(
        "eq", ops.iota(grid, place), ops.size(sizes.dimension(axis.coordinate), grid)
    )
    return ops.reshape(
        ops.select(is_own, spread, ops.full_like(spread, 0)), tensors.shape(op.result)
    )
