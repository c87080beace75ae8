"""Gives each tiled op of attention its `tiles`, from bounds on its bias and its mask."""

from __future__ import annotations

import math

from mlir import ir

from oarlock_compiler.passes.kernels.tile_bounds import TileBounds
from oarlock_compiler.passes.placement import placed_like
from oarlock_dialects import operations, ops
from oarlock_dialects.dtypes import I8
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import producer
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import HIDDEN, HIDING_BIAS, MIXED, PLAIN, VISIBLE_SCORE
from oarlock_dialects.tensors import rank, shape


def add_tiles(function: ir.Operation) -> None:
    bounds = TileBounds()
    for op in operations.ops_in(operations.body(function)):
        given = attending.named_operands(op) if op.name in attending.TILED else {}
        if "bias" not in given or "tiles" in given:
            continue
        axes = frozenset(range(rank(given["bias"]))[-2:])
        with ir.InsertionPoint(op), op.location:
            low, high = map(Term, bounds.of(given["bias"], axes))
            is_plain = low.equals(0) & high.equals(0)
            if "mask" in given:
                is_plain &= Term(bounds.of(given["mask"], axes).low)
            is_hidden = Term(ops.compare("le", high.value, high.like(HIDING_BIAS).value))
            if "statistics" in given and not _only_hides(given["bias"]):
                went_back = _went_back(given["statistics"], bounds)
                is_hidden &= ~went_back.spread(high, [rank(high.value) - 1])
            hidden, mixed, plain = (
                Term(ops.full(shape(low.value), n, I8)) for n in (HIDDEN, MIXED, PLAIN)
            )
            tiles = hidden.where(is_hidden, plain.where(is_plain, mixed)).value
            op.result.replace_all_uses_with(placed_like(op, attending.with_tiles(op, tiles)))


def _only_hides(bias: ir.Value) -> bool:
    """Whether it is 0 or -inf everywhere, so that no weight lies in a hidden tile."""
    if op := producer(bias, "oar.select", "oar.broadcast"):
        return all(map(_only_hides, list(op.operands)[-2:]))
    return ops.splat_value(bias) in (0, -math.inf)


def _went_back(statistics: ir.Value, bounds: TileBounds) -> Term:
    """For each tile of queries, whether one of them has its weights in the hidden tiles."""
    _, peak, total = map(Term, attending.split_partial(statistics))
    is_low = (peak < VISIBLE_SCORE) & (total > 0)
    return Term(bounds.of(is_low.value, frozenset([rank(is_low.value) - 1])).high)
