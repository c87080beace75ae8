"""Turns what a caller passes as a tensor into what the native module takes."""

from typing import Any

import numpy as np

from oarlock_runtime._native import Error


def as_native_input(name: str, value: Any) -> object:
    """A NumPy array or a DLPack capsule that shares the value's memory, or None for None."""
    if value is None or isinstance(value, np.ndarray):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise Error(
            f"input '{name}' must be a NumPy array or a DLPack tensor, not {type(value).__name__}"
        )
    # PyTorch exports no tensor that requires a gradient, and drops a pending negation.
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()
    try:
        try:
            return value.__dlpack__(max_version=(1, 0))
        except TypeError:  # An exporter from before DLPack 1.0.
            return value.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise Error(f"input '{name}' cannot be read through DLPack: {error}") from None
