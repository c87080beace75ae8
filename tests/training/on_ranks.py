"""What the tests of sharded training run on each rank. It is quick to import."""

import warnings

import numpy as np

import oarlock_runtime


def train(path, batches):
    """Each step's loss and norm, and the bytes of state that the rank holds."""
    step = oarlock_runtime.load(path)
    figures = np.float32([(step(**batch), step.gradient_norm) for batch in batches])
    return figures, sum(len(data) for data in _state(step).values())


def is_unchanged_by(path, good, bad):
    """After a good step: what a bad one reports, and whether it leaves the rank's state alone."""
    step = oarlock_runtime.load(path)
    step(**good)
    before = _state(step)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            report = f"the loss is {step(**bad)}"
        except (oarlock_runtime.Error, RuntimeWarning) as error:
            report = str(error)
    return report, _state(step) == before


def _state(step):
    return {name: step._state[name].tobytes() for name in step._state.shapes}
