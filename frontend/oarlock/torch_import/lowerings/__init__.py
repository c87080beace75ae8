"""The ATen ops that are imported directly. Any other goes through PyTorch's decomposition."""

from oarlock.torch_import.lowerings import (
    backward,
    complexes,
    elementwise,
    fourier,
    indexing,
    layers,
    randomness,
    reductions,
    shapes,
    sources,
    tracked,
)
from oarlock.torch_import.lowerings.table import LOWERINGS, call_lowering

__all__ = [
    "LOWERINGS",
    "backward",
    "call_lowering",
    "complexes",
    "elementwise",
    "fourier",
    "indexing",
    "layers",
    "randomness",
    "reductions",
    "shapes",
    "sources",
    "tracked",
]
