"""The factor on the loss that keeps f16's gradients from rounding to zero."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.features.training import CLEAN_STEPS, LOSS_SCALE
from oarlock_compiler.passes.training.step_parts import number_state
from oarlock_dialects import ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.formulas import Term
from oarlock_dialects.program import Program

FIRST_SCALE = 2.0**16
_STEPS_BEFORE_GROWING = 2000
# A scale of 0 or infinity would never change again.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-24, 2.0**63


def first_scale(program: Program) -> ir.Value:
    return number_state(program, LOSS_SCALE, FIRST_SCALE)


def adjust_scale(scale: Term, is_finite: Term, is_applied: Term) -> None:
    """Halves the scale on an overflow, and doubles it after a run of updates without one."""
    count = Term(ops.state(CLEAN_STEPS, [], I64, zeroed=True))
    clean = (count + is_applied.cast(I64)).where(is_finite)
    stays = clean < _STEPS_BEFORE_GROWING
    new = scale.where(stays, scale * 2).where(is_finite, scale * 0.5)
    ops.update(scale.value, new.apply("max", _LEAST_SCALE).apply("min", _LARGEST_SCALE).value)
    ops.update(count.value, clean.where(stays).value)
