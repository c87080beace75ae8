"""How far rounding alone can move one sum of a matmul. The bound is the worst case."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import F8E4M3FN, F8E5M2, F32, F64, I32
from oarlock_dialects.formulas import Term

# Beside its additions, a term is rounded as a product, by its scales and by a flush to zero.
_OTHER_ROUNDINGS = 8
# A tensor core cuts off low bits where a processor would round.
_TRUNCATING_UNIT = 2.0**-22
# Hopper's FP8 instruction keeps 14 bits, over the 128 terms and four running sums of a step.
_FP8_STEP_SHARE = (128 + 4) * 2.0**-13
# Codes are multiplied before their scales, so a partial sum may be this much larger than it counts.
_CODE_RANGE = 2.0**32


@dataclass(frozen=True)
class ErrorBound:
    # The relative error of one addition.
    unit: float
    # A further share of the terms' magnitudes, which does not grow with their number.
    share: float
    # What underflow may cost for each term.
    underflow: float
    # A factor may be flushed to zero if it is less than `unit` times this.
    least_factor: float
    # Past this, a sum or a factor may overflow.
    largest: float

    @staticmethod
    def of(matmul: ir.Operation, truncates: bool) -> ErrorBound:
        """Of an op whose sums are f32, f64 or i32. `truncates` is for a GPU."""
        sums = tensors.dtype(matmul.result)
        if sums == I32:
            return ErrorBound(0, 0, 0, 0, 2.0**31)
        limits = np.finfo(F64 if sums == F64 else F32)
        # The reference rounds as much as a matmul in f64 does.
        unit = 2.0**-52 if sums == F64 else _TRUNCATING_UNIT if truncates else 2.0**-24 + 2.0**-52
        factors = {tensors.dtype(value) for value in list(matmul.operands)[:2]}
        is_fp8 = truncates and factors <= {F8E4M3FN, F8E5M2}
        tiny, slack = float(limits.tiny), _CODE_RANGE if len(matmul.operands) > 2 else 2
        share = _FP8_STEP_SHARE * is_fp8
        return ErrorBound(unit, share, tiny * slack, tiny / unit, float(limits.max) / slack)

    def magnitude(self, factor: Term) -> Term:
        return factor.apply("abs").apply("max", self.least_factor)

    def tolerance(self, magnitudes: Term, terms: ir.Value) -> Term:
        """From the sum of the terms' magnitudes, and their number as i64."""
        count = Term(ops.cast(terms, F64)) + _OTHER_ROUNDINGS
        first_order = count * self.unit
        return magnitudes * (first_order * (first_order + 1) + self.share) + count * self.underflow
