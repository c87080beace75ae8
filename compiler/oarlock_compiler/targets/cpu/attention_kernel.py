"""Flash attention, with a lane for each query, so that the softmax needs no work across lanes.

    for each work item (part, batch, block of queries):
      copy its queries into panels, transposed
      for each tile of keys that some panel can see:
        copy its keys and values
        for each panel that can see it:
          scores[key, :] = keys[key, :] @ panel, then masked
          weights = exp(scores - peak), with each query's peak and total brought up to date
          sums[column, :] = sums[column, :] * decay + values[:, column] @ weights
      store the sums, transposed

Both products broadcast from the copies, which stay in the first-level cache whatever the strides.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from oarlock_compiler.targets.cpu.factor_copies import widened
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.matrices import Matrix, add_products, for_each_rows
from oarlock_compiler.targets.cpu.tiling import choose_tiles
from oarlock_compiler.targets.loops import lanes, vector_math
from oarlock_compiler.targets.loops.attention import DEPTH, LOWEST_PEAK, PART, WIDTH, Attention
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import sizes
from oarlock_dialects.dtypes import BOOL, F32
from oarlock_dialects.ops.attending import TILE, VISIBLE_SCORE
from oarlock_dialects.sizes import Size

# A block has up to this many tiles of queries, which share each copy of the keys, ...
_MOST_TILES = 4
# ... as long as that leaves this many work items.
_FEWEST_ITEMS = 24
# A panel of fewer lanes wastes too few to pay for more code.
_NARROWED_FROM = 32


def build_attention_kernel(frame: Frame, attention: Attention) -> Size:
    """Returns the number of work items."""
    return _AttentionKernel(frame, attention).build()


@dataclass(frozen=True)
class _Panel:
    """The queries that fill a register tile's lanes, and what is kept for them between tiles."""

    first: Lanes
    # Lines of the kernel's panel size, of which this many lanes are in use.
    memory: Pointer
    size: int
    # Where the peak, the total, the queries and the sums start.
    starts: tuple[int, int, int, int]

    @property
    def peak(self) -> Pointer:
        return self.memory + self.starts[0]

    @property
    def total(self) -> Pointer:
        return self.memory + self.starts[1]

    @property
    def queries(self) -> Pointer:
        return self.memory + self.starts[2]

    @property
    def sums(self) -> Pointer:
        return self.memory + self.starts[3]


class _AttentionKernel:
    def __init__(self, frame: Frame, attention: Attention) -> None:
        self._frame, self._attention = frame, attention
        tiles = self._tiles = choose_tiles(frame.processor, F32.itemsize, attention.depth)
        size = self._size = tiles.columns
        assert TILE % size == 0
        # A panel's queries before they are transposed, and its sums after.
        self._query_rows, self._sum_rows = (
            Matrix(tiles, columns, lambda pitch: frame.scratch(F32, size * pitch))
            for columns in (attention.depth, attention.width)
        )
        self._starts = (0, size, 2 * size, (2 + self._query_rows.pitch) * size)
        self._panel_floats = self._starts[-1] + self._sum_rows.pitch * size
        self._panels = frame.scratch(F32, _MOST_TILES * TILE // size * self._panel_floats)
        # A register tile may reach past the last key, and its scores there are never read.
        most_keys = TILE + tiles.short_rows
        self._keys = frame.scratch(F32, most_keys * attention.depth)
        self._values = frame.scratch(F32, TILE * attention.width)
        self._scores = frame.scratch(F32, most_keys * size)

    def build(self) -> Size:
        attention, ranges = self._attention, self._attention.ranges
        plenty = attention.parts * attention.batches * attention.query_tiles // _FEWEST_ITEMS
        height = ranges.apply("max", ranges.apply("min", plenty, _MOST_TILES), 1) * TILE
        blocks = sizes.ceil_div(attention.queries, height)
        start = Position(self._frame, ranges.with_loops({"_block": blocks}))

        def item(number: Lanes) -> None:
            at = start.unflatten(number, [PART, *attention.batch_loops, "_block"])
            # Last first: under a causal mask the short items then even out the threads.
            first = (at.size(blocks) - 1 - at.values["_block"]) * at.size(height)
            self._block(at, first, minimum(first + at.size(height), at.size(attention.queries)))

        count = attention.parts * attention.batches * blocks
        self._frame.for_each_item(count, item)
        return count

    def _block(self, at: Position, first: Lanes, stop: Lanes) -> None:
        attention, size = self._attention, self._size

        def each_panel(
            visit: Callable[[_Panel, list[Lanes]], list[Lanes] | None], *carried: Lanes
        ) -> list[Lanes]:
            def step(query: Lanes, values: list[Lanes]) -> list[Lanes] | None:
                memory = self._panels + (query - first) // size * self._panel_floats
                return visit(_Panel(query, memory, size, self._starts), values)

            return lanes.loop(first, stop, size, step, carried)

        def key_tile(is_second_round: Lanes, tile: Lanes) -> None:
            count = minimum(at.size(attention.keys) - tile * TILE, TILE)

            def visit(panel: _Panel, is_copied: list[Lanes]) -> list[Lanes]:
                is_hidden, is_plain = attention.tile_state(at, panel.first // TILE, tile)
                (is_wanted,) = lanes.branch(
                    is_second_round & is_hidden,
                    lambda: [self._has_seen_nothing(at, panel)],
                    [~is_second_round & ~is_hidden],
                )
                lanes.when(is_wanted & ~is_copied[0], lambda: self._copy(at, tile * TILE, count))
                lanes.when(is_wanted, lambda: self._attend(at, panel, tile * TILE, count, is_plain))
                return [is_copied[0] | is_wanted]

            each_panel(visit, constant(False, BOOL))

        def one_round(number: Lanes, _: list[Lanes]) -> None:
            def any_panel() -> list[Lanes]:
                nothing = constant(False, BOOL)
                return each_panel(
                    lambda p, found: [found[0] | self._has_seen_nothing(at, p)], nothing
                )

            (is_needed,) = lanes.branch(number > 0, any_panel, [constant(True, BOOL)])
            lanes.when(
                is_needed,
                lambda: attention.for_each_key_tile(at, lambda tile, _: key_tile(number > 0, tile)),
            )

        each_panel(lambda panel, _: self._start(at, panel))
        lanes.loop(constant(0), attention.rounds, 1, one_round)
        each_panel(lambda panel, _: self._store(at, panel))

    def _across(self, at: Position, panel: _Panel) -> Position:
        is_partial = self._attention.queries % panel.size != 0
        return at.vector_at(self._attention.query_loop, panel.first, panel.size, is_partial)

    def _has_seen_nothing(self, at: Position, panel: _Panel) -> Lanes:
        is_low = self._across(at, panel).masked(panel.peak.load(self._size) < VISIBLE_SCORE)
        assert is_low is not None
        return is_low.any()

    def _lines(self, start: Pointer) -> Matrix:
        return Matrix(self._tiles, self._size, lambda _: start)

    def _start(self, at: Position, panel: _Panel) -> None:
        attention, size = self._attention, self._size
        panel.peak.store(constant(LOWEST_PEAK, F32, size))
        panel.total.store(constant(0, F32, size))
        self._lines(panel.sums).clear(constant(attention.width))

        def copy(lane: Lanes, _: list[Lanes]) -> None:
            def piece(here: Position, _: list[Lanes]) -> None:
                scaled = widened(here, attention.query) * attention.scale
                (self._query_rows.row(lane) + here.values[DEPTH]).store(scaled.spread(here.width))

            # Lanes past the end repeat the last query.
            query = minimum(panel.first + lane, at.size(attention.queries) - 1)
            at.at({attention.query_loop: query}).vector_loop(DEPTH, self._tiles.lanes, piece)

        lanes.loop(constant(0), size, 1, copy)
        self._query_rows.transpose_into(self._lines(panel.queries), constant(size))

    def _store(self, at: Position, panel: _Panel) -> None:
        attention, width = self._attention, self._tiles.lanes
        self._lines(panel.sums).transpose_into(self._sum_rows, constant(attention.width))

        def query(lane: Lanes, _: list[Lanes]) -> None:
            row, total = (
                at.at({attention.query_loop: panel.first + lane}),
                (panel.total + lane).load(),
            )

            def piece(here: Position, _: list[Lanes]) -> None:
                sums = self._sum_rows.row(lane) + here.values[WIDTH]
                attention.store(here, sums.load(width, here.mask), total)

            row.vector_loop(WIDTH, width, piece)
            attention.store_statistics(row, (panel.peak + lane).load(), total)

        lanes.loop(0, minimum(at.size(attention.queries) - panel.first, self._size), 1, query)

    def _copy(self, at: Position, first: Lanes, count: Lanes) -> None:
        attention = self._attention

        def copy_row(row: Position, access: Access, loop: str, destination: Pointer) -> None:
            def piece(here: Position, _: list[Lanes]) -> None:
                values = widened(here, access)
                (destination + here.values[loop]).store(values.spread(here.width), here.mask)

            row.vector_loop(loop, self._size, piece)

        def key(number: Lanes, _: list[Lanes]) -> None:
            row = at.at({attention.key_loop: first + number})
            copy_row(row, attention.key, DEPTH, self._keys + number * attention.depth)
            copy_row(row, attention.value, WIDTH, self._values + number * attention.width)

        lanes.loop(0, count, 1, key)

    def _attend(
        self, at: Position, panel: _Panel, first: Lanes, count: Lanes, is_plain: Lanes
    ) -> None:
        """The last few queries go a vector at a time, where a panel would waste many lanes."""
        size, vector, queries = self._size, self._tiles.lanes, self._attention.queries

        def whole() -> None:
            self._attend_lanes(at, panel, first, count, is_plain)

        def narrow(lane: Lanes, _: list[Lanes]) -> None:
            part = _Panel(panel.first + lane, panel.memory + lane, vector, panel.starts)
            self._attend_lanes(at, part, first, count, is_plain)

        if size < _NARROWED_FROM or queries % size == 0:
            whole()
        else:
            left = at.size(queries) - panel.first
            lanes.branch(
                left > size - vector, whole, (), lambda: lanes.loop(0, left, vector, narrow)
            )

    def _attend_lanes(
        self, at: Position, panel: _Panel, first: Lanes, count: Lanes, is_plain: Lanes
    ) -> None:
        attention, size = self._attention, panel.size
        self._score(panel, count)
        across, old_peak = self._across(at, panel), panel.peak.load(size)

        def find_peak(has_terms: bool) -> list[Lanes]:
            def step(key: Lanes, peak: list[Lanes]) -> list[Lanes]:
                line = self._scores + key * size
                score = attention.cap(line.load(size))
                if has_terms:
                    score = attention.apply_terms(
                        across.at({attention.key_loop: first + key}), score
                    )
                if has_terms or attention.has_softcap:
                    line.store(score)
                return [lanes.maximum(score, peak[0])]

            return lanes.loop(0, count, 1, step, [old_peak])

        (peak,) = lanes.branch(
            is_plain, lambda: find_peak(False), [old_peak], lambda: find_peak(True)
        )

        def weigh(key: Lanes, total: list[Lanes]) -> list[Lanes]:
            line = self._scores + key * size
            weight = vector_math.softmax_weight(line.load(size) - peak)
            line.store(attention.drop(across.at({attention.key_loop: first + key}), weight))
            return [total[0] + weight]

        decay = vector_math.softmax_weight(old_peak - peak)
        (total,) = lanes.loop(0, count, 1, weigh, [constant(0, F32, size)])
        panel.total.store(lanes.multiply_add(panel.total.load(size), decay, total))
        panel.peak.store(peak)
        self._accumulate(panel, count, decay)

    def _score(self, panel: _Panel, count: Lanes) -> None:
        depth, size = self._attention.depth, panel.size

        def tile(keys: list[Lanes]) -> None:
            lefts, zeros = [self._keys + key * depth for key in keys], constant(0, F32, size)
            sums = add_products(
                lefts, 1, panel.queries, self._size, constant(depth), [zeros] * len(keys)
            )
            for key, total in zip(keys, sums, strict=True):
                (self._scores + key * size).store(total)

        for_each_rows(self._tiles, count, tile)

    def _accumulate(self, panel: _Panel, count: Lanes, decay: Lanes) -> None:
        tiles, width = self._tiles, self._attention.width

        def columns(first: int, stop: int, height: int) -> None:
            def tile(column: Lanes, _: list[Lanes]) -> None:
                lines = [panel.sums + (column + row) * self._size for row in range(height)]
                lefts = [self._values + (column + row) for row in range(height)]
                sums = [constant(0, F32, panel.size)] * height
                sums = add_products(lefts, width, self._scores, panel.size, count, sums)
                for line, total in zip(lines, sums, strict=True):
                    line.store(lanes.multiply_add(line.load(panel.size), decay, total))

            if first < stop:
                lanes.loop(constant(first), stop, height, tile)

        whole = width - width % tiles.rows
        if width - whole == tiles.rows - tiles.short_rows and whole:
            # Two short tiles keep the multipliers busier than a whole one and a thin one.
            columns(0, whole - tiles.rows, tiles.rows)
            columns(whole - tiles.rows, width, tiles.short_rows)
        else:
            columns(0, whole, tiles.rows)
            columns(whole, width, width - whole)
