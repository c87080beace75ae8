"""Copies blocks of a contraction's factors to scratch, in the order in which tiles read them."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.matrices import transposed
from oarlock_compiler.targets.cpu.tiling import CopiedTiles
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import dtypes, sizes

# From the first to below the second.
Span = tuple[Lanes, Lanes]

# Terms that lie further apart than this many elements would each take a line of the cache.
_LONGEST_STRIDE = 64
_CACHE_LINE = 64
# A block of the right factor is prefetched while this many rows use the one before it.
_PREFETCHING_ROWS = 384


def prefetch_run(start: Pointer, count: int) -> None:
    for offset in range(0, count, _CACHE_LINE // start.dtype.itemsize):
        (start + offset).prefetch()


def are_near(access: Access, term: str) -> bool:
    """Whether a tile can read the terms where they lie."""
    stride = sizes.slope(access.offset, term)
    return isinstance(stride, int) and abs(stride) <= _LONGEST_STRIDE


class RightBlock:
    """Some panels over a span of terms. Each has a line of adjacent columns for each term."""

    def __init__(
        self, frame: Frame, access: Access, column: str, terms: Sequence[str], tiles: CopiedTiles
    ) -> None:
        self._access, self._column, self._terms, self._tiles = access, column, terms, tiles
        self._panel_size = tiles.block_depth * tiles.columns
        self._copy = frame.scratch(
            dtypes.widened(access.dtype), tiles.block_panels * self._panel_size
        )
        self._is_transposed = (
            len(terms) == 1
            and sizes.slope(access.offset, terms[0]) == 1
            and sizes.slope(access.offset, column) != 1
        )

    def panel(self, number: Lanes) -> Pointer:
        """Numbered from the first that was copied."""
        return self._copy + number * self._panel_size

    def fill(self, at: Position, first_column: Lanes, panels: Lanes, terms: Span) -> None:
        first, stop = terms
        side, depth = self._tiles.copy_lanes, at.ranges.extents[self._terms[0]]
        if not self._is_transposed or at.ranges.at_most(depth, side - 1):
            self._copy_lines(at, first_column, panels, first, terms)
            return
        self._copy_squares(at, first_column, panels, (first, stop & -side))
        if depth % side != 0:
            self._copy_lines(at, first_column, panels, first, (stop & -side, stop))

    def prefetch(self, at: Position, first_column: Lanes, first_term: Lanes, share: Lanes) -> None:
        """One of a block's shares, of which there is one for each panel and row, up to a limit."""
        tiles, access = self._tiles, self._access
        if self._is_transposed:
            pieces = _PREFETCHING_ROWS // tiles.columns or 1
            length = -(-tiles.block_depth // pieces)
            column, terms = share // pieces, [share % pieces * length]
            shares = pieces * tiles.columns * tiles.block_panels
        elif sizes.slope(access.offset, self._column) == 1:
            length, count = tiles.columns, -(-tiles.block_depth // _PREFETCHING_ROWS)
            column = share % tiles.block_panels * length
            terms = [share // tiles.block_panels * count + n for n in range(count)]
            shares = -(-tiles.block_depth // count) * tiles.block_panels
        else:
            return

        def fetch() -> None:
            for term in terms:
                here = at.unflatten(first_term + term, self._terms)
                offset = here.at({self._column: first_column + column}).size(access.offset)
                prefetch_run(at.frame.operands[access.source] + offset, length)

        lanes.when(share < shares, fetch)

    def _copy_lines(
        self, at: Position, first_column: Lanes, panels: Lanes, origin: Lanes, terms: Span
    ) -> None:
        width, columns = self._tiles.columns, at.ranges.extents[self._column]

        def copy(term: Lanes, number: Lanes, is_partial: bool) -> None:
            column = first_column + number * width
            here = at.unflatten(term, self._terms).vector_at(
                self._column, column, width, is_partial
            )
            line = widened(here, self._access).spread(width)
            (self.panel(number) + (term - origin) * width).store(line)

        whole = minimum((at.size(columns) - first_column) // width, panels)

        def step(term: Lanes, _: list[Lanes]) -> None:
            if not at.ranges.at_most(columns, width - 1):
                lanes.loop(0, whole, 1, lambda number, _: copy(term, number, False))
            if columns % width != 0:
                lanes.branch(whole < panels, lambda: copy(term, whole, True))

        lanes.loop(*terms, 1, step)

    def _copy_squares(self, at: Position, first_column: Lanes, panels: Lanes, terms: Span) -> None:
        """A square is read along its terms, and turned in registers."""
        width, side = self._tiles.columns, self._tiles.copy_lanes
        columns = at.ranges.extents[self._column]

        def band(offset: Lanes, _: list[Lanes]) -> None:
            numbers = [first_column + offset + n for n in range(side)]
            if columns % width != 0:
                # Columns past the end repeat the last, and their sums are not stored.
                numbers = [minimum(number, at.size(columns) - 1) for number in numbers]
            target = self.panel(offset // width) + offset % width

            def square(term: Lanes, _: list[Lanes]) -> None:
                along = at.vector_at(self._terms[0], term, side, False)
                read = [widened(along.at({self._column: n}), self._access) for n in numbers]
                for step, line in enumerate(transposed(read)):
                    (target + (term - terms[0] + step) * width).store(line)

            lanes.loop(*terms, side, square)

        lanes.loop(0, panels * width, side, band)


class LeftStrip:
    """A strip of rows over a span of terms. It is read where it lies, if that is as fast."""

    def __init__(
        self,
        frame: Frame,
        access: Access,
        rows: Sequence[str],
        terms: Sequence[str],
        tiles: CopiedTiles,
    ) -> None:
        self._access, self._rows, self._terms, self._tiles = access, rows, terms, tiles
        stride = sizes.slope(access.offset, terms[-1])
        is_plain = not (terms[1:] or access.guards or dtypes.is_narrow_float(access.dtype))
        self._copy: Pointer | None = None
        if not (is_plain and are_near(access, terms[0])):
            count = tiles.strip_rows * tiles.block_depth
            self._copy = frame.scratch(dtypes.widened(access.dtype), count)
        self._is_transposed = (
            stride != 1 and bool(rows) and sizes.slope(access.offset, rows[-1]) == 1
        )

    def fill(self, at: Position, rows: Span, terms: Span) -> None:
        if self._copy is None:
            return
        copy, tiles, side = self._copy, self._tiles, self._tiles.copy_lanes
        spans, loops = (rows, terms), (self._rows, self._terms)
        outer, inner = (1, 0) if self._is_transposed else (0, 1)
        length = tiles.strip_rows if self._is_transposed else tiles.block_depth

        def line(number: Lanes, _: list[Lanes]) -> None:
            here = at.unflatten(number, loops[outer])
            target = copy + ((number - spans[outer][0]) * length - spans[inner][0])

            def vector(first: Lanes, _: list[Lanes]) -> None:
                found = widened(here.run(first, loops[inner], side), self._access)
                (target + first).store(found.spread(side))

            lanes.loop(*spans[inner], side, vector)

        lanes.loop(*spans[outer], 1, line)

    def prefetch(self, at: Position, first_row: Lanes, terms: Span, share: Lanes) -> None:
        """One of a strip's shares. The processor itself foresees terms that are adjacent."""
        if self._copy is None or not self._is_transposed:
            return
        tiles, source = self._tiles, at.frame.operands[self._access.source]
        count = -(-tiles.block_depth // (tiles.strip_rows * tiles.block_panels))
        here = at.unflatten(first_row, self._rows)

        def fetch(term: Lanes, _: list[Lanes]) -> None:
            start = source + here.unflatten(term, self._terms).size(self._access.offset)
            prefetch_run(start, tiles.strip_rows)
            (start + (tiles.strip_rows - 1)).prefetch()

        first = terms[0] + share * count
        lanes.loop(first, minimum(first + count, terms[1]), 1, fetch)

    def tile(
        self, at: Position, origin: tuple[Lanes, Lanes], first: Lanes, stop: Lanes
    ) -> tuple[list[Pointer], Lanes]:
        """Where each row of a tile starts, and the distance between its terms.

        `origin` is the strip's first row and term. Rows from `stop` on hold anything.
        """
        tiles, heights = self._tiles, range(self._tiles.rows)
        if self._copy is not None and self._is_transposed:
            return [self._copy + (first - origin[0] + n) for n in heights], constant(
                tiles.strip_rows
            )
        rows = [minimum(first + n, stop - 1) for n in heights]
        if self._copy is not None:
            return [self._copy + (row - origin[0]) * tiles.block_depth for row in rows], constant(1)
        source, offset = at.frame.operands[self._access.source], self._access.offset
        start, stride = at.at({self._terms[0]: origin[1]}), sizes.slope(offset, self._terms[0])
        assert stride is not None
        starts = [source + start.unflatten(row, self._rows).size(offset) for row in rows]
        return starts, at.size(stride)


def widened(at: Position, access: Access) -> Lanes:
    return narrow_floats.widen(at.load(access), access.dtype)
