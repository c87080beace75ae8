"""What the tests here have each rank do. It is quick to import."""

import warnings

import numpy as np

import oarlock_runtime


def train(path, batches, checkpoint=None, resume=None):
    """The loss and the gradients' norm of each step, and then the trained tensors."""
    step = oarlock_runtime.load(path)
    if resume:
        step.load_state(resume)
    with warnings.catch_warnings(action="ignore"):
        history = np.array([[step(**batch), step.gradient_norm] for batch in batches])
    if checkpoint:
        step.save_state(checkpoint)
    return history, step.state_dict()


def held_states(path):
    return set(oarlock_runtime.load(path)._state.shapes)


def fail_and_go_on(path, bad, good):
    """The error of a bad batch, and the loss and the tensors after a good one."""
    step = oarlock_runtime.load(path)
    try:
        step(**bad)
    except oarlock_runtime.Error as error:
        return str(error), step(**good), step.state_dict()
