from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import rewrite_if_any
from oarlock_dialects import operations, ops
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.sources import fill_value
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape

# With more, there would be too many small convolutions.
_MOST_CONVOLUTIONS = 9


@dataclass(frozen=True)
class SkipGaps(Pass):
    """Rewrites a convolution over an image that is spread out by zeros, as a transposed one is.

    Results that are a step apart meet the image with the same taps. Each such phase becomes a
    convolution of the image itself, and their results are interleaved. Phases with as many taps
    become one convolution with more features.
    """

    name = "skip-gaps"

    def run(self, program: Program) -> None:
        rewrite_if_any(program, "oar.conv", _skip_gaps)


@dataclass(frozen=True)
class _Axis:
    """Result `i` of the unpadded, full convolution is result `i // step` of phase `i % step`."""

    length: Size
    window: int
    step: int
    low: int
    high: int

    def taps(self, phase: int) -> range:
        return range((self.window - 1 - phase) % self.step, self.window, self.step)

    @property
    def first(self) -> int:
        """The first result of each phase that is computed."""
        return min((self.window - 1 - self.low) // self.step, self.window // self.step - 1)

    @property
    def count(self) -> Size:
        return self.length + self.high // self.step - self.first

    @property
    def start(self) -> int:
        """Of the wanted results, among those that are computed."""
        return self.window - 1 - self.low - self.first * self.step


def _skip_gaps(conv: ir.Operation) -> ir.Value | None:
    # A transpose may have sunk past the padding.
    view = producer(conv.operands[0], "oar.transpose")
    pad = producer((view or conv).operands[0], "oar.pad")
    layout = attribute(view, "permutation") if view else range(rank(conv.result))
    if pad is None or (axes := _spread_axes(conv, pad, layout)) is None:
        return None
    phases = list(itertools.product(*(range(axis.step) for axis in axes)))
    is_even = attribute(conv, "groups") == 1 and all(a.window % a.step == 0 for a in axes)
    if not is_even and len(phases) > _MOST_CONVOLUTIONS:
        return None
    image = ops.transpose(pad.operands[0], layout)
    kernels = [_kernel_of(conv.operands[1], axes, phase) for phase in phases]
    last = len(axes) + 1
    results = [
        _convolve(conv, image, axes, k)
        for k in ([ops.concat(kernels, last)] if is_even else kernels)
    ]

    batch, *_, features = shape(conv.result)
    split = [batch, *(axis.count for axis in axes), *(axis.step for axis in axes), features]
    pairs = [(n, n + len(axes)) for n in range(1, last)]
    order = [0, *itertools.chain(*pairs), len(split) - 1]
    woven = ops.transpose(ops.reshape(ops.concat(results, last), split), order)
    whole = ops.reshape(woven, [batch, *(axis.count * axis.step for axis in axes), features])
    return ops.slice(whole, [0, *(axis.start for axis in axes), 0], shape(conv.result))


def _spread_axes(
    conv: ir.Operation, pad: ir.Operation, layout: Sequence[int]
) -> list[_Axis] | None:
    if fill_value(pad) != 0:
        return None
    gaps, low, high = (
        [attribute(pad, name)[n] for n in layout] for name in ("interior", "low", "high")
    )
    is_dense = {*attribute(conv, "strides"), *attribute(conv, "dilations")} == {1}
    is_spatial = all(side[0] == 0 and side[-1] == 0 for side in (gaps, low, high))
    if not (any(gaps) and is_dense and is_spatial and all(type(n) is int for n in low + high)):
        return None
    axes = [
        _Axis(
            shape(pad.operands[0])[layout[n]],
            conv.operands[1].type.shape[n - 1],
            gaps[n] + 1,
            low[n] + attribute(conv, "low")[n - 1],
            high[n] + attribute(conv, "high")[n - 1],
        )
        for n in range(1, len(gaps) - 1)
    ]
    return axes if all(axis.window >= axis.step and axis.length != 0 for axis in axes) else None


def _kernel_of(kernel: ir.Value, axes: Sequence[_Axis], phase: Sequence[int]) -> ir.Value:
    taps = [axis.taps(number) for axis, number in zip(axes, phase, strict=True)]
    starts, steps = [*(t.start for t in taps), 0, 0], [*(t.step for t in taps), 1, 1]
    return ops.slice(kernel, starts, [*map(len, taps), *shape(kernel)[-2:]], steps)


def _convolve(
    conv: ir.Operation, image: ir.Value, axes: Sequence[_Axis], kernel: ir.Value
) -> ir.Value:
    *window, _, features = kernel.type.shape
    low = tuple(taps - 1 - axis.first for axis, taps in zip(axes, window, strict=True))
    high = tuple(axis.high // axis.step for axis in axes)
    result = [shape(image)[0], *(axis.count for axis in axes), features]
    return operations.rebuild(conv, [image, kernel], result, low=low, high=high)
