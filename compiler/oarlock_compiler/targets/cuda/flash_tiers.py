"""Flash attention on tensor cores: see device/flash.cuh, and its two templates for 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.flash_tiles import choose_flash_tiles
from oarlock_compiler.targets.cuda.mma_tier import fetcher
from oarlock_compiler.targets.cuda.templates import FINISHED_LANES, Lambda
from oarlock_compiler.targets.cuda.tensor_maps import strided
from oarlock_compiler.targets.gpu.flash import Flash, suffix_of
from oarlock_compiler.targets.gpu.frame import PRIVATE, Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32, I32
from oarlock_dialects.ops.attending import HIDDEN, MIXED, PLAIN, TILE
from oarlock_dialects.sizes import Size


def tensor_core_flash(architecture: Architecture, flash: Flash, is_chosen: Size) -> LaunchShape:
    attention, ranges = flash.attention, flash.ranges
    views = [view for x in flash.factors if (view := strided(x, x.is_depth_major, ranges))]
    tiles = choose_flash_tiles(
        architecture,
        attention.depth,
        attention.width,
        ranges.interval(attention.queries)[1],
        # The wgmma tier has no registers to spare for random numbers.
        len(views) == len(flash.factors) and not attention.drops,
    )
    has_maps = tiles.tier == "wgmma"
    views = views if has_maps else []
    counts = (tiles.queries, tiles.keys, tiles.width)
    maps = [view.tensor_map(flash.kernel, n) for view, n in zip(views, counts, strict=False)]
    frame = Frame(flash.kernel, tiles.threads, suffix_of(tiles.tier, counts), maps)
    frame.shared_bytes, frame.is_persistent = tiles.shared_bytes, has_maps

    coordinates = [size for view in views for size in view.coordinates]
    lambdas = model_lambdas(flash, frame, tiles.queries, coordinates)
    settings = [
        f"Factor::{templates.NARROW_FACTORS[attention.query.dtype]}",
        *(templates.major(factor.is_depth_major) for factor in flash.factors),
        *(tiles.queries, tiles.keys, attention.depth, tiles.width, attention.rounds),
    ]
    if has_maps:
        settings.append(tiles.query_stages)
    else:
        in_batch = functools.partial(flash.in_batch, frame)
        settings.append("true" if attention.drops else "false")
        lambdas.append(_for_one_score(flash, frame, attention.drop))
        lambdas += [fetcher(in_batch, factor, factor.is_depth_major) for factor in flash.factors]
    items = flash.items(tiles.queries)
    with frame.building():
        scale = lanes.constant(0 if attention.has_softcap else attention.scale, F32)
        operands = [frame.size(items).resize(I32).value, scale.value, *frame.tensor_maps]
        templates.call(frame, f"{tiles.tier}_flash", settings, operands, lambdas)
    return frame.launch(items * is_chosen, 0, [size for view in views for size in view.scalars])


def tile_state_number(is_hidden: Lanes, is_plain: Lanes) -> Lanes:
    live = lanes.select(is_plain, PLAIN, lanes.constant(MIXED, I32))
    return lanes.select(is_hidden, HIDDEN, live)


def _for_one_score(
    flash: Flash, frame: Frame, change: Callable[[Position, Lanes], Lanes]
) -> Lambda:
    attention = flash.attention

    def apply(score: Pointer, batch: Lanes, query: Lanes, key: Lanes) -> None:
        at = flash.in_batch(frame, batch).at({attention.query_loop: query, attention.key_loop: key})
        score.store(change(at, score.load()))

    return Lambda(PRIVATE, F32, 3, apply)


def model_lambdas(
    flash: Flash, frame: Frame, height: int, coordinates: Sequence[Size]
) -> list[Lambda]:
    attention = flash.attention

    def locate(fields: Pointer, item: Lanes) -> None:
        work = flash.locate(frame, item.resize(I32), height)
        at = flash.in_batch(frame, work.batch, work.part)
        first, stop = (tile * TILE for tile in attention.key_tiles_of_part(at))
        queries = [work.first_query, at.size(attention.queries - 1)]
        keys = [first, lanes.minimum(stop, at.size(attention.keys))]
        values = [work.batch, work.part, *queries, *keys, *map(at.size, coordinates)]
        for number, value in enumerate(values):
            (fields + number).store(value.resize(I32))

    def look(state: Pointer, batch: Lanes, query_tile: Lanes, key_tile: Lanes) -> None:
        at = flash.in_batch(frame, batch)
        state.store(tile_state_number(*attention.tile_state(at, query_tile, key_tile)))

    def cap(score: Pointer) -> None:
        score.store(attention.cap(score.load() * attention.scale))

    def finish(
        sums: Pointer, batch: Lanes, part: Lanes, query: Lanes, column: Lanes, *statistics: Lanes
    ) -> None:
        at = flash.in_batch(frame, batch, part)
        flash.store(at, query, column, sums.load(FINISHED_LANES), *statistics)

    return [
        Lambda(PRIVATE, I32, 1, locate),
        Lambda(PRIVATE, I32, 3, look),
        Lambda(PRIVATE, F32, 0, cap),
        _for_one_score(flash, frame, attention.apply_terms),
        Lambda(PRIVATE, F32, 4, finish, floats=2),
    ]
