"""Views that read their operand in strides: slices and sliding windows."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build, scalar_attribute
from oarlock_dialects.ops.sources import result_shape
from oarlock_dialects.ops.views import in_source_order, inverse, reshape, transpose
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import (
    Dimension,
    Factor,
    Signature,
    factors_for,
    signature,
    unsplit,
    windowed,
)
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape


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
