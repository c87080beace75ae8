"""What the tests of sharded training run on each rank. It is quick to import."""

import warnings

import numpy as np
from stepping import whole_state

import oarlock_runtime


def train(path, batches):
    """Each step's loss and norm, and the bytes of state that the rank holds."""
    step = oarlock_runtime.load(path)
    figures = np.float32([(step(**batch), step.gradient_norm) for batch in batches])
    return figures, sum(len(data) for data in whole_state(step).values())


def is_unchanged_by(path, good, bad):
    """After a good step: what a bad one reports, and whether it leaves the rank's state alone."""
    step = oarlock_runtime.load(path)
    step(**good)
    before = whole_state(step)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            report = f"the loss is {step(**bad)}"
        except (oarlock_runtime.Error, RuntimeWarning) as error:
            report = str(error)
    return report, whole_state(step) == before
