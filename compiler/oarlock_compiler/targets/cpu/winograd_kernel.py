"""A 3x3 convolution of stride 1 by Winograd's F(2x2, 3x3): 16 products for a patch, not 36.

A patch is 2x2 pixels of the result. Weights are transformed as they are read, so they are stored as
any convolution's are, and take no more of the memory's bandwidth.

    for each run of items (batch, group of columns, some patches):
      for each block of channels:
        transform the 4x4 pixels around each patch, and the 3x3 weights, into 16 matrices each
        add the 16 products to as many matrices of sums
      for each patch:
        transform its sums, apply the epilogue and store

No pixel of the result depends on one outside its window, which larger patches would not ensure.
But the transforms turn an infinity into NaN, so a patch that is not finite is summed directly.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oarlock_compiler.targets.cpu.epilogues import Epilogues, batch_and_row_loops
from oarlock_compiler.targets.cpu.factor_copies import Span, prefetch_run, widened
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.matrices import Matrix, covered_rows
from oarlock_compiler.targets.cpu.tiling import choose_patch_tiles, choose_tiles, suits_winograd
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.generics import Access, Generic
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.dtypes import F32
from oarlock_dialects.sizes import Size

# The loops of the sum, and those over the patches of an image.
_TAPS, _CHANNEL, _PATCH = ("_tap_y", "_tap_x"), "_channel", ("_patch_y", "_patch_x")
_WINDOW, _POINTS = 3, 16
# Between matrices, so that the same element of each falls into another set of the cache.
_GAP = 16

Transform = Callable[..., list[Lanes]]


@dataclass(frozen=True)
class Convolution:
    """A contraction's factors, in terms of taps and channels."""

    image: Access
    weights: Access
    channels: int


def as_winograd(product: Generic) -> Convolution | None:
    """None unless the kernel can take it, and would be faster."""
    rows, depth = batch_and_row_loops(product)[1], product.count(product.reduced)
    columns = product.extent(product.parallel[-1])
    if product.dtype != F32 or product.is_scaled or len(rows) < len(_TAPS):
        return None
    if not isinstance(depth, int) or not isinstance(columns, int):
        return None
    channels = depth // _WINDOW**2
    y, x, channel = map(sizes.dimension, (*_TAPS, _CHANNEL))
    # With no padding, a row of the window is one loop.
    forms: dict[tuple[Size, ...], list[Size]] = {
        (_WINDOW, _WINDOW, channels): [y, x, channel],
        (_WINDOW, _WINDOW * channels): [y, x * channels + channel],
    }
    form = forms.get(tuple(map(product.extent, product.reduced)))
    patches = product.ranges.example(sizes.product(_patch_extents(product).values()))
    pixels = product.ranges.example(product.count(rows))
    if form is None or not suits_winograd(pixels, patches, channels, columns):
        return None
    terms = dict(zip(product.reduced, form, strict=True))
    image, weights = (_substituted(factor, terms) for factor in product.inputs[:2])
    slides = all(_slides(image, *loops) for loops in zip(rows[-2:], _TAPS, strict=True))
    has_runs = sizes.slope(image.offset, _CHANNEL) == 1
    return Convolution(image, weights, channels) if slides and has_runs else None


def _substituted(access: Access | None, values: dict[str, Size]) -> Access:
    assert access is not None
    offset, *guards = (sizes.substitute(size, values) for size in (access.offset, *access.guards))
    return dataclasses.replace(access, offset=offset, guards=tuple(guards))


def _slides(image: Access, pixel: str, tap: str) -> bool:
    """Whether the next tap of a pixel reads what this tap of the next pixel does."""
    moved = _substituted(image, {pixel: sizes.dimension(pixel) + 1, tap: sizes.dimension(tap) - 1})
    return (moved.offset, moved.guards) == (image.offset, image.guards)


def _patch_extents(product: Generic) -> dict[str, Size]:
    *images, height, width = batch_and_row_loops(product)[1]
    halves = (sizes.ceil_div(product.extent(loop), 2) for loop in (height, width))
    return {loop: product.extent(loop) for loop in images} | dict(zip(_PATCH, halves, strict=True))


def build_winograd_kernel(
    frame: Frame, convolution: Convolution, product: Generic, *epilogues: Generic
) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    return _WinogradKernel(frame, convolution, product, epilogues).build(), 1


def _of_pixels(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> list[Lanes]:
    return [a - c, b + c, c - b, b - d]


def _of_weights(a: Lanes, b: Lanes, c: Lanes) -> list[Lanes]:
    """Twice the middle two, which `_of_sums` halves."""
    ends = a + c
    return [a, ends + b, ends - b, c]


def _of_sums(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> list[Lanes]:
    return [lanes.multiply_add(b + c, 0.5, a), lanes.multiply_add(b - c, 0.5, -d)]


def _both_ways(transform: Transform, side: int, load: Callable[[int, int], Lanes]) -> list[Lanes]:
    """Of a square, along its rows and then its columns. The result is in row-major order."""
    rows = [transform(*(load(y, x) for x in range(side))) for y in range(side)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return list(itertools.chain(*zip(*columns, strict=True)))


class _Points:
    """A matrix for each point of the transform."""

    def __init__(self, frame: Frame, rows: int, columns: int) -> None:
        self._tiles = choose_tiles(frame.processor, F32.itemsize, columns)
        self._columns, self._size = columns, rows * columns + _GAP
        self._start = frame.scratch(F32, _POINTS * self._size)

    def matrix(self, point: Lanes) -> Matrix:
        return Matrix(self._tiles, self._columns, lambda _: self._start + point * self._size)

    def elements(self, row: Lanes, column: Lanes) -> list[Pointer]:
        first = self._start + (row * self._columns + column)
        return [first + point * self._size for point in range(_POINTS)]

    def store(self, row: Lanes, column: Lanes, values: Sequence[Lanes]) -> None:
        for element, value in zip(self.elements(row, column), values, strict=True):
            element.store(value)


class _WinogradKernel:
    def __init__(
        self, frame: Frame, convolution: Convolution, product: Generic, epilogues: Sequence[Generic]
    ) -> None:
        self._frame, self._convolution, self._product = frame, convolution, product
        self._batch, self._rows = batch_and_row_loops(product)
        self._column, self._patches = product.parallel[-1], _patch_extents(product)
        self._columns: int = product.ranges.example(product.extent(self._column))
        self._tiles = choose_tiles(frame.processor, F32.itemsize, convolution.channels)
        self._blocks = blocks = choose_patch_tiles(
            frame.processor, convolution.channels, self._columns
        )
        self._pixels = _Points(frame, blocks.most_patches, blocks.channels)
        self._weights = _Points(frame, blocks.channels, blocks.columns)
        self._sums = _Points(frame, blocks.most_patches, blocks.columns)
        self._finished = frame.scratch(F32, 4 * blocks.columns)
        self._epilogues = Epilogues(frame, product, epilogues, blocks.columns)

    def build(self) -> Size:
        blocks, frame, height = self._blocks, self._frame, self._tiles.rows
        patches = sizes.product(self._patches.values())
        tile_count, groups = sizes.ceil_div(patches, height), -(-self._columns // blocks.columns)
        parts = sizes.ceil_div(tile_count, blocks.item_tiles)
        extents = dict.fromkeys(_TAPS, _WINDOW) | {_CHANNEL: self._convolution.channels}
        ranges = self._product.ranges.with_loops({**extents, **self._patches, "_group": groups})
        start = Position(frame, ranges)

        def run(carried: list[Lanes]) -> list[Lanes]:
            (item,), items = carried, start.divisor(parts)
            at, part = start.unflatten(item // items, [*self._batch, "_group"]), item % items
            count = minimum(minimum(items - part, frame.end - item), blocks.run_items)
            first, stop = (n * at.size(tile_count) // items * height for n in (part, part + count))
            column = at.values["_group"] * blocks.columns
            self._run(at, (first, minimum(stop, at.size(patches))), column)
            return [item + count]

        lanes.loop_while(lambda carried: carried[0] < frame.end, run, [frame.begin])
        return self._product.count(self._batch) * groups * parts

    def _run(self, at: Position, patches: Span, column: Lanes) -> None:
        blocks, channels = self._blocks, self._convolution.channels
        first, stop = patches

        def block(channel: Lanes, _: list[Lanes]) -> None:
            terms = (channel, minimum(channel + blocks.channels, channels))

            def patch(row: Lanes, _: list[Lanes]) -> None:
                # Rows past the end repeat the last, and are not stored.
                self._transform_pixels(
                    self._at_patch(at, minimum(first + row, stop - 1)), row, terms
                )

            lanes.loop(0, covered_rows(self._tiles, stop - first), 1, patch)
            self._transform_weights(at, terms, column)
            lanes.loop(
                constant(0),
                _POINTS,
                1,
                lambda point, _: self._multiply(at, point, stop - first, terms, column),
            )

        def finish(patch: Lanes, _: list[Lanes]) -> None:
            self._finish(self._at_patch(at, patch), patch - first, column)

        lanes.loop(constant(0), channels, blocks.channels, block)
        lanes.loop(first, stop, 1, finish)

    def _at_patch(self, at: Position, number: Lanes) -> Position:
        """At its first pixel."""
        at = at.unflatten(number, list(self._patches))
        return at.at({p: at.values[n] * 2 for p, n in zip(self._rows[-2:], _PATCH, strict=True)})

    def _moved(self, at: Position, steps: Sequence[Lanes | int]) -> Position:
        """To another pixel of a patch. At an odd edge it stays, and its result is not stored."""
        return at.at(
            {
                loop: minimum(at.values[loop] + step, at.size(self._product.extent(loop)) - 1)
                for loop, step in zip(self._rows[-2:], steps, strict=True)
            }
        )

    def _transform_pixels(self, at: Position, row: Lanes, terms: Span) -> None:
        def vector(here: Position, _: list[Lanes]) -> None:
            def load(*place: int) -> Lanes:
                taps = {t: constant(min(n, _WINDOW - 1)) for t, n in zip(_TAPS, place, strict=True)}
                pixel = self._moved(here, [n // _WINDOW for n in place])
                return widened(pixel.at(taps), self._convolution.image)

            points = _both_ways(_of_pixels, _WINDOW + 1, load)
            self._pixels.store(row, here.values[_CHANNEL] - terms[0], points)

        at.vector_loop(_CHANNEL, self._tiles.lanes, vector, bounds=terms)

    def _each_vector(
        self, at: Position, column: Lanes, visit: Callable[[Position, Lanes], object]
    ) -> None:
        """Of a group of columns, with its offset there."""
        width, is_partial = self._tiles.lanes, self._columns % self._blocks.columns != 0

        def step(offset: Lanes, _: list[Lanes]) -> None:
            visit(at.vector_at(self._column, column + offset, width, is_partial), offset)

        lanes.loop(constant(0), self._blocks.columns, width, step)

    def _transform_weights(self, at: Position, terms: Span, column: Lanes) -> None:
        def vector(here: Position, offset: Lanes) -> None:
            def load(*place: int) -> Lanes:
                taps = dict(zip(_TAPS, map(constant, place), strict=True))
                return widened(here.at(taps), self._convolution.weights)

            points = _both_ways(_of_weights, _WINDOW, load)
            self._weights.store(here.values[_CHANNEL] - terms[0], offset, points)

        lanes.loop(*terms, 1, lambda n, _: self._each_vector(at.at({_CHANNEL: n}), column, vector))

    def _multiply(
        self, at: Position, point: Lanes, rows: Lanes, terms: Span, column: Lanes
    ) -> None:
        """Meanwhile it prefetches a share of the weights that are transformed next."""
        blocks, weights = self._blocks, self._convolution.weights
        goes_on = terms[1] < self._convolution.channels
        next_channel = lanes.select(goes_on, terms[1], 0)
        next_column = lanes.select(goes_on, column, column + blocks.columns)
        lines = _WINDOW**2 * blocks.channels
        share = (rows * _POINTS + (lines * self._tiles.rows - 1)) // (rows * _POINTS)
        first = point * -(-lines // _POINTS)

        def prefetch(line: Lanes, _: list[Lanes]) -> None:
            here = at.unflatten(line // blocks.channels, _TAPS)
            here = here.at({_CHANNEL: next_channel + line % blocks.channels})
            for offset in range(0, blocks.columns, self._tiles.columns):
                place = here.at({self._column: next_column + offset}).size(weights.offset)
                prefetch_run(self._frame.operands[weights.source] + place, self._tiles.columns)

        def pause(tile: Lanes) -> None:
            start = first + tile * share
            lanes.loop(start, minimum(start + share, first + -(-lines // _POINTS)), 1, prefetch)

        left, right = self._pixels.matrix(point), self._weights.matrix(point)
        adds = terms[0] > 0 if self._convolution.channels > blocks.channels else False
        self._sums.matrix(point).multiply(left, right, rows, terms[1] - terms[0], adds, pause)

    def _finish(self, at: Position, row: Lanes, column: Lanes) -> None:
        width, columns = self._tiles.lanes, self._blocks.columns

        def vector(offset: Lanes, residue: list[Lanes]) -> list[Lanes]:
            sums = self._sums.elements(row, offset)
            pixels = _both_ways(_of_sums, 4, lambda y, x: sums[4 * y + x].load(width))
            for number, pixel in enumerate(pixels):
                (self._finished + (offset + number * columns)).store(pixel)
            return [lanes.multiply_add(sum(pixels[1:], pixels[0]), 0.0, residue[0])]

        (residue,) = lanes.loop(constant(0), columns, width, vector, [constant(0, F32, width)])
        lanes.when(residue.is_nan().any(), lambda: self._sum_directly(at, column))

        y, x = (at.values[loop] for loop in self._rows[-2:])
        extents = [self._product.extent(loop) for loop in self._rows]
        height, length = map(at.size, extents[-2:])
        first = at.size(sizes.flatten_index(list(map(sizes.dimension, self._rows)), extents))

        def store(step: Lanes, _: list[Lanes]) -> None:
            pair = (first + step * length, first + step * length + minimum(length - x, 2))
            self._epilogues.store(at, pair, column, self._finished + step * (2 * columns))

        lanes.loop(0, minimum(height - y, 2), 1, store)

    def _sum_directly(self, at: Position, column: Lanes) -> None:
        factors, zeros = self._convolution, constant(0, F32, self._tiles.lanes)

        def add(here: Position, total: list[Lanes]) -> list[Lanes]:
            pixel, weights = widened(here, factors.image), widened(here, factors.weights)
            return [lanes.multiply_add(pixel, weights, total[0])]

        def pixel(number: Lanes, _: list[Lanes]) -> None:
            def vector(here: Position, offset: Lanes) -> None:
                (total,) = here.nest([*_TAPS, _CHANNEL], add, [zeros])
                (self._finished + (number * self._blocks.columns + offset)).store(total)

            self._each_vector(self._moved(at, [number // 2, number % 2]), column, vector)

        lanes.loop(constant(0), 4, 1, pixel)
