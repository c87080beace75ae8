"""The named axes along which devices are arranged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from oarlock_dialects import sizes
from oarlock_dialects.sizes import Size

_COORDINATE = "rank."
# The micro-batches of a pipeline: an axis until the program is partitioned, and then a dimension.
MICRO_BATCH = "micro_batch_index"


@dataclass(frozen=True)
class Axis:
    name: str
    size: int
    # In a ring: each device plays the one that is this many places before it.
    lag: int = 0

    @property
    def coordinate(self) -> str:
        """What sizes call a device's position on the axis."""
        return _COORDINATE + self.name


# Major first.
Axes = tuple[Axis, ...]


def is_coordinate(name: str) -> bool:
    return name.startswith(_COORDINATE)


def device_count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def position(axes: Sequence[Axis]) -> Size:
    """A device's number among those that differ only on these axes."""
    places = [sizes.dimension(axis.coordinate) for axis in axes]
    played = [
        (place + axis.size - axis.lag) % axis.size if axis.lag else place
        for place, axis in zip(places, axes, strict=True)
    ]
    return sizes.flatten_index(played, [axis.size for axis in axes])


def devices(axes: Sequence[Axis]) -> Iterator[dict[str, int]]:
    """The coordinates of each, in row-major order."""
    for places in itertools.product(*(range(axis.size) for axis in axes)):
        yield {axis.coordinate: place for axis, place in zip(axes, places, strict=True)}
