"""Sums of products: matmul and convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, scalars, sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build, producer, rebuild
from oarlock_dialects.ops.piecewise import pad
from oarlock_dialects.ops.pointwise import cast, elementwise
from oarlock_dialects.ops.reductions import combine, reduce
from oarlock_dialects.ops.slices import (
    among_zeros,
    reverse,
    slice,
    sliding_windows,
    window_count,
    windows,
)
from oarlock_dialects.ops.sources import fill_value, full_like
from oarlock_dialects.ops.views import broadcast, reshape, transpose
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import (
    Dimension,
    Factor,
    Role,
    Signature,
    factors_for,
    signature,
    unsplit,
    windowed,
)
from oarlock_dialects.sizes import Size, format_shape
from oarlock_dialects.tensors import dtype, shape

# With more, as for patches, there would be too many small convolutions.
_MOST_PHASES = 9


def _multiply_add(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    narrow = dtype(op.operands[0])
    wide = dtypes.widened(narrow)
    left, right = (scalars.convert(value, narrow, wide) for value in values[1:])
    return combine("sum", wide, values[0], combine("prod", wide, left, right))


def _sum_of_products(
    op: ir.Operation, left: ir.Value, right: ir.Value, axes: Sequence[int]
) -> ir.Value:
    wide = dtypes.widened(dtype(left))
    products = elementwise("mul", cast(left, wide), cast(right, wide))
    return cast(reduce("sum", products, axes), dtype(op.result))


def _zeros_if_empty(op: ir.Operation) -> ir.Value | None:
    return full_like(op.result, 0) if tensors.element_count(op.operands[1]) == 0 else None


def _widened(operands: Sequence[Array]) -> list[Array]:
    return [operand.astype(dtypes.widened(operand.dtype), copy=False) for operand in operands]


def matmul(left: ir.Value, right: ir.Value, wide: bool = False, tf32: bool = False) -> ir.Value:
    """`[batch..., m, k]` times `[batch..., k, n]` or `[k, n]`. `wide` keeps the sums' own type."""
    result = [*shape(left)[:-1], *shape(right)[-1:]]
    element = dtypes.widened(dtype(left)) if wide else dtype(left)
    return build("matmul", [left, right], result, element, tf32=tf32)


def _matmul_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    step = loops.reduce_over(shape(op.operands[0])[-1])
    batch = index[:-2] if tensors.rank(op.operands[1]) > 2 else ()
    return [Read((*index[:-1], step)), Read((*batch, step, index[-1]))]


def _simplify_matmul(op: ir.Operation) -> ir.Value | None:
    repeated, rank = producer(op.operands[1], "oar.broadcast"), tensors.rank(op.operands[1])
    if repeated and rank > 2 and attribute(repeated, "axes") == (rank - 2, rank - 1):
        return rebuild(op, [op.operands[0], repeated.operands[0]], shape(op.result))
    return _zeros_if_empty(op)


def _decompose_matmul(op: ir.Operation) -> ir.Value:
    left, right = op.operands
    domain = [*shape(left), shape(right)[-1]]
    depth = len(domain) - 2
    batch = range(tensors.rank(right) - 2)
    left = broadcast(left, domain, range(depth + 1))
    return _sum_of_products(op, left, broadcast(right, domain, [*batch, depth, depth + 1]), [depth])


def _matmul_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    left, right = op.operands
    cotangent = cast(cotangent, dtype(left))
    if position == 0:
        return matmul(cotangent, _swap_last_axes(right))
    if tensors.rank(right) == 2:
        rows = sizes.product(shape(left)[:-1])
        left, cotangent = (reshape(value, [rows, shape(value)[-1]]) for value in (left, cotangent))
    if _is_stored_transposed(right):
        # The gradient is computed in the order in which the weight lies.
        return _swap_last_axes(matmul(_swap_last_axes(cotangent), left))
    return matmul(_swap_last_axes(left), cotangent)


def _is_stored_transposed(matrices: ir.Value) -> bool:
    while step := producer(matrices, "oar.cast"):
        matrices = step.operands[0]
    view = producer(matrices, "oar.transpose")
    if view is None:
        return False
    rows, columns = attribute(view, "permutation")[-2:]
    return bool(rows > columns)


def _swap_last_axes(value: ir.Value) -> ir.Value:
    *batch, rows, columns = range(tensors.rank(value))
    return transpose(value, [*batch, columns, rows])


def matmul_factors(op: ir.Operation) -> tuple[list[Factor], list[Factor], list[Factor]]:
    """Of the left operand, the right one and the result."""
    *batch, rows, columns = factors_for(op.result)
    terms = Factor(shape(op.operands[0])[-1], Role.REDUCED)
    right = [*batch[: tensors.rank(op.operands[1]) - 2], terms, columns]
    return [*batch, rows, terms], right, [*batch, rows, columns]


define(
    "matmul",
    Rules(
        Kind.CONTRACTION,
        lambda op, operands, _: dtypes.convert(np.matmul(*_widened(operands)), dtype(op.result)),
        _matmul_reads,
        _multiply_add,
        simplify=_simplify_matmul,
        decompose=_decompose_matmul,
        gradient=_matmul_gradient,
        signature=lambda op: signature(*matmul_factors(op)),
    ),
)


def conv(
    image: ir.Value,
    kernel: ir.Value,
    strides: Sequence[int],
    dilations: Sequence[int],
    low: Sequence[int],
    high: Sequence[int],
    groups: int = 1,
) -> ir.Value:
    """`[batch, space..., channels]` with a kernel of `[window..., channels / groups, features]`."""
    space = shape(image)[1:-1]
    if not len(space) == len(strides) == len(dilations) == len(low) == len(high):
        raise CompileError(f"the geometry does not suit an image of {format_shape(shape(image))}")
    counts = [
        window_count(length + low[axis] + high[axis], window, strides[axis], dilations[axis])
        for axis, (length, window) in enumerate(zip(space, shape(kernel), strict=False))
    ]
    lists = {"strides": strides, "dilations": dilations, "low": low, "high": high}
    attributes = {name: tuple(values) for name, values in lists.items()}
    result = [shape(image)[0], *counts, shape(kernel)[-1]]
    return build("conv", [image, kernel], result, dtype(image), groups=groups, **attributes)


def conv_like(
    op: ir.Operation, image: ir.Value, kernel: ir.Value, padding: Sequence[Sequence[int]] = ()
) -> ir.Value:
    """A convolution with another's geometry and result, but for a (low, high) padding if given."""
    changed = dict(zip(("low", "high"), map(tuple, padding), strict=False))
    return rebuild(op, [image, kernel], shape(op.result), **changed)


def padded_image(op: ir.Operation) -> ir.Value:
    """A convolution's input with its zeros made explicit."""
    return pad(op.operands[0], [0, *attribute(op, "low"), 0], [0, *attribute(op, "high"), 0])


def _conv_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    image, kernel = _widened(operands)
    *window, depth, features = kernel.shape
    groups, taps = attribute(op, "groups"), math.prod(window)
    padding = zip(attribute(op, "low"), attribute(op, "high"), strict=True)
    image = np.pad(image, [(0, 0), *padding, (0, 0)])
    geometry = (window, attribute(op, "strides"), attribute(op, "dilations"))
    patches = sliding_windows(image, list(zip(range(1, len(window) + 1), *geometry, strict=True)))
    outer = patches.shape[: image.ndim - 1]
    rows = patches.reshape(math.prod(outer), groups, depth * taps).transpose(1, 0, 2)
    columns = kernel.reshape(taps, depth, groups, features // groups).transpose(2, 1, 0, 3)
    result = rows @ columns.reshape(groups, depth * taps, features // groups)
    return dtypes.convert(result.transpose(1, 0, 2).reshape(*outer, features), dtype(op.result))


def _conv_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    *window, depth, features = shape(op.operands[1])
    taps = [loops.reduce_over(size) for size in window]
    channel = loops.reduce_over(depth)
    group = loops.ranges.apply("floordiv", index[-1], features // attribute(op, "groups"))
    space: list[Size] = []
    guards: list[Size] = []
    for axis, length in enumerate(shape(op.operands[0])[1:-1]):
        stride, dilation, low, high = (
            attribute(op, name)[axis] for name in ("strides", "dilations", "low", "high")
        )
        space.append(index[axis + 1] * stride + taps[axis] * dilation - low)
        guards += [space[-1]] * (low > 0) + [length - 1 - space[-1]] * (high > 0)
    image = Read((index[0], *space, group * depth + channel), tuple(guards))
    return [image, Read((*taps, channel, index[-1]))]


def _simplify_conv(op: ir.Operation) -> ir.Value | None:
    """Explicit zeros around the image join the convolution's own padding."""
    padding = producer(op.operands[0], "oar.pad")
    if padding is None or fill_value(padding) != 0 or any(attribute(padding, "interior")):
        return _zeros_if_empty(op)
    merged = []
    for side in ("low", "high"):
        batch, *space, channels = attribute(padding, side)
        if batch != 0 or channels != 0 or not all(isinstance(size, int) for size in space):
            return _zeros_if_empty(op)
        merged.append([a + b for a, b in zip(space, attribute(op, side), strict=True)])
    return conv_like(op, padding.operands[0], op.operands[1], merged)


def _decompose_conv(op: ir.Operation) -> ir.Value:
    *window, depth, features = op.operands[1].type.shape
    groups, outer = attribute(op, "groups"), shape(op.result)[:-1]
    first, count = len(outer), len(window)
    geometry = (window, attribute(op, "strides"), attribute(op, "dilations"))
    patches = windows(padded_image(op), range(1, first), *geometry)
    patches = reshape(patches, [*outer, groups, depth, *window])
    taps = range(first + 2, first + 2 + count)
    patches = transpose(patches, [*range(first), *taps, first + 1, first])
    domain = [*outer, *window, depth, groups, features // groups]
    patches = broadcast(patches, domain, range(len(domain) - 1))
    kernel = broadcast(reshape(op.operands[1], domain[first:]), domain, range(first, len(domain)))
    result = _sum_of_products(op, patches, kernel, range(first, first + count + 1))
    return reshape(result, shape(op.result))


def _conv_gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    cotangent = cast(cotangent, dtype(op.operands[0]))
    if position:
        return _kernel_gradient(op, cotangent)
    phases = math.prod(attribute(op, "strides"))
    has_phases = 1 < phases <= _MOST_PHASES and set(attribute(op, "dilations")) == {1}
    return (_image_gradient_by_phases if has_phases else _image_gradient)(op, cotangent)


def _turned(kernel: ir.Value, groups: int) -> ir.Value:
    """With its window reversed, and its channels and features swapped."""
    *window, depth, features = kernel.type.shape
    count = len(window)
    turned = reshape(reverse(kernel, range(count)), [*window, depth, groups, features // groups])
    turned = transpose(turned, [*range(count), count + 2, count + 1, count])
    return reshape(turned, [*window, features // groups, groups * depth])


def _image_gradient_by_phases(op: ir.Operation, cotangent: ir.Value) -> ir.Value:
    """Pixels that are a stride apart meet the same taps. Each such set has its own convolution."""
    image, kernel = op.operands
    *window, depth, features = kernel.type.shape
    strides, low, high, groups = (attribute(op, n) for n in ("strides", "low", "high", "groups"))
    whole = [length + a + b for length, a, b in zip(shape(image)[1:-1], low, high, strict=True)]
    ones, parts = [1] * len(window), []
    for phase in itertools.product(*map(range, map(min, strides, window))):
        taps = [len(range(*steps)) for steps in zip(phase, window, strides, strict=True)]
        own = slice(kernel, [*phase, 0, 0], [*taps, depth, features], [*strides, 1, 1])
        reach = [count - 1 for count in taps]
        part = conv(cotangent, _turned(own, groups), ones, ones, reach, reach, groups)
        padded = [shape(image)[0], *whole, shape(image)[-1]]
        parts.append(Term(among_zeros(part, padded, [0, *phase, 0], [1, *strides, 1])))
    return slice(sum(parts[1:], parts[0]).value, [0, *low, 0], shape(image))


def _image_gradient(op: ir.Operation, cotangent: ir.Value) -> ir.Value:
    """A convolution of the cotangent, spread out by the strides, with the kernel turned round."""
    image, kernel = op.operands
    window = kernel.type.shape[:-2]
    groups, count, dilations = attribute(op, "groups"), len(window), attribute(op, "dilations")
    turned = _turned(kernel, groups)
    lows, highs, starts = [], [], []
    for axis, stride in enumerate(attribute(op, "strides")):
        reach = (window[axis] - 1) * dilations[axis]
        low, high = (attribute(op, side)[axis] for side in ("low", "high"))
        spread = (shape(cotangent)[axis + 1] - 1) * stride + 1
        # Padding beyond the kernel's reach is computed too, and then cut off.
        lows.append(max(reach - low, 0))
        highs.append(shape(image)[axis + 1] + low - spread + max(high - reach, 0))
        starts.append(max(low - reach, 0))
    gaps = [stride - 1 for stride in attribute(op, "strides")]
    padded = pad(cotangent, [0, *lows, 0], [0, *highs, 0], 0, [0, *gaps, 0])
    whole = conv(padded, turned, [1] * count, dilations, [0] * count, [0] * count, groups)
    return slice(whole, [0, *starts, 0], shape(image))


def _kernel_gradient(op: ir.Operation, cotangent: ir.Value) -> ir.Value:
    """For each group, the image's patches times the cotangent, summed over every position."""
    *window, depth, features = op.operands[1].type.shape
    groups, outer = attribute(op, "groups"), shape(cotangent)[:-1]
    first, positions = len(outer), sizes.product(outer)
    geometry = (window, attribute(op, "strides"), attribute(op, "dilations"))
    patches = windows(padded_image(op), range(1, first), *geometry)
    patches = reshape(patches, [positions, groups, depth, math.prod(window)])
    rows = reshape(transpose(patches, [1, 3, 2, 0]), [groups, math.prod(window) * depth, positions])
    columns = transpose(reshape(cotangent, [positions, groups, features // groups]), [1, 0, 2])
    if groups > 1:
        return reshape(transpose(matmul(rows, columns), [1, 0, 2]), shape(op.operands[1]))
    rows, columns = (reshape(value, shape(value)[1:]) for value in (rows, columns))
    if math.prod(window) == 1 and _is_stored_transposed(op.operands[1]):
        flipped = matmul(_swap_last_axes(columns), _swap_last_axes(rows))
        return _swap_last_axes(reshape(flipped, [*window, features, depth]))
    return reshape(matmul(rows, columns), shape(op.operands[1]))


def _conv_signature(op: ir.Operation) -> Signature:
    (*window, depth, features), count = shape(op.operands[1]), attribute(op, "groups")
    batch, groups = Factor(shape(op.result)[0]), (Factor(count),) * (count > 1)
    channels, outputs = Factor(depth, Role.REDUCED), Factor(features // count)
    image: list[Factor | Dimension] = []
    result: list[Factor] = []
    for axis, taps in enumerate(window):
        stride, dilation, low = (attribute(op, n)[axis] for n in ("strides", "dilations", "low"))
        lengths = (shape(op.operands[0])[axis + 1], shape(op.result)[axis + 1])
        read, written = windowed(*lengths, -low, stride, (taps - 1) * dilation + 1)
        image.append(read)
        result.append(written)
    return signature(
        [batch, *image, (*groups, channels)],
        [*map(unsplit, window), channels, (*groups, outputs)],
        [batch, *result, (*groups, outputs)],
    )


define(
    "conv",
    Rules(
        Kind.CONTRACTION,
        _conv_reference,
        _conv_reads,
        _multiply_add,
        simplify=_simplify_conv,
        decompose=_decompose_conv,
        gradient=_conv_gradient,
        signature=_conv_signature,
    ),
)
