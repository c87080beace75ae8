"""Batches for a small training step, and its state. It is quick to import, as a rank needs."""

import numpy as np


def batches(count):
    generator = np.random.default_rng(0)
    return {
        "x": generator.normal(size=(count, 8, 6)).astype(np.float32),
        "y": generator.normal(size=(count, 8, 3)).astype(np.float32),
    }


def whole_state(model):
    return {name: model._state[name].tobytes() for name in model._state.shapes}
