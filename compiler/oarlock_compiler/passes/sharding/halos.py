"""Gives a device the elements that its windows reach in its neighbours' shares."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.sharding.shares import narrow, widen
from oarlock_dialects import mesh, ops
from oarlock_dialects.dtypes import Number
from oarlock_dialects.layouts import Run
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.ops import collectives
from oarlock_dialects.signatures import Window
from oarlock_dialects.tensors import dtype, shape


@dataclass(frozen=True)
class Reach:
    """Device `r` reads `length` elements from `r*step + offset`. None from `end` on counts."""

    axes: Axes
    step: int
    offset: int
    length: int
    end: int
    fill: Number

    @staticmethod
    def of(window: Window, result: Run) -> Reach:
        assert isinstance(result.chunk, int) and isinstance(result.size, int)
        length = (result.chunk - 1) * window.stride + window.span
        end = (result.size - 1) * window.stride + window.offset + window.span
        step = result.chunk * window.stride
        return Reach(result.axes, step, window.offset, length, end, window.fill)


def from_whole(value: ir.Value, axis: int, reach: Reach) -> ir.Value:
    last = (device_count(reach.axes) - 1) * reach.step + reach.offset + reach.length
    size, low = shape(value)[axis], max(0, -reach.offset)
    assert isinstance(size, int)
    padded = widen(value, axis, low, max(0, last - size), reach.fill)
    start = mesh.position(reach.axes) * reach.step + reach.offset + low
    return narrow(padded, axis, start, reach.length)


def exchange(share: ir.Value, axis: int, held: Run, reach: Reach) -> ir.Value:
    """One permute for each distance at which some device has a neighbour that it needs."""
    size, chunk, devices = held.size, held.chunk, device_count(reach.axes)
    assert isinstance(size, int) and isinstance(chunk, int)
    # By distance, the range of the neighbour's share.
    needed: dict[int, tuple[int, int]] = {0: (0, chunk)}
    starts = [device * reach.step + reach.offset for device in range(devices)]
    for device, start in enumerate(starts):
        first, stop = max(start, 0), min(start + reach.length, reach.end, size)
        for owner in range(first // chunk, -(-stop // chunk) if first < stop else 0):
            low, high = needed.get(owner - device, (chunk, 0))
            low, high = min(low, max(first - owner * chunk, 0)), max(high, stop - owner * chunk)
            needed[owner - device] = (low, min(high, chunk))

    # Positions count from the start of the device's own share.
    offsets = [start - device * chunk for device, start in enumerate(starts)]
    origin = cursor = min(*offsets, *(d * chunk + low for d, (low, _) in needed.items()))
    pieces = []
    for distance, (low, high) in sorted(needed.items()):
        piece = narrow(share, axis, low, high - low)
        piece = collectives.permute(piece, reach.axes, -distance) if distance else piece
        pieces.append(widen(piece, axis, distance * chunk + low - cursor, 0))
        cursor = distance * chunk + high
    line = ops.concat(pieces, axis) if pieces[1:] else pieces[0]
    line = widen(line, axis, 0, max(0, max(offsets) + reach.length - cursor))
    place = mesh.position(reach.axes)
    result = narrow(line, axis, place * (reach.step - chunk) + reach.offset - origin, reach.length)
    if reach.offset >= 0 and reach.end <= size:
        return result

    extent = [reach.length]
    index = ops.elementwise(
        "add", ops.iota(extent, 0), ops.size(place * reach.step + reach.offset, extent)
    )
    inside = ops.elementwise(
        "and",
        ops.compare("ge", index, ops.size(0, extent)),
        ops.compare("lt", index, ops.size(size, extent)),
    )
    outside = ops.full(shape(result), reach.fill, dtype(result))
    return ops.select(ops.broadcast(inside, shape(result), [axis]), result, outside)
