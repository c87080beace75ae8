"""A kernel's `oar.flash_gradient` ops, and the arithmetic that all targets share."""

from __future__ import annotations

import math
from typing import NamedTuple

from mlir import ir

from oarlock_compiler.targets.loops import lanes, vector_math
from oarlock_compiler.targets.loops.attention import DEPTH, WIDTH, TiledScores
from oarlock_compiler.targets.loops.generics import first_op
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ranges import Ranges


def flash_gradient_op(kernel: ir.Operation) -> ir.Operation | None:
    return first_op(kernel, "oar.flash_gradient")


class Row(NamedTuple):
    """What a query's scores have in common."""

    peak: Lanes
    # 1 over the total.
    share: Lanes
    baseline: Lanes


class AttentionGradient(TiledScores):
    """Its `results` are the gradients that are wanted, by the names of the factors."""

    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        super().__init__(op, ranges)
        self.cotangent = self._access("cotangent", self.query_loop, WIDTH)
        self.baseline = self._access("baseline", self.query_loop, WIDTH)
        self.statistics = self._access("statistics", self.query_loop, WIDTH)

    def loops_of(self, result: str) -> tuple[str, str]:
        rows = self.query_loop if result == "query" else self.key_loop
        return rows, WIDTH if result == "value" else DEPTH

    @property
    def needs_slopes(self) -> bool:
        return self.results.keys() != {"value"}

    def row(self, at: Position) -> Row:
        first, second = (at.at({WIDTH: at.size(column)}) for column in (0, 1))
        # Any total but an empty row's is at least 1.
        share = lanes.constant(1, F32) / lanes.maximum(0.5, second.load(self.statistics))
        return Row(first.load(self.statistics), share, first.load(self.baseline))

    def pull_back(
        self, at: Position, scaled: Lanes, of_weight: Lanes, row: Row, has_terms: bool
    ) -> tuple[Lanes, Lanes]:
        """The weight that multiplies the value, and the gradient by the scaled product.

        `of_weight` is the product of the cotangent and the value. No lane may be outside.
        """
        score = capped = self.cap(scaled)
        is_visible = self.term("mask", at) if has_terms else None
        if is_visible is not None:
            score = lanes.select(is_visible, score, 0.0)
        if has_terms and (bias := self.term("bias", at)) is not None:
            score += bias
        # The peak may come from a kernel that rounds its products in another way.
        below = lanes.minimum(0.0, score - row.peak)
        if at.frame.has_exp2:
            power = lanes.apply("math.exp2", below * math.log2(math.e))
        else:
            power = vector_math.softmax_weight(below)
        kept = weight = power * row.share
        if (keep := self.term("keep", at)) is not None:
            kept, of_weight = (lanes.select(keep, x * self.gain, 0.0) for x in (weight, of_weight))
        slope = weight * (of_weight - row.baseline)
        if self.softcap is not None:
            slope *= self.softcap - capped * capped * (1 / self.softcap)
        return kept, slope if is_visible is None else lanes.select(is_visible, slope, 0.0)
