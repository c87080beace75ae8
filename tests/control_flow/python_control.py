"""Python's own branches and loops on NumPy arrays, under Oarlock's names."""

import types

import numpy as np


def python_loop(cond_fn, body_fn, value, max_iterations=10**6):
    for _ in range(max_iterations):
        if not cond_fn(value):
            break
        value = body_fn(value)
    return value


NUMPY = types.SimpleNamespace(
    **vars(np),
    cond=lambda pred, on_true, on_false, *args: (on_true if pred else on_false)(*args),
    while_loop=python_loop,
)
