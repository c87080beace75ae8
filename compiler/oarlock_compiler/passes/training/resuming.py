"""The weights of a training step whose IR is read back at a later stage."""

from __future__ import annotations

import numpy as np

from oarlock_compiler.features.training import LEARNING_RATE, LOSS_SCALE, Training
from oarlock_compiler.passes.training.loss_scaling import FIRST_SCALE
from oarlock_dialects import dtypes
from oarlock_dialects.program import Program


def restore_weights(program: Program) -> None:
    """Does to the source model's weights what the passes that have run did."""
    if (step := Training.of(program)) and step.parameters:
        numbers = {LEARNING_RATE: step.optimizer.lr, LOSS_SCALE: FIRST_SCALE}
        weights = {name: np.array(x, dtypes.F32) for name, x in numbers.items()}
        weights |= program.weights
        for name in weights.keys() & step.parameters:
            weights[name] = weights[name].astype(dtypes.widened(weights[name].dtype), copy=False)
        program.weights = weights
