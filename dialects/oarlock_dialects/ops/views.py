"""Ops whose every element is an element of their one operand."""

from __future__ import annotations

import builtins
import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build, producer, scalar_attribute
from oarlock_dialects.ops.sources import result_shape
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import (
    Dimension,
    Factor,
    Signature,
    alike,
    factors_for,
    signature,
    unsplit,
    windowed,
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


def slice(
    value: ir.Value,
    starts: Sequence[Size],
    counts: Sequence[Size],
    steps: Sequence[int] | None = None,
) -> ir.Value:
    """Nothing is clamped: every position that is read must exist."""
    steps = tuple(steps or [1] * len(starts))
    return build(
        "slice", [value], counts, dtype(value), starts=tensors.sizes_attribute(starts), steps=steps
    )


def _slice_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    starts = [sizes.evaluate(start, dimensions) for start in attribute(op, "starts")]
    steps = attribute(op, "steps")
    tails = tuple(builtins.slice(a, None, step) for a, step in zip(starts, steps, strict=True))
    heads = tuple(builtins.slice(count) for count in result_shape(op, dimensions))
    return np.asarray(operands[0][tails])[heads]


def _slice_reads(op: ir.Operation, index: Index, _: Loops) -> list[Read]:
    axes = zip(attribute(op, "starts"), attribute(op, "steps"), index, strict=True)
    return [Read(tuple(start + step * position for start, step, position in axes))]


def _simplify_slice(op: ir.Operation) -> ir.Value | None:
    whole = op.operands[0].type == op.result.type and set(attribute(op, "steps")) <= {1}
    return op.operands[0] if whole and set(attribute(op, "starts")) <= {0} else None


def _permuted_slice(op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]) -> ir.Value:
    starts = in_source_order(attribute(op, "starts"), order)
    steps = [attribute(op, "steps")[axis] for axis in inverse(order)]
    counts = in_source_order(shape(op.result), order)
    return transpose(slice(values[0], starts, counts, steps), order)


def reverse(value: ir.Value, axes: Sequence[int]) -> ir.Value:
    steps = [-1 if axis in axes else 1 for axis in range(tensors.rank(value))]
    starts = [size - 1 if step < 0 else 0 for size, step in zip(shape(value), steps, strict=True)]
    return slice(value, starts, shape(value), steps) if axes else value


def among_zeros(
    value: ir.Value, whole: Sequence[Size], starts: Sequence[Size], steps: Sequence[int]
) -> ir.Value:
    """A tensor of the shape `whole`, of which the value is this slice. The steps are positive."""
    places = zip(whole, shape(value), starts, steps, strict=True)
    high = [length - start - (count - 1) * step - 1 for length, count, start, step in places]
    ends = {"low": tensors.sizes_attribute(starts), "high": tensors.sizes_attribute(high)}
    zero, gaps = scalar_attribute(0, dtype(value)), tuple(step - 1 for step in steps)
    return build("pad", [value], whole, dtype(value), interior=gaps, value=zero, **ends)


def _slice_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    steps = attribute(op, "steps")
    places = zip(attribute(op, "starts"), shape(cotangent), steps, strict=True)
    lowest = [start + (count - 1) * min(step, 0) for start, count, step in places]
    rising = reverse(cotangent, [axis for axis, step in enumerate(steps) if step < 0])
    return among_zeros(rising, shape(op.operands[0]), lowest, list(map(abs, steps)))


def _slice_signature(op: ir.Operation) -> Signature:
    pairs: list[tuple[Factor | Dimension, Factor]] = []
    geometry = (attribute(op, "starts"), attribute(op, "steps"))
    for length, count, start, step in zip(
        shape(op.operands[0]), shape(op.result), *geometry, strict=True
    ):
        if step == 1 and count != 0 and length % count == 0 and start % count == 0:
            # One of several equal parts, as of a fused QKV: each part is split alike.
            factor = Factor(count) if count != 1 or length == 1 else unsplit(1)
            pairs.append(
                (factor if length == count else (unsplit(length // count), factor), factor)
            )
        elif step > 0:
            pairs.append(windowed(length, count, start, step))
        else:
            pairs.append((unsplit(length), unsplit(count)))
    return signature([source for source, _ in pairs], [result for _, result in pairs])


define(
    "slice",
    Rules(
        Kind.VIEW,
        _slice_reference,
        _slice_reads,
        simplify=_simplify_slice,
        permuted=_permuted_slice,
        gradient=_slice_gradient,
        signature=_slice_signature,
    ),
)


def window_count(length: Size, window: Size, stride: int, dilation: int) -> Size:
    return (length - (window - 1) * dilation - 1) // stride + 1


def windows(
    value: ir.Value,
    axes: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> ir.Value:
    result = list(shape(value))
    for axis, *geometry in zip(axes, window, strides, dilations, strict=True):
        result[axis] = window_count(result[axis], *geometry)
    lists = {"axes": axes, "window": window, "strides": strides, "dilations": dilations}
    attributes = {name: tuple(values) for name, values in lists.items()}
    return build("windows", [value], [*result, *window], dtype(value), **attributes)


def _window_axes(op: ir.Operation) -> list[tuple[int, int, int, int]]:
    names = ("axes", "window", "strides", "dilations")
    return list(zip(*(attribute(op, name) for name in names), strict=True))


def sliding_windows(data: Array, axes: Sequence[tuple[int, int, int, int]]) -> Array:
    """Each entry of `axes` is an axis, its window size, its stride and its dilation."""
    for axis, window, stride, dilation in axes:
        data = np.lib.stride_tricks.sliding_window_view(data, (window - 1) * dilation + 1, axis)
        data = data[(*[builtins.slice(None)] * axis, builtins.slice(None, None, stride))]
        data = data[..., ::dilation]
    return data


def _windows_reads(op: ir.Operation, index: Index, _: Loops) -> list[Read]:
    rank = tensors.rank(op.operands[0])
    position = list(index[:rank])
    for (axis, _size, stride, dilation), tap in zip(_window_axes(op), index[rank:], strict=True):
        position[axis] = position[axis] * stride + tap * dilation
    return [Read(tuple(position))]


def _permuted_windows(
    op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]
) -> ir.Value:
    moved = [(order[axis], *geometry) for axis, *geometry in _window_axes(op)]
    if not moved:
        return transpose(values[0], order)
    taps = [len(order) + sorted(moved).index(entry) for entry in moved]
    return transpose(windows(values[0], *zip(*sorted(moved), strict=True)), [*order, *taps])


def _windows_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    """An axis at a time, each tap goes back to where it was read."""
    total = Term(cotangent).wide()
    for axis, window, stride, dilation in reversed(_window_axes(op)):
        *outer, _taps = shape(total.value)
        whole = [*outer[:axis], shape(op.operands[0])[axis], *outer[axis + 1 :]]
        steps = [stride if other == axis else 1 for other in range(len(outer))]
        parts = []
        for tap in range(window):
            read = reshape(slice(total.value, [*[0] * len(outer), tap], [*outer, 1]), outer)
            starts = [tap * dilation * (other == axis) for other in range(len(outer))]
            parts.append(Term(among_zeros(read, whole, starts, steps)))
        total = sum(parts[1:], parts[0])
    return total.cast(dtype(cotangent)).value


def _windows_signature(op: ir.Operation) -> Signature:
    rank = tensors.rank(op.operands[0])
    result = factors_for(op.result, range(rank, tensors.rank(op.result)))
    source: list[Factor | Dimension] = list(result[:rank])
    for axis, window, stride, dilation in _window_axes(op):
        lengths = (shape(op.operands[0])[axis], shape(op.result)[axis])
        source[axis], result[axis] = windowed(*lengths, 0, stride, (window - 1) * dilation + 1)
    return signature(source, result)


define(
    "windows",
    Rules(
        Kind.VIEW,
        lambda op, operands, _: sliding_windows(operands[0], _window_axes(op)),
        _windows_reads,
        permuted=_permuted_windows,
        gradient=_windows_gradient,
        signature=_windows_signature,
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
