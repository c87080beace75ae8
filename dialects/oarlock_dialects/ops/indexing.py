"""Reads and writes at positions that are data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.reductions import UFUNCS
from oarlock_dialects.ops.sources import positions_along, result_shape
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


def _gather_signature(op: ir.Operation) -> Signature:
    """Each device gives the elements that it holds, and zeros for the others."""
    source, result = _factors(op, op.result, Role.REDUCED)
    return signature(source, *[result] * len(op.operands))


define(
    "gather",
    Rules(Kind.GATHER, _gather_reference, signature=_gather_signature, check=lambda op: "index"),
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


def _scatter_signature(op: ir.Operation) -> Signature:
    base, updates = _factors(op, op.operands[1], Role.WHOLE)
    updates = [f if f in base else Factor(f.size, Role.WHOLE) for f in updates]
    return signature(base, *[updates] * (len(op.operands) - 1), base)


define(
    "scatter",
    Rules(
        Kind.SEQUENTIAL,
        _scatter_reference,
        simplify=lambda op: op.operands[0] if tensors.element_count(op.operands[1]) == 0 else None,
        signature=_scatter_signature,
        check=lambda op: "index",
    ),
)
