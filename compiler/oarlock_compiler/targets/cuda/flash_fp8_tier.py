"""Flash attention on E4M3 codes: see device/wgmma_fp8_flash.cuh."""

from __future__ import annotations

from oarlock_compiler.backend import RUN, LaunchShape, padded_keys, slot_of_key
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.flash_tiers import model_lambdas
from oarlock_compiler.targets.cuda.flash_tiles import choose_fp8_flash_tiles
from oarlock_compiler.targets.cuda.templates import Lambda
from oarlock_compiler.targets.cuda.tensor_maps import Strided
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.flash import Flash, suffix_of
from oarlock_compiler.targets.gpu.frame import PRIVATE, Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_dialects import sizes, tensors
from oarlock_dialects.dtypes import F32, I32
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size


def fp8_flash(architecture: Architecture, flash: Flash, is_chosen: Size) -> LaunchShape:
    attention = flash.attention
    if not architecture.has_wgmma:
        raise CompileError("attention on codes needs the tensor cores of sm_90")
    most_queries = flash.ranges.interval(attention.queries)[1]
    tiles = choose_fp8_flash_tiles(architecture, attention.depth, attention.width, most_queries)
    views = [_matrices(flash, factor) for factor in flash.factors]
    counts = (tiles.queries, tiles.keys, tiles.width)
    maps = [view.tensor_map(flash.kernel, n) for view, n in zip(views, counts, strict=True)]
    frame = Frame(flash.kernel, tiles.threads, "_e4m3" + suffix_of(tiles.tier, counts), maps)
    frame.shared_bytes, frame.is_persistent = tiles.shared_bytes, True

    def query_scale(scale: Pointer, batch: Lanes, query: Lanes) -> None:
        at = flash.in_batch(frame, batch).at({attention.query_loop: query})
        scale.store(at.load(attention.scales[0]))

    def key_scales(scales: Pointer, batch: Lanes, key: Lanes) -> None:
        at = flash.in_batch(frame, batch).at({attention.key_loop: key})
        for number, access in enumerate(attention.scales[1:]):
            (scales + number).store(at.load(access))

    coordinates = [size for view in views for size in view.coordinates]
    lambdas = model_lambdas(flash, frame, tiles.queries, coordinates)
    lambdas += [Lambda(PRIVATE, F32, 2, query_scale), Lambda(PRIVATE, F32, 2, key_scales)]
    settings = [tiles.queries, attention.depth, tiles.width, attention.rounds, tiles.query_stages]
    items = flash.items(tiles.queries)
    with frame.building():
        scale = lanes.constant(0 if attention.has_softcap else attention.scale, F32)
        operands = [frame.size(items).resize(I32).value, scale.value, *frame.tensor_maps]
        templates.call(frame, "wgmma_fp8_flash", settings, operands, lambdas)
    return frame.launch(items * is_chosen, 0, [size for view in views for size in view.scalars])


def _matrices(flash: Flash, factor: Factor) -> Strided:
    """Its matrices lie one after the other, so one coordinate serves for any batch axes."""
    (line,), (term,), access = factor.own_loops, factor.sum_loops, factor.access
    lines, terms = (flash.ranges.extents[loop] for loop in (line, term))
    is_value = factor is flash.value
    pitch = padded_keys(terms) if is_value else terms
    start = sizes.substitute(access.offset, {line: 0, term: 0})
    places = [(1, 0, pitch)] * (lines != 1) + [
        (0, n, slot_of_key(n) if is_value else n)
        for n in range(min(RUN, flash.ranges.interval(terms)[1]))
    ]
    if pitch % RUN != 0 or any(
        sizes.substitute(access.offset, {line: down, term: along}) - start != distance
        for down, along, distance in places
    ):
        raise CompileError("attention's codes are not laid out as tile-attention leaves them")
    matrix = lines * pitch
    count = tensors.element_count(access.source) // matrix
    return Strided(
        factor, True, [0, pitch, lines, count, 1, pitch, matrix, RUN], [start // matrix, 0]
    )
