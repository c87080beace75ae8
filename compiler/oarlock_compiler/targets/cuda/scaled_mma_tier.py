"""The tier for codes on sm_80 and later, in any layout: see device/scaled_mma_gemm.cuh."""

from __future__ import annotations

import functools

from oarlock_compiler.backend import LaunchShape
from oarlock_compiler.targets.cuda import templates
from oarlock_compiler.targets.cuda.architectures import Architecture
from oarlock_compiler.targets.cuda.instructions import has_column_scales, is_native
from oarlock_compiler.targets.cuda.mma_tier import MOST_STAGES, fetcher, mma_tiles, new_frame
from oarlock_compiler.targets.cuda.templates import FACTORS, Lambda
from oarlock_compiler.targets.gpu.contraction import Contraction, Tier, Tiling
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.gpu.tiling import Variant
from oarlock_dialects.dtypes import F8E4M3FN, F8E8M0FNU, F32, DType

_SCALES = {F32: "f32", F8E8M0FNU: "e8m0", F8E4M3FN: "e4m3"}


def scaled_mma_tier(contraction: Contraction, architecture: Architecture, dtype: DType) -> Tier:
    return Tier(mma_tiles(contraction, dtype), functools.partial(_build, architecture, dtype))


def _build(
    architecture: Architecture, dtype: DType, contraction: Contraction, variant: Variant
) -> list[LaunchShape]:
    frame = new_frame(contraction, variant)
    tiling = Tiling(contraction, variant, frame)
    tile, factors = tiling.tile, (contraction.left, contraction.right)
    left_bytes, right_bytes = (_line_bytes(factor, tile.depth) for factor in factors)
    stage_bytes = tile.rows * left_bytes + tile.columns * right_bytes
    stages = min(MOST_STAGES, architecture.shared_bytes // stage_bytes)
    frame.shared_bytes = stages * stage_bytes
    lambdas = [
        *(_code_fetcher(contraction, frame, factor) for factor in factors),
        *(templates.scale_reader(contraction, tiling, factor) for factor in factors),
    ]
    with frame.building():
        by_column = has_column_scales(contraction)
        types = [_codes(contraction.left, dtype), _codes(contraction.right, dtype, by_column)]
        templates.call_template("scaled_mma_gemm", types, tiling, [stages], lambdas=lambdas)
    return tiling.launches()


def _line_bytes(factor: Factor, terms: int) -> int:
    """With its scales, which fill whole words."""
    codes, scales = terms * templates.bits_of(factor.access.dtype) // 8, factor.scales
    return codes + (max(terms // scales.terms, 4) if scales else 0)


def _codes(factor: Factor, dtype: DType, by_column: bool = False) -> str:
    scales = factor.scales
    scale, terms = (_SCALES[scales.access.dtype], scales.terms) if scales else ("none", 0)
    stored = FACTORS[factor.access.dtype]
    multiplied = stored if is_native(factor, dtype) else FACTORS[dtype]
    more = ", true" * by_column
    return f"Codes<Factor::{multiplied}, Factor::{stored}, Scale::{scale}, {terms}{more}>"


def _code_fetcher(contraction: Contraction, frame: Frame, factor: Factor) -> Lambda:
    ranges = contraction.ranges
    if factor.access.is_packed:
        factor, ranges = factor.by_bytes(ranges)
    return fetcher(lambda batch: contraction.in_batch(frame, batch).within(ranges), factor, True)
