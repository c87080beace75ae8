"""Oarlock compiles a neural network ahead of time into one file that a small C runtime runs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock import masks as masks
    from oarlock.api import Artifact as Artifact
    from oarlock.api import compile as compile
    from oarlock.constraints import shard as shard
    from oarlock.derivatives import grad as grad
    from oarlock.derivatives import jvp as jvp
    from oarlock.derivatives import stop_gradient as stop_gradient
    from oarlock.derivatives import value_and_grad as value_and_grad
    from oarlock.derivatives import vjp as vjp
    from oarlock.dimensions import Dim as Dim
    from oarlock.functions import *  # noqa: F403
    from oarlock.patterns import Pattern as Pattern
    from oarlock.quantizers import dequantize as dequantize
    from oarlock.quantizers import quantize as quantize
    from oarlock.tensor import Tensor as Tensor
    from oarlock_compiler.custom.kernel import Kernel as Kernel
    from oarlock_compiler.recipes import Recipe as Recipe
    from oarlock_runtime import Error as Error
    from oarlock_runtime import Model as Model
    from oarlock_runtime import load as load

_FUNCTIONS = (
    "abs", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "attention",
    "avg_pool", "broadcast_to", "cat", "clip", "concatenate", "conv", "cos", "cumsum", "einsum",
    "erf", "exp", "flashmask_attention", "floor", "full", "gelu", "isnan", "layer_norm", "log",
    "log_softmax", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "ones", "pad",
    "prod", "relu", "reshape", "rms_norm", "sigmoid", "silu", "sin", "softmax", "sort", "sqrt",
    "stack", "sum", "tanh", "transpose", "var", "where", "zeros",
)  # fmt: skip

# A name is imported at its first use, so that running an artifact never waits for MLIR.
_EXPORTS = {
    "oarlock.api": ("Artifact", "compile"),
    "oarlock.constraints": ("shard",),
    "oarlock.derivatives": ("grad", "jvp", "stop_gradient", "value_and_grad", "vjp"),
    "oarlock.dimensions": ("Dim",),
    "oarlock.functions": _FUNCTIONS,
    "oarlock.patterns": ("Pattern",),
    "oarlock.quantizers": ("dequantize", "quantize"),
    "oarlock.tensor": ("Tensor",),
    "oarlock_compiler.custom.kernel": ("Kernel",),
    "oarlock_compiler.recipes": ("Recipe",),
    "oarlock_runtime": ("Error", "Model", "load"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "masks"])

    def __getattr__(name):
        if name == "masks":
            return importlib.import_module("oarlock.masks")
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__
