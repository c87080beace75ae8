"""Oarlock compiles a neural network ahead of time into one file that a small C runtime runs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.api import Artifact as Artifact
    from oarlock.api import compile as compile
    from oarlock_runtime import Error as Error
    from oarlock_runtime import Model as Model
    from oarlock_runtime import load as load

# A name is imported at its first use, so that running an artifact never waits for MLIR.
_EXPORTS = {
    "oarlock.api": ("Artifact", "compile"),
    "oarlock_runtime": ("Error", "Model", "load"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__
