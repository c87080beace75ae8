"""The gradients of convolutions and of average pooling, which PyTorch cannot decompose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock.op_builders import (
    convolution,
    creation,
    indexing,
    pooling,
    products,
    reductions,
    views,
)
from oarlock.op_builders.arithmetic import (
    add,
    clamp,
    div,
    floor_divide,
    ge,
    logical_and,
    lt,
    mul,
    sub,
    where,
)
from oarlock.op_builders.promotion import Operand, float_function
from oarlock_dialects import ops
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape


@dataclass(frozen=True)
class Convolution:
    """A convolution of a batch of images by a filter of `[features, channels / groups, ...]`.

    A transposed one is the same with the image and the result exchanged.
    """

    geometry: Sequence[pooling.Window]
    groups: int

    def _each(self, setting: str) -> list[int]:
        return [getattr(window, setting) for window in self.geometry]

    def result(self, image: ir.Value, weight: ir.Value, extents: Sequence[Size]) -> ir.Value:
        stride, padding, dilation = map(self._each, ("stride", "padding", "dilation"))
        whole = convolution.convolve(image, weight, None, stride, padding, dilation, self.groups)
        return _cropped(whole, extents)

    def image_gradient(
        self, gradient: ir.Value, weight: ir.Value, extents: Sequence[Size]
    ) -> ir.Value:
        stride, padding, dilation = map(self._each, ("stride", "padding", "dilation"))
        # Up to a stride of the image's last elements lie in no window.
        spare = [step - 1 for step in stride]
        whole = convolution.convolve_transposed(
            gradient, weight, None, stride, padding, spare, self.groups, dilation
        )
        return _cropped(whole, extents)

    def weight_gradient(self, gradient: ir.Value, image: ir.Value) -> ir.Value:
        patches = _cropped(pooling.slide(image, self.geometry, 0), shape(gradient)[2:])
        places, taps = "xyz"[: len(self.geometry)], "uvw"[: len(self.geometry)]
        grouped = [views.unflatten(x, 1, [self.groups, -1]) for x in (gradient, patches)]
        equation = f"ngf{places},ngc{places}{taps}->gfc{taps}"
        return views.flatten(products.einsum(equation, grouped), 0, 1)


def _cropped(images: ir.Value, extents: Sequence[Size]) -> ir.Value:
    for axis, extent in enumerate(extents, 2):
        images = views.narrow(images, axis, 0, extent)
    return images


def _collect(
    gradient: ir.Value, axis: int, shares: Operand, windows: ir.Value, covers: ir.Value
) -> ir.Value:
    """Sums, for each position, the gradients of those of its candidate windows that cover it."""
    if isinstance(shares, ir.Value):
        shares = views.align(shares, axis, rank(gradient))
    count = shape(gradient)[axis]
    covers = logical_and(covers, logical_and(ge(windows, 0), lt(windows, count)))
    taken = indexing.take(div(gradient, shares), clamp(windows, 0, count - 1), axis)
    return reductions.total(where(views.align(covers, axis, rank(taken)), taken, 0), axis + 1)


@float_function
def average_pool_gradient(
    gradient: ir.Value,
    extents: Sequence[Size],
    geometry: Sequence[pooling.Window],
    count_padding: bool,
    divisor: int | None,
) -> ir.Value:
    """`extents` are those of the pooled axes."""
    first = rank(gradient) - len(extents)
    for axis, (extent, window) in enumerate(zip(extents, geometry, strict=True), first):
        place = add(ops.iota([extent, 1], 0), window.padding)
        earlier = creation.positions(-(-window.size // window.stride))
        windows = sub(floor_divide(place, window.stride), earlier)
        covers = lt(sub(place, mul(windows, window.stride)), window.size)
        shares = 1 if divisor else window.covered(extent, count_padding)
        gradient = _collect(gradient, axis, shares, windows, covers)
    return div(gradient, divisor or 1)


@float_function
def adaptive_average_pool_gradient(gradient: ir.Value, extents: Sequence[Size]) -> ir.Value:
    for axis, extent in enumerate(extents, rank(gradient) - len(extents)):
        count, place = shape(gradient)[axis], ops.iota([extent, 1], 0)
        later = creation.positions(count // extent + 2)
        windows = add(floor_divide(mul(place, count), extent), later)
        covers = ge(place, pooling.adaptive_bounds(windows, extent, count)[0])
        starts, ends = pooling.adaptive_bounds(creation.positions(count), extent, count)
        gradient = _collect(gradient, axis, sub(ends, starts), windows, covers)
    return gradient
