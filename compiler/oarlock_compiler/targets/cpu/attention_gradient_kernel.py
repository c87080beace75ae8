"""The gradients of flash attention, from one sweep over the tiles of the scores.

    for each work item (part, batch):
      for each of the part's tiles of keys:
        copy its keys and values, and transpose them
        for each tile of queries that can see it:
          copy its queries and cotangents
          weights = queries @ keys^T, and slopes = cotangents @ values^T, both then finished
          by_value += weights^T @ cotangents
          by_key += slopes^T @ queries
          by_query[its rows] += slopes @ keys
        store by_key and by_value
      store by_query

No two items add to one sum, so results do not depend on the threads. Lanes run along the keys,
as a stored mask or bias does.
"""

from __future__ import annotations

import functools

from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.cpu.matrices import Matrix
from oarlock_compiler.targets.cpu.tiling import choose_tiles
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.attention import DEPTH, PART, WIDTH
from oarlock_compiler.targets.loops.attention_gradient import AttentionGradient
from oarlock_compiler.targets.loops.generics import Access
from oarlock_compiler.targets.loops.lanes import Lanes, constant, minimum
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ops.attending import TILE
from oarlock_dialects.sizes import Size


def build_attention_gradient_kernel(frame: Frame, gradient: AttentionGradient) -> tuple[Size, Size]:
    """Returns the number of work items, and how many make a task."""
    # Only the gradient by the queries ties the tiles of keys together.
    parts = gradient.parts if "query" in gradient.results else gradient.key_tiles
    start = Position(frame, gradient.ranges.with_loops({PART: parts}))
    kernel, loops = _GradientKernel(frame, gradient), [PART, *gradient.batch_loops]
    count = parts * gradient.batches
    frame.for_each_item(count, lambda item: kernel.item(start.unflatten(item, loops), parts))
    return count, 1


class _GradientKernel:
    def __init__(self, frame: Frame, gradient: AttentionGradient) -> None:
        self._gradient = gradient
        self._tiles = choose_tiles(frame.processor, F32.itemsize, gradient.depth)
        # So no register tile reaches past a whole tile.
        assert TILE % self._tiles.rows in (0, self._tiles.short_rows)
        depth, width = gradient.depth, gradient.width

        def matrix(columns: int, rows: int = TILE) -> Matrix:
            return Matrix(self._tiles, columns, lambda pitch: frame.scratch(F32, rows * pitch))

        self._queries, self._keys = matrix(depth), matrix(depth)
        self._cotangents, self._values = matrix(width), matrix(width)
        self._flipped_keys = matrix(TILE, self._keys.pitch)
        self._flipped_values = matrix(TILE, self._values.pitch)
        self._weights, self._slopes = matrix(TILE), matrix(TILE)
        self._sums = {"key": matrix(depth), "value": matrix(width)}
        rows = gradient.query_tiles * TILE if "query" in gradient.results else 0
        self._sums["query"] = Matrix(
            self._tiles, depth, lambda pitch: frame.last_scratch(F32, rows * pitch)
        )

    def item(self, at: Position, parts: Size) -> None:
        gradient, wants_queries = self._gradient, "query" in self._gradient.results
        if wants_queries:
            self._sums["query"].clear(at.size(gradient.query_tiles * TILE))
        tiles = at.values[PART], at.size(gradient.key_tiles), at.divisor(parts)
        lanes.loop(*tiles, lambda tile, _: self._key_tile(at, tile))
        if wants_queries:
            self._store(at, "query", constant(0), at.size(gradient.queries), gradient.scale)

    def _key_tile(self, at: Position, key_tile: Lanes) -> None:
        gradient, first = self._gradient, key_tile * TILE
        count = minimum(at.size(gradient.keys) - first, TILE)
        wanted = [name for name in ("key", "value") if name in gradient.results]
        self._copy(at, gradient.key, "key", (first, count), self._keys)
        self._keys.transpose_into(self._flipped_keys, constant(TILE))
        if gradient.needs_slopes:
            self._copy(at, gradient.value, "value", (first, count), self._values)
            self._values.transpose_into(self._flipped_values, constant(TILE))
        for name in wanted:
            self._sums[name].clear(constant(TILE))

        def visit(query_tile: Lanes, _: list[Lanes]) -> None:
            is_hidden, is_plain = gradient.tile_state(at, query_tile, key_tile)
            start = query_tile * TILE
            queries = start, minimum(at.size(gradient.queries) - start, TILE)
            lanes.when(~is_hidden, lambda: self._tile(at, queries, (first, count), is_plain))

        lanes.loop(0, at.size(gradient.query_tiles), 1, visit)
        for name in wanted:
            self._store(at, name, first, count)

    def _tile(
        self, at: Position, queries: tuple[Lanes, Lanes], keys: tuple[Lanes, Lanes], is_plain: Lanes
    ) -> None:
        """Its queries and keys are a first one and a count."""
        gradient, sums, height = self._gradient, self._sums, queries[1]
        self._copy(at, gradient.query, "query", queries, self._queries, gradient.scale)
        self._copy(at, gradient.cotangent, "cotangent", queries, self._cotangents)
        self._weights.multiply(self._queries, self._flipped_keys, height, constant(gradient.depth))
        if gradient.needs_slopes:
            terms = constant(gradient.width)
            self._slopes.multiply(self._cotangents, self._flipped_values, height, terms)
        finish = functools.partial(self._finish, at, queries, keys)
        lanes.branch(is_plain, lambda: finish(False), [], lambda: finish(True))
        own_rows = constant(0), keys[1]
        if "value" in gradient.results:
            sums["value"].accumulate(self._weights, self._cotangents, own_rows, height, True)
        if "key" in gradient.results:
            sums["key"].accumulate(self._slopes, self._queries, own_rows, height, True)
        if "query" in gradient.results:
            sums["query"].accumulate(self._slopes, self._keys, queries, keys[1])

    def _finish(
        self, at: Position, queries: tuple[Lanes, Lanes], keys: tuple[Lanes, Lanes], has_terms: bool
    ) -> None:
        """Turns the two products into weights and slopes."""
        gradient, width = self._gradient, 2 * self._tiles.lanes

        def query(number: Lanes, _: list[Lanes]) -> None:
            here = at.at({gradient.query_loop: queries[0] + number})
            row = gradient.row(here)

            def piece(key: Lanes, _: list[Lanes]) -> None:
                is_partial = gradient.keys % width != 0
                across = here.vector_at(gradient.key_loop, keys[0] + key, width, is_partial)
                weight, slope = (x.row(number) + key for x in (self._weights, self._slopes))
                found = gradient.pull_back(
                    across, weight.load(width), slope.load(width), row, has_terms
                )
                weight.store(found[0])
                if gradient.needs_slopes:
                    slope.store(found[1])

            lanes.loop(0, keys[1], width, piece)

        lanes.loop(0, queries[1], 1, query)

    def _copy(
        self,
        at: Position,
        access: Access,
        name: str,
        rows: tuple[Lanes, Lanes],
        matrix: Matrix,
        scale: float = 1,
    ) -> None:
        """What it does not fill becomes zeros, since stale subnormals would slow the products."""
        gradient, (first, count) = self._gradient, rows
        loop = gradient.key_loop if name in ("key", "value") else gradient.query_loop
        columns = DEPTH if name in ("query", "key") else WIDTH

        def row(number: Lanes, _: list[Lanes]) -> None:
            def piece(here: Position, _: list[Lanes]) -> None:
                values = narrow_floats.widen(here.load(access), access.dtype).spread(here.width)
                (matrix.row(number) + here.values[columns]).store(values * scale)

            at.at({loop: first + number}).vector_loop(columns, self._tiles.lanes, piece)

        lanes.when(count < TILE, lambda: matrix.clear(constant(TILE)))
        lanes.loop(0, count, 1, row)

    def _store(self, at: Position, name: str, first: Lanes, count: Lanes, scale: float = 1) -> None:
        gradient, width = self._gradient, self._tiles.lanes
        loop, columns = gradient.loops_of(name)

        def row(number: Lanes, _: list[Lanes]) -> None:
            def piece(here: Position, _: list[Lanes]) -> None:
                sums = (self._sums[name].row(number) + here.values[columns]).load(width)
                gradient.results[name].store(here, sums * scale)

            at.at({loop: first + number}).vector_loop(columns, width, piece)

        lanes.loop(0, count, 1, row)
