"""Loads and runs Oarlock artifacts, without the compiler, MLIR or PyTorch."""

import os

from oarlock_runtime import _native
from oarlock_runtime._model import Model, TensorInfo, load
from oarlock_runtime._native import CorruptResultError, CorruptStateError, Error

__all__ = [
    "CorruptResultError",
    "CorruptStateError",
    "Error",
    "Model",
    "TensorInfo",
    "get_prefix",
    "load",
]


def get_prefix() -> str:
    """The folder with the C runtime's `include/` and `lib/`; it serves as `CMAKE_PREFIX_PATH`."""
    return os.path.dirname(_native.__file__)


def __dir__() -> list[str]:
    return __all__
