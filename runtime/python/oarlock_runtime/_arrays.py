"""Turns what a caller passes as a tensor into what the native module takes."""

from typing import Any

import numpy as np

from oarlock_runtime._native import Error

# DLPack's numbers for CUDA's own and managed memory, and for the legacy default stream.
_CUDA_DEVICE_TYPES = (2, 13)
_LEGACY_STREAM = 1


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
    # PyTorch exports no tensor that requires a gradient or a conjugation, and drops a negation.
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if hasattr(value, "resolve_neg"):
        value = value.resolve_conj().resolve_neg()
    try:
        try:
            # On a GPU, None names the legacy default stream, which a call waits for. It must be
            # spelled out: left to itself, PyTorch orders nothing.
            return value.__dlpack__(stream=None, max_version=(1, 0))
        except TypeError:
            return _export_unversioned(value)
    except (BufferError, RuntimeError, ValueError) as error:
        raise Error(f"input '{name}' cannot be read through DLPack: {error}") from None


def _export_unversioned(value: Any) -> object:
    """For an exporter from before DLPack 1.0, which may know that stream only by its number."""
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES:
        return value.__dlpack__(stream=_LEGACY_STREAM)
    return value.__dlpack__()
