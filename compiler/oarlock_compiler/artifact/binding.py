"""The section `binding`, by which a runtime makes the weights from a checkpoint.

runtime/src/weights/recipe.c decodes it, in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oarlock_compiler.artifact.plan import Coordinate
from oarlock_compiler.artifact.words import WordWriter

SECTION = "binding"
_VERSION = 1


class View(NamedTuple):
    """In elements of a dense tensor."""

    offset: int
    strides: Sequence[int]


class Piece(NamedTuple):
    """Elements of a checkpoint's tensor, and their places in a parameter."""

    # The first of these that the checkpoint has names the tensor.
    names: Sequence[str]
    stored_shape: Sequence[int]
    extents: Sequence[int]
    source: View
    destination: View


# One way in which a checkpoint may hold all of a parameter.
Form = Sequence[Piece]


def whole(name: str, shape: Sequence[int]) -> Form:
    return [Piece([name], shape, [math.prod(shape)], View(0, [1]), View(0, [1]))]


@dataclass(frozen=True)
class Parameter:
    """A tensor of the source model that a checkpoint gives."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    # A checkpoint may leave it out, and the artifact then has a weight of this name.
    optional: bool
    forms: Sequence[Form]


@dataclass(frozen=True)
class FixedLaunch:
    """A slot is a weight by its position, or after the weights a temporary."""

    kernel: int
    slots: Sequence[int]
    scalars: Sequence[int | Coordinate]
    work: int
    grain: int
    scratch_bytes: int
    # It fills this many slots, which come last.
    result_count: int = 1


@dataclass(frozen=True)
class Binding:
    parameters: Sequence[Parameter]
    # Names that only the checkpoint of a deeper model has.
    surplus: Sequence[str]
    temporary_bytes: Sequence[int]
    parameter_slots: Sequence[int]
    launches: Sequence[FixedLaunch]


def encode_parameters(parameters: Sequence[Parameter], surplus: Sequence[str]) -> bytes:
    """The first part of the section, which is enough to read a checkpoint."""
    words = WordWriter()

    def piece(item: Piece) -> None:
        words.each(item.names, words.string)
        words.each(item.stored_shape, words.integer)
        words.each(item.extents, words.integer)
        for offset, strides in (item.source, item.destination):
            for number in (offset, *strides):
                words.integer(number)

    def parameter(item: Parameter) -> None:
        words.string(item.name)
        words.string(item.dtype)
        words.each(item.shape, words.integer)
        words.integer(item.optional)
        words.each(item.forms, lambda form: words.each(form, piece))

    words.integer(_VERSION)
    words.each(parameters, parameter)
    words.each(surplus, words.string)
    return bytes(words.data)


def encode_binding(binding: Binding) -> bytes:
    words = WordWriter()

    def launch(item: FixedLaunch) -> None:
        words.integer(item.kernel)
        words.integer(item.result_count)
        words.each(item.slots, words.integer)
        words.each([0 if isinstance(s, Coordinate) else s for s in item.scalars], words.integer)
        for count in (item.work, item.grain, item.scratch_bytes):
            words.integer(count)

    words.each(binding.temporary_bytes, words.integer)
    for slot in binding.parameter_slots:
        words.integer(slot)
    words.each(binding.launches, launch)
    coordinates = [
        (number, index, scalar.axis)
        for number, item in enumerate(binding.launches)
        for index, scalar in enumerate(item.scalars)
        if isinstance(scalar, Coordinate)
    ]
    if coordinates:
        words.integer(len(coordinates))
        for number in itertools.chain(*coordinates):
            words.integer(number)
    return encode_parameters(binding.parameters, binding.surplus) + words.data
