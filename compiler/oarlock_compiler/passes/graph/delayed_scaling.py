"""Scales a tensor by the largest magnitudes that it had in the training steps before."""

from __future__ import annotations

import dataclasses
import math

from mlir import ir

from oarlock_dialects import ops, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.formats import Format
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops.quantizing import Scaled, nan_unless_finite, quantize_within

_HISTORY = 1024


def delayed_codes(value: ir.Value, form: Format, name: str) -> Scaled:
    """Adds the states `NAME_history`, newest first, and `NAME_amax`, which gives the next scale.

    Both start as zeros, and the scale for 0 is 1.
    """
    block = form.block_for(tensors.rank(value))
    current = ops.amax(value, block)
    history = ops.state(f"{name}_history", [_HISTORY], F32, zeroed=True)
    assumed = ops.state(f"{name}_amax", [], F32, zeroed=True)

    recorded = ops.concat([ops.reshape(current, [1]), ops.slice(history, [0], [_HISTORY - 1])], 0)
    largest = Term(ops.reduce("max", recorded, [0]))
    ops.update(history, recorded)
    ops.update(assumed, largest.where((largest > 0) & (largest < math.inf), Term(assumed)).value)

    scaled = quantize_within(value, ops.reshape(assumed, tensors.shape(current)), form, block)
    return dataclasses.replace(scaled, scales=nan_unless_finite(scaled.scales, current))
