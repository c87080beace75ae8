"""Reads and writes at positions that are data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build, producer, rebuild
from oarlock_dialects.ops.reductions import UFUNCS
from oarlock_dialects.ops.sources import iota, positions_along, result_shape
from oarlock_dialects.ops.views import (
    broadcast,
    changes_only_unit_axes,
    inverse,
    long_axes,
    reshape,
    transpose,
)
from oarlock_dialects.rules import InvalidValueError, Kind, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, factors_for, signature
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape


def _split(
    positions: Sequence[ir.Value | int], indexed: ir.Value, count: Size
) -> tuple[list[ir.Value], tuple[int, ...]]:
    indices = [position for position in positions if not isinstance(position, int)]
    if count != 0 and tensors.element_count(indexed) == 0:
        raise CompileError("an empty tensor cannot be indexed")
    return indices, tuple(position if isinstance(position, int) else -1 for position in positions)


def gather(source: ir.Value, positions: Sequence[ir.Value | int], wrap: bool = False) -> ir.Value:
    """For each source axis, int64 indices in the result's shape, or the result axis it follows."""
    first = next(position for position in positions if not isinstance(position, int))
    indices, axes = _split(positions, source, tensors.element_count(first))
    return build("gather", [source, *indices], shape(first), dtype(source), axes=axes, wrap=wrap)


def _positions(
    op: ir.Operation, indexed: Array, indices: Sequence[Array], domain: Sequence[int]
) -> tuple[Array, ...]:
    remaining = iter(indices)
    positions = []
    for size, axis in zip(indexed.shape, attribute(op, "axes"), strict=True):
        position = next(remaining) if axis == -1 else positions_along(domain, axis)
        bad = (position < (-size if attribute(op, "wrap") else 0)) | (position >= size)
        if bad.any():
            raise InvalidValueError(f"index {position[bad][0]} is out of range for size {size}")
        positions.append(position)
    return tuple(positions)


def _gather_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    domain = result_shape(op, dimensions)
    return np.broadcast_to(operands[0][_positions(op, operands[0], operands[1:], domain)], domain)


def _factors(
    op: ir.Operation, positions: ir.Value, indexed_role: Role
) -> tuple[list[Factor], list[Factor]]:
    """Of the tensor that is indexed, and of the positions."""
    axes = attribute(op, "axes")
    domain = factors_for(positions, [axis for axis in axes if axes.count(axis) > 1])
    combiner = "max" if dtype(op.result) == dtypes.BOOL else "sum"
    indexed = [
        Factor(size, indexed_role, combiner) if axis == -1 else domain[axis]
        for size, axis in zip(shape(op.operands[0]), axes, strict=True)
    ]
    return indexed, domain


class _Places:
    """Reads and writes other tensors at the positions of a gather or a scatter."""

    def __init__(self, op: ir.Operation) -> None:
        self._indices = list(op.operands)[1 + (op.name == "oar.scatter") :]
        self._settings = {name: attribute(op, name) for name in ("axes", "wrap")}
        self._shape = shape(op.result if op.name == "oar.gather" else op.operands[1])

    def read(self, source: Term) -> Term:
        operands = [source.value, *self._indices]
        return Term(build("gather", operands, self._shape, dtype(source.value), **self._settings))

    def write(self, kind: str, base: Term, updates: Term) -> Term:
        operands, like = [base.value, updates.value, *self._indices], base.value
        return Term(
            build("scatter", operands, shape(like), dtype(like), kind=kind, **self._settings)
        )


def _counted_axis(index: ir.Value) -> int | None:
    """The axis along which the indices run from 0 up, if that is all that they do."""
    op = producer(index, "oar.iota", "oar.broadcast", "oar.reshape")
    if op is None or op.name == "oar.iota":
        return op and attribute(op, "axis")
    if (axis := _counted_axis(op.operands[0])) is None:
        return None
    if op.name == "oar.broadcast":
        return int(attribute(op, "axes")[axis])
    moved = zip(long_axes(op.operands[0]), long_axes(index), strict=True)
    return dict(moved).get(axis) if changes_only_unit_axes(op) else None


def _simplify_gather(op: ir.Operation) -> ir.Value | None:
    """In `x[arange(n), labels]`, the first axis is followed and not indexed."""
    source, *indices = op.operands
    positions: list[ir.Value | int] = []
    for length, axis in zip(shape(source), attribute(op, "axes"), strict=True):
        index = indices.pop(0) if axis == -1 else None
        counted = axis if index is None else _counted_axis(index)
        positions.append(
            index if counted is None or shape(op.result)[counted] != length else counted
        )
    left = sum(not isinstance(position, int) for position in positions)
    is_simpler = 0 < left < len(op.operands) - 1
    return gather(source, positions, attribute(op, "wrap", False)) if is_simpler else None


def picked_axis(op: ir.Operation) -> int | None:
    """The axis along which a gather takes one element of every line, as a loss does of logits."""
    axes, source = attribute(op, "axes"), shape(op.operands[0])
    axis: int = axes.index(-1)
    followed = [*axes[:axis], *axes[axis + 1 :]]
    lines = sizes.product(source[:axis] + source[axis + 1 :])
    is_in_order = -1 not in followed and followed == sorted(set(followed))
    return axis if is_in_order and tensors.element_count(op.result) == lines else None


def _gather_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    if (axis := picked_axis(op)) is not None:
        # A comparison fuses with what reads it, where a scatter would fill memory with zeros.
        whole = shape(op.operands[0])
        lines = [*whole[:axis], 1, *whole[axis + 1 :]]
        # Looking each index up checks it, and counts it from the start.
        index = gather(iota([whole[axis]], 0), [op.operands[1]], attribute(op, "wrap", False))
        picked, slope = (
            Term(broadcast(reshape(value, lines), whole, range(len(whole))))
            for value in (index, cotangent)
        )
        return slope.where(Term(iota(whole, axis)).equals(picked)).value
    zeros = Term(op.operands[0]).wide().like(0)
    return _Places(op).write("sum", zeros, Term(cotangent).wide()).cast(dtype(cotangent)).value


def _gather_signature(op: ir.Operation) -> Signature:
    """Each device gives the elements that it holds, and zeros for the others."""
    source, result = _factors(op, op.result, Role.REDUCED)
    return signature(source, *[result] * len(op.operands))


def _permuted_gather(
    op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]
) -> ir.Value | None:
    """Where only the indexed axes change, and whole rows of memory are then taken."""
    axes, stored = attribute(op, "axes"), inverse(order)
    if axes[stored[-1]] == -1 or any(axis not in (-1, n) for n, axis in enumerate(axes)):
        return None
    kept = tuple(-1 if axes[axis] == -1 else n for n, axis in enumerate(stored))
    return transpose(rebuild(op, values, shape(values[1]), axes=kept), order)


define(
    "gather",
    Rules(
        Kind.GATHER,
        _gather_reference,
        simplify=_simplify_gather,
        permuted=_permuted_gather,
        gradient=_gather_gradient,
        signature=_gather_signature,
        check=lambda op: "index",
    ),
)


def scatter(
    kind: str,
    base: ir.Value,
    updates: ir.Value,
    positions: Sequence[ir.Value | int],
    wrap: bool = False,
) -> ir.Value:
    """`kind` is replace, sum, prod, max or min. `positions` is as for `gather`."""
    indices, axes = _split(positions, base, tensors.element_count(updates))
    operands = [base, updates, *indices]
    return build("scatter", operands, shape(base), dtype(base), kind=kind, axes=axes, wrap=wrap)


def _scatter_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    base, updates, *indices = operands
    result = base.copy()
    offsets = np.zeros(updates.shape, dtypes.I64)
    for position, size in zip(
        _positions(op, base, indices, updates.shape), base.shape, strict=True
    ):
        offsets = offsets * size + position % max(size, 1)
    if attribute(op, "kind") == "replace":
        result.reshape(-1)[offsets.ravel()] = updates.ravel()
    else:
        UFUNCS[attribute(op, "kind")].at(result.reshape(-1), offsets.ravel(), updates.ravel())
    return result


def _scatter_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    kind, places = attribute(op, "kind"), _Places(op)
    base, updates, y, dy = (Term(v).wide() for v in (*list(op.operands)[:2], op.result, cotangent))
    element = dtype(dy.value)
    if kind == "sum":
        found = places.read(dy) if position else dy
    elif kind == "replace" and position == 0:
        found = places.write(kind, dy, updates.like(0))
    elif kind == "replace":
        # Of several updates to one place, only the last remains.
        order = Term(reshape(iota([tensors.element_count(updates.value)], 0), shape(updates.value)))
        last = places.write(kind, base.cast(dtypes.I64).like(0), order)
        found = places.read(dy).where(places.read(last).equals(order))
    elif kind == "prod" and position == 0:
        found = dy * places.write(kind, base.like(1), updates)
    elif kind == "prod":
        is_zero = updates.equals(0)
        safe = updates.where(~is_zero, 1)
        zeros = places.read(places.write("sum", base.like(0), is_zero.cast(element)))
        at_zero = places.read(dy * places.write(kind, base, safe)).where(zeros.equals(1))
        found = at_zero.where(is_zero, places.read(dy * y) / safe)
    else:
        # Equal extremes share it.
        is_chosen = [base.equals(y), updates.equals(places.read(y))]
        share = dy / places.write("sum", *(each.cast(element) for each in is_chosen))
        found = (places.read(share) if position else share).where(is_chosen[position])
    return found.cast(dtype(cotangent)).value


def _scatter_signature(op: ir.Operation) -> Signature:
    """Devices can share the updates of a wide sum, or each take those to its part of the base."""
    adds = attribute(op, "kind") == "sum" and dtype(op.result).itemsize >= 4
    base, updates = _factors(op, op.operands[1], Role.PARALLEL if adds else Role.WHOLE)
    role = Role.REDUCED if adds else Role.WHOLE
    updates = [f if f in base else Factor(f.size, role) for f in updates]
    return signature(base, *[updates] * (len(op.operands) - 1), base)


define(
    "scatter",
    Rules(
        Kind.SEQUENTIAL,
        _scatter_reference,
        simplify=lambda op: op.operands[0] if tensors.element_count(op.operands[1]) == 0 else None,
        gradient=_scatter_gradient,
        signature=_scatter_signature,
        check=lambda op: "index",
    ),
)
