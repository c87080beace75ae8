"""Views that rearrange a whole tensor, and the op that stores a view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build, producer
from oarlock_dialects.ops.sources import result_shape
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import (
    Factor,
    Signature,
    alike,
    factors_for,
    signature,
    unsplit,
)
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def in_source_order(values: Sequence[Size], permutation: Sequence[int]) -> list[Size]:
    """A value for each axis of a transpose's result, reordered for the axes of its input."""
    return [values[axis] for axis in inverse(permutation)]


def reshape(value: ir.Value, new_shape: Sequence[Size]) -> ir.Value:
    if tuple(new_shape) == shape(value):
        return value
    return build("reshape", [value], new_shape, dtype(value))


def axis_groups(op: ir.Operation) -> list[tuple[range, range]]:
    """A reshape's source and result axes, in the smallest runs that hold the same elements."""
    source, result = shape(op.operands[0]), shape(op.result)
    groups = []
    source_start = start = 0
    for source_end in range(1, len(source) + 1):
        wanted = sizes.product(source[source_start:source_end])
        ends = range(start, len(result) + 1)
        end = next((end for end in ends if sizes.product(result[start:end]) == wanted), None)
        if source_end == len(source):
            end = len(result)
        if end is not None:
            groups.append((range(source_start, source_end), range(start, end)))
            source_start, start = source_end, end
    return groups


def _reshape_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    source, result = shape(op.operands[0]), shape(op.result)
    position: list[Size] = []
    for before, after in axis_groups(op):
        offset = sizes.flatten_index([index[a] for a in after], [result[a] for a in after])
        position += loops.ranges.unflatten(offset, [source[axis] for axis in before])
    return [Read(tuple(position))]


def long_axes(value: ir.Value) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape(value)) if size != 1]


def changes_only_unit_axes(op: ir.Operation) -> bool:
    before, after = ([n for n in shape(v) if n != 1] for v in (op.operands[0], op.result))
    return before == after


def _simplify_reshape(op: ir.Operation) -> ir.Value | None:
    source, result = op.operands[0], shape(op.result)
    if shape(source) == result:
        return source
    if earlier := producer(source, "oar.reshape"):
        return reshape(earlier.operands[0], result)
    earlier = producer(source, "oar.broadcast")
    if earlier and changes_only_unit_axes(op):
        moved = dict(zip(long_axes(source), long_axes(op.result), strict=True))
        axes = [moved.get(axis, 0) for axis in attribute(earlier, "axes")]
        return broadcast(earlier.operands[0], result, axes)
    return None


def _permuted_reshape(
    op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]
) -> ir.Value | None:
    """Possible when the axes that are merged are neighbours in memory too."""
    stored = long_axes(values[0])
    placed = []
    for before, after in axis_groups(op):
        run = [stored.index(order[axis]) for axis in before if order[axis] in stored] or [-1]
        if run != list(range(run[0], run[0] + len(run))):
            return None
        placed.append((run[0], list(after)))
    axes = [axis for _, after in sorted(placed) for axis in after]
    return transpose(reshape(values[0], [shape(op.result)[axis] for axis in axes]), inverse(axes))


def _reshape_signature(op: ir.Operation) -> Signature:
    """Both sides give up their major factors together, for as long as they have any in common."""
    left = [list(shape(value)) for value in (op.operands[0], op.result)]
    found: list[list[list[Factor]]] = [[[] for _ in side] for side in left]
    for group in axis_groups(op) if tensors.element_count(op.result) != 0 else ():
        while all(axes := [[a for a in run if left[n][a] != 1] for n, run in enumerate(group)]):
            a, b = (left[side][axes[side][0]] for side in (0, 1))
            if a % b == 0 or b % a == 0:
                factor = Factor(b if a % b == 0 else a)
            elif isinstance(a, int) and isinstance(b, int) and math.gcd(a, b) > 1:
                factor = Factor(math.gcd(a, b))
            else:
                break
            for side in (0, 1):
                found[side][axes[side][0]].append(factor)
                left[side][axes[side][0]] //= factor.size
    return signature(
        *(
            [(*f, unsplit(n)) if n != 1 or not f else tuple(f) for f, n in zip(*side, strict=True)]
            for side in zip(found, left, strict=True)
        )
    )


define(
    "reshape",
    Rules(
        Kind.VIEW,
        lambda op, operands, dimensions: operands[0].reshape(result_shape(op, dimensions)),
        _reshape_reads,
        simplify=_simplify_reshape,
        permuted=_permuted_reshape,
        gradient=lambda op, cotangent, _: reshape(cotangent, shape(op.operands[0])),
        signature=_reshape_signature,
    ),
)


def transpose(value: ir.Value, permutation: Sequence[int]) -> ir.Value:
    source = shape(value)
    if sorted(permutation) != list(range(len(source))):
        raise CompileError(f"{list(permutation)} is not a permutation of {len(source)} axes")
    if list(permutation) == sorted(permutation):
        return value
    result = [source[axis] for axis in permutation]
    return build("transpose", [value], result, dtype(value), permutation=tuple(permutation))


def _simplify_transpose(op: ir.Operation) -> ir.Value | None:
    source, permutation = op.operands[0], attribute(op, "permutation")
    if list(permutation) == sorted(permutation):
        return source
    if earlier := producer(source, "oar.transpose"):
        first = attribute(earlier, "permutation")
        return transpose(earlier.operands[0], [first[axis] for axis in permutation])
    if earlier := producer(source, "oar.broadcast"):
        targets = [permutation.index(axis) for axis in attribute(earlier, "axes")]
        small = transpose(earlier.operands[0], inverse(targets))
        return broadcast(small, shape(op.result), sorted(targets))
    return None


def _transpose_signature(op: ir.Operation) -> Signature:
    source = factors_for(op.operands[0])
    return signature(source, [source[axis] for axis in attribute(op, "permutation")])


define(
    "transpose",
    Rules(
        Kind.VIEW,
        lambda op, operands, _: operands[0].transpose(attribute(op, "permutation")),
        lambda op, index, _: [Read(tuple(in_source_order(index, attribute(op, "permutation"))))],
        simplify=_simplify_transpose,
        gradient=lambda op, dy, _: transpose(dy, inverse(attribute(op, "permutation"))),
        signature=_transpose_signature,
    ),
)


def broadcast(value: ir.Value, new_shape: Sequence[Size], axes: Sequence[int]) -> ir.Value:
    """Input axis `i` becomes `axes[i]`. Axes of size 1 may be stretched."""
    source = shape(value)
    if source == tuple(new_shape):
        return value
    kept = [(axis, size) for axis, size in zip(axes, source, strict=True) if size != 1]
    value = reshape(value, [size for _, size in kept])
    return build("broadcast", [value], new_shape, dtype(value), axes=tuple(a for a, _ in kept))


def _broadcast_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    result, axes = result_shape(op, dimensions), attribute(op, "axes")
    aligned = [size if axis in axes else 1 for axis, size in enumerate(result)]
    return np.broadcast_to(operands[0].reshape(aligned), result)


def _simplify_broadcast(op: ir.Operation) -> ir.Value | None:
    source, result, axes = op.operands[0], shape(op.result), attribute(op, "axes")
    if shape(source) == result:
        return source
    if earlier := producer(source, "oar.broadcast"):
        return broadcast(earlier.operands[0], result, [axes[a] for a in attribute(earlier, "axes")])
    return None


def _broadcast_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    added = [axis for axis in range(tensors.rank(cotangent)) if axis not in attribute(op, "axes")]
    return Term(cotangent).wide().sum(added).cast(dtype(cotangent)).value


def _broadcast_signature(op: ir.Operation) -> Signature:
    result = factors_for(op.result)
    return signature([result[axis] for axis in attribute(op, "axes")], result)


define(
    "broadcast",
    Rules(
        Kind.VIEW,
        _broadcast_reference,
        lambda op, index, _: [Read(tuple(index[axis] for axis in attribute(op, "axes")))],
        simplify=_simplify_broadcast,
        gradient=_broadcast_gradient,
        signature=_broadcast_signature,
    ),
)


def materialize(value: ir.Value) -> ir.Value:
    return build("materialize", [value], shape(value), dtype(value))


define(
    "materialize",
    Rules(
        Kind.BARRIER,
        lambda op, operands, _: operands[0].copy(),
        lambda op, index, _: [Read(index)],
        lambda op, values: values[0],
        gradient=lambda op, cotangent, _: cotangent,
        signature=alike,
    ),
)
