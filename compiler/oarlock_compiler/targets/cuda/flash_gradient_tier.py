"""Attention's gradients on tensor cores: see device/mma_flash_gradient.cuh."""

from __future__ import annotations

import functools

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.flash_tiers import tile_state_number
from oarlock_compiler.targets.cuda.flash_tiles import GRADIENT_THREADS, gradient_shared_bytes
from oarlock_compiler.targets.cuda.mma_tier import fetcher
from oarlock_compiler.targets.cuda.templates import FINISHED_LANES, Lambda
from oarlock_compiler.targets.gpu.flash import suffix_of
from oarlock_compiler.targets.gpu.flash_gradient import Sweep
from oarlock_compiler.targets.gpu.frame import PRIVATE, Frame
from oarlock_compiler.targets.loops.attention_gradient import Row
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_dialects.dtypes import F32, I32
from oarlock_dialects.ops.attending import TILE


def mma_flash_gradient(sweep: Sweep) -> LaunchShape:
    gradient = sweep.gradient
    frame = Frame(sweep.kernel, GRADIENT_THREADS, sweep.suffix + suffix_of("mma", (TILE, TILE)))
    frame.shared_bytes = gradient_shared_bytes(gradient.depth, gradient.width)
    in_batch = functools.partial(sweep.in_batch, frame)
    fetches = [fetcher(in_batch, x, True) for x in (*sweep.own_factors, *sweep.other_factors)]
    choices = (sweep.owns_keys, sweep.by_slopes, sweep.by_weights, gradient.drops)
    settings = [
        f"Factor::{templates.NARROW_FACTORS[gradient.query.dtype]}",
        *("true" if choice else "false" for choice in choices),
        *(gradient.depth, gradient.width),
    ]
    with frame.building():
        items, lambdas = frame.size(sweep.items).resize(I32), _model_lambdas(sweep, frame)
        templates.call(frame, "mma_flash_gradient", settings, [items.value], [*lambdas, *fetches])
    return frame.launch(sweep.items)


def _model_lambdas(sweep: Sweep, frame: Frame) -> list[Lambda]:
    gradient, in_batch = sweep.gradient, functools.partial(sweep.in_batch, frame)

    def locate(fields: Pointer, item: Lanes) -> None:
        batch, first = sweep.locate(frame, item.resize(I32))
        part, last, start, stop = map(frame.size, (0, sweep.owned - 1, 0, sweep.others))
        for number, value in enumerate([batch, part, first, last, start, stop]):
            (fields + number).store(value.resize(I32))

    def look(state: Pointer, batch: Lanes, own_tile: Lanes, other_tile: Lanes) -> None:
        state.store(tile_state_number(*sweep.tile_state(in_batch(batch), own_tile, other_tile)))

    def describe(row: Pointer, batch: Lanes, query: Lanes) -> None:
        for number, value in enumerate(
            gradient.row(in_batch(batch).at({gradient.query_loop: query}))
        ):
            (row + number).store(value)

    def pull_back(
        has_terms: bool, pair: Pointer, batch: Lanes, own: Lanes, other: Lanes, *row: Lanes
    ) -> None:
        at = in_batch(batch).at({sweep.own_loop: own, sweep.other_loop: other})
        products = pair.load() * gradient.scale, (pair + 1).load()
        for number, value in enumerate(gradient.pull_back(at, *products, Row(*row), has_terms)):
            (pair + number).store(value)

    def finish(
        name: str | None, sums: Pointer, batch: Lanes, _: Lanes, row: Lanes, column: Lanes
    ) -> None:
        if name is not None:
            sweep.store(in_batch(batch), name, row, column, sums.load(FINISHED_LANES))

    results = (sweep.by_slopes, sweep.by_weights)
    return [
        Lambda(PRIVATE, I32, 1, locate),
        Lambda(PRIVATE, I32, 3, look),
        Lambda(PRIVATE, F32, 2, describe),
        *(
            Lambda(PRIVATE, F32, 3, functools.partial(pull_back, x), floats=3)
            for x in (False, True)
        ),
        *(Lambda(PRIVATE, F32, 4, functools.partial(finish, name)) for name in results),
    ]
