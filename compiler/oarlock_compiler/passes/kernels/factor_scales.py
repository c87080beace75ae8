from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import rewrite_if_any
from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.formats import WHOLE
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.ops.scaled_products import Factor, factors_of
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class FactorScales(Pass):
    """Moves out of each `oar.scaled_matmul` the scales that are the same for all terms of a sum.

    They multiply its result, in its epilogue. A kernel then meets only scales that change along the
    sum, and INT8 is a plain product of integers.
    """

    name = "factor-scales"

    def run(self, program: Program) -> None:
        rewrite_if_any(program, "oar.scaled_matmul", _factor_out)


def _factor_out(op: ir.Operation) -> ir.Value | None:
    left, right = factors_of(op)
    shape = tensors.shape(op.result)
    # Scales for the product, and their blocks in it.
    outside = []
    if left.scales is not None and left.block and tensors.shape(left.scales)[-1] == 1:
        outside.append((left.scales, (*left.block[:-1], WHOLE)))
        left = Factor(left.values)
    if right.scales is not None and right.block and tensors.shape(right.scales)[0] == 1:
        outside.append((right.scales, (*[WHOLE] * (len(shape) - 1), right.block[1])))
        right = Factor(right.values)
    if not outside:
        return None
    result = ops.cast(ops.scaled_matmul(left, right, attribute(op, "tf32", False)), F32)
    for scales, block in outside:
        blocking = Blocking(shape, block)
        repeated = blocking.join(blocking.repeat(ops.cast(scales, F32)))
        result = ops.elementwise("mul", result, repeated)
    return result
