from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.kernels.attention_codes import codes_and_scales, why_not_codes
from oarlock_compiler.passes.kernels.tile_bounds import TileBounds
from oarlock_compiler.passes.placement import DevicePass, placed_like
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.rewriting import clean_up, rewrite
from oarlock_dialects import operations, ops, sizes
from oarlock_dialects.dtypes import F32
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import HIDDEN, HIDING_BIAS, MIXED, PLAIN, TILE
from oarlock_dialects.program import STEP, Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

LARGEST_HEAD = 256
_FEW_QUERIES = 16
# A part of the keys must be long enough to pay for merging it.
_FEWEST_KEYS_IN_A_PART = 4 * TILE


@dataclass(frozen=True)
class TileAttention(DevicePass):
    """Turns each `oar.attention` into an `oar.flash`, and works out which of its tiles are hidden.

    The kernel also does the cast and the transposition that follow it. If there are too few queries
    to keep the workers busy, as in decoding, it deals the keys out among them. Attention in FP8
    takes codes and scales if the target has a kernel for it, and else gets a remark.
    """

    name = "tile-attention"
    # How many work items should be able to run at once.
    workers: int = 16
    # 1 for a target whose flash kernel multiplies in FP8.
    fp8: int = 0

    def run(self, program: Program) -> None:
        found = [
            op
            for function in program.entry_points()
            for op in self.own_ops(function)
            if op.name == "oar.attention"
        ]
        is_changed = False
        for op in found:
            if reason := _refusal(op):
                if op.parent == program.main():
                    remark(program, self.name, op, f"attention stores its scores, since {reason}")
            else:
                with ir.InsertionPoint(op), op.location:
                    self._replace(op, program.ranges(), self._codes(op, program))
                is_changed = True
        if is_changed:
            # Layers that have equal masks come to share one, and so its analysis.
            rewrite(program, *SIMPLIFICATIONS)
            for function in program.entry_points():
                _add_tiles(function)
            clean_up(program)

    def _codes(self, op: ir.Operation, program: Program) -> list[tuple[ir.Value, ir.Value]]:
        if not attribute(op, "fp8"):
            return []
        is_main = op.parent == program.main()
        if not self.fp8:
            reason = "only sm_90 has a kernel for them" if is_main else None
        elif not is_main:
            reason = "a generation step's cache holds them wide"
        elif program.ranges().at_most(shape(op.operands[0])[-2], _FEW_QUERIES):
            reason = f"it has at most {_FEW_QUERIES} queries"
        elif (reason := why_not_codes(op)) is None:
            return codes_and_scales(op)
        if reason:
            remark(program, self.name, op, f"attention widens its FP8 values, since {reason}")
        return []

    def _parts(self, op: ir.Operation, ranges: Ranges) -> Size:
        *batch, queries, keys = attending.scores_shape(op)
        is_step = attribute(op.parent, "sym_name") == STEP
        if not (is_step or ranges.at_most(queries, _FEW_QUERIES)):
            return 1
        items = sizes.product(batch) * sizes.ceil_div(queries, _FEW_QUERIES)
        idle = self.workers // ranges.apply("max", items, 1)
        most = keys // _FEWEST_KEYS_IN_A_PART
        if min(ranges.interval(size)[1] for size in (idle, most)) <= 1:
            return 1
        return ranges.apply("max", ranges.apply("min", idle, most), 1)

    def _replace(
        self, op: ir.Operation, ranges: Ranges, codes: list[tuple[ir.Value, ir.Value]]
    ) -> None:
        bias, mask = _bias_and_mask(op)
        replaced, order = op.result, list(range(rank(op.result) - 1))
        parts, is_partial = self._parts(op, ranges), attribute(op, "partial", False)
        if parts != 1 or is_partial:
            weighted, peak, total = attending.merge_parts(
                placed_like(op, attending.flash(op, bias, mask, F32, order, parts, codes))
            )
            result = (
                attending.join_partial(weighted, peak, total)
                if is_partial
                else attending.normalize(weighted, total, attribute(op, "empty_is_nan", False))
            )
            result = ops.cast(result, dtype(replaced))
        else:
            while len(users := operations.users(replaced)) == 1 and _can_absorb(users[0], op):
                replaced = users[0].result
                order = [
                    order[axis]
                    for axis in attribute(users[0], "permutation", range(len(order) + 1))[:-1]
                ]
            result = placed_like(
                op, attending.flash(op, bias, mask, dtype(replaced), order, None, codes)
            )
        replaced.replace_all_uses_with(result)


def _refusal(op: ir.Operation) -> str | None:
    if dtype(op.operands[0]).itemsize not in (2, 4):
        return f"it computes in {dtype(op.operands[0])}"
    for size in (shape(op.operands[0])[-1], shape(op.operands[2])[-1]):
        if not isinstance(size, int) or not 0 < size <= LARGEST_HEAD:
            return f"its head size is {size}, and not a number from 1 to {LARGEST_HEAD}"
    return None


def _can_absorb(user: ir.Operation, attention: ir.Operation) -> bool:
    if user.name == "oar.cast":
        return dtype(user.result) == dtype(attention.operands[0]) and dtype(user.operands[0]) == F32
    last = rank(attention.result) - 1
    return user.name == "oar.transpose" and last in attribute(user, "permutation")[-1:]


def _bias_and_mask(op: ir.Operation) -> tuple[ir.Value | None, ir.Value | None]:
    """In the terms of `oar.flash`, whose bias holds the fill too."""
    given, scores = attending.named_operands(op), attending.scores_shape(op)
    bias, mask = given.get("bias"), given.get("mask")
    bias = None if bias is None else ops.cast(bias, F32)
    hiding = [] if mask is None else [(mask, given.get("fill"))]
    hiding += [(attending.causal_mask(scores), None)] if attribute(op, "causal") else []
    for visible, fill in hiding:
        fill = ops.full(scores, -math.inf, F32) if fill is None else ops.cast(fill, F32)
        bias = ops.select(visible, ops.full(scores, 0, F32) if bias is None else bias, fill)
        mask = visible if mask is None or mask == visible else ops.elementwise("and", mask, visible)
    return bias, mask


def _add_tiles(function: ir.Operation) -> None:
    bounds = TileBounds()
    for op in operations.ops_in(operations.body(function)):
        given = attending.named_operands(op) if op.name == "oar.flash" else {}
        if "bias" not in given or "tiles" in given:
            continue
        axes = frozenset(range(rank(given["bias"]))[-2:])
        with ir.InsertionPoint(op), op.location:
            low, high = bounds.of(given["bias"], axes)
            zero = ops.full_like(low, 0)
            is_plain = ops.elementwise(
                "and", ops.compare("eq", low, zero), ops.compare("eq", high, zero)
            )
            if "mask" in given:
                is_plain = ops.elementwise("and", is_plain, bounds.of(given["mask"], axes).low)
            is_hidden = ops.compare("le", high, ops.full_like(high, HIDING_BIAS))
            hidden, mixed, plain = (
                ops.full(shape(low), n, np.dtype(np.int8)) for n in (HIDDEN, MIXED, PLAIN)
            )
            tiles = ops.select(is_hidden, hidden, ops.select(is_plain, plain, mixed))
            op.result.replace_all_uses_with(placed_like(op, attending.with_tiles(op, tiles)))
