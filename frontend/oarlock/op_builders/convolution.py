"""Convolutions in PyTorch's layout: `[batch, channels, space...]`, with the batch optional."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import padding as paddings
from oarlock.op_builders import scope, views
from oarlock.op_builders.arithmetic import add
from oarlock_dialects import ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import format_shape
from oarlock_dialects.tensors import rank, shape

# One number for every spatial axis, or one for each.
PerAxis = int | Sequence[int]


def per_axis(setting: PerAxis, count: int, what: str) -> list[int]:
    listed = list(setting) if isinstance(setting, Sequence) else [setting]
    if len(listed) not in (1, count):
        raise CompileError(f"the {what} {listed} does not suit {count} spatial axes")
    return [scope.static(entry, f"the {what}") for entry in listed] * (count // len(listed))


def _spans(weight: ir.Value, dilations: Sequence[int]) -> list[int]:
    """How far each window reaches beyond its first element."""
    window = [scope.static(size, "the size of a filter") for size in shape(weight)[2:]]
    return [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]


def _channels_last(image: ir.Value, weight: ir.Value) -> ir.Value:
    if rank(weight) < 3 or rank(image) not in (rank(weight) - 1, rank(weight)):
        raise CompileError(
            f"a filter of {format_shape(shape(weight))} does not suit an input of "
            f"{format_shape(shape(image))}"
        )
    batched = image if rank(image) == rank(weight) else views.unsqueeze(image, 0)
    return views.move_axes(batched, 1, -1)


def _finish(result: ir.Value, bias: ir.Value | None, image: ir.Value) -> ir.Value:
    result = views.move_axes(result if bias is None else add(result, bias), -1, 1)
    return result if rank(result) == rank(image) else views.squeeze(result, 0)


def convolve(
    image: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> ir.Value:
    """`weight` is `[features, channels / groups, window...]`. Padding may be "same" or "valid"."""
    source, count = _channels_last(image, weight), rank(weight) - 2
    strides, dilations = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
    spans = _spans(weight, dilations)
    if padding == "same" and set(strides) == {1}:
        low, high = [span // 2 for span in spans], [span - span // 2 for span in spans]
    elif isinstance(padding, str) and padding != "valid":
        raise CompileError(f"the padding {padding!r} is unknown, or does not suit the stride")
    else:
        low = high = per_axis(0 if isinstance(padding, str) else padding, count, "padding")
    for extent, before, after, span in zip(shape(source)[1:-1], low, high, spans, strict=True):
        problem = f"a window of {span + 1} exceeds a padded size of {extent + before + after}"
        scope.require_at_most(span + 1, extent + before + after, problem)
    kernel = views.move_axes(weight, [1, 0], [-2, -1])
    groups = scope.static(groups, "the number of groups")
    return _finish(ops.conv(source, kernel, strides, dilations, low, high, groups), bias, image)


def convolve_transposed(
    image: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> ir.Value:
    """`weight` is `[channels, features / groups, window...]`."""
    source, count = _channels_last(image, weight), rank(weight) - 2
    dilations = per_axis(dilation, count, "dilation")
    cropped = per_axis(padding, count, "padding")
    low = [span - crop for span, crop in zip(_spans(weight, dilations), cropped, strict=True)]
    high = [a + b for a, b in zip(low, per_axis(output_padding, count, "padding"), strict=True)]

    # It is a plain convolution, by the mirrored filter, of the image spread out by the stride.
    gaps = [0, *(step - 1 for step in per_axis(stride, count, "stride")), 0]
    if any(gaps):
        source = ops.pad(source, [0] * len(gaps), [0] * len(gaps), 0, gaps)
    mirrored = views.unflatten(views.flip(weight, range(2, rank(weight))), 0, [groups, -1])
    kernel = views.flatten(views.move_axes(mirrored, [1, 0, 2], [-3, -2, -1]), -2)
    source = paddings.pad(source, [*zip(low, high, strict=True), (0, 0)])
    result = ops.conv(source, kernel, [1] * count, dilations, [0] * count, [0] * count, groups)
    return _finish(result, bias, image)
