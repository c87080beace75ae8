"""Oarlock compiles a neural network ahead of time into one file that a small C runtime runs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock import fft as fft
    from oarlock import masks as masks
    from oarlock import optim as optim
    from oarlock.api import Artifact as Artifact
    from oarlock.api import compile as compile
    from oarlock.functions.control_flow import cond as cond
    from oarlock.functions.control_flow import while_loop as while_loop
    from oarlock.functions.creation import *  # noqa: F403
    from oarlock.functions.derivatives import grad as grad
    from oarlock.functions.derivatives import jvp as jvp
    from oarlock.functions.derivatives import stop_gradient as stop_gradient
    from oarlock.functions.derivatives import value_and_grad as value_and_grad
    from oarlock.functions.derivatives import vjp as vjp
    from oarlock.functions.elementwise import *  # noqa: F403
    from oarlock.functions.layers import *  # noqa: F403
    from oarlock.functions.products import *  # noqa: F403
    from oarlock.functions.quantizers import dequantize as dequantize
    from oarlock.functions.quantizers import quantize as quantize
    from oarlock.functions.randomness import *  # noqa: F403
    from oarlock.functions.reductions import *  # noqa: F403
    from oarlock.functions.shapes import *  # noqa: F403
    from oarlock.functions.sharding import shard as shard
    from oarlock.importing.dimensions import Dim as Dim
    from oarlock.importing.kernel_patterns import Pattern as Pattern
    from oarlock.just_in_time.dispatch import jit as jit
    from oarlock.tensors.random_keys import seed as seed
    from oarlock.tensors.tensor import Tensor as Tensor
    from oarlock_compiler.custom.kernel import Kernel as Kernel
    from oarlock_compiler.features.recipes import Recipe as Recipe
    from oarlock_runtime import CorruptResultError as CorruptResultError
    from oarlock_runtime import CorruptStateError as CorruptStateError
    from oarlock_runtime import Error as Error
    from oarlock_runtime import Model as Model
    from oarlock_runtime import load as load

# By their module in `oarlock.functions`.
_FUNCTIONS = {
    "creation": (
        "arange", "array", "asarray", "eye", "full", "full_like", "linspace", "meshgrid", "one_hot",
        "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
    ),
    "elementwise": (
        "abs", "angle", "arccos", "arcsin", "arctan", "arctan2", "ceil", "clip", "conj", "cos",
        "cosh", "elu", "erf", "exp", "expm1", "floor", "gelu", "imag", "isfinite", "isinf", "isnan",
        "leaky_relu", "log", "log10", "log1p", "log2", "logical_and", "logical_not", "logical_or",
        "maximum", "minimum", "power", "real", "relu", "round", "rsqrt", "sigmoid", "sign", "silu",
        "sin", "sinh", "softplus", "sqrt", "square", "tan", "tanh", "where",
    ),
    "layers": (
        "attention", "avg_pool", "conv", "cross_entropy", "flashmask_attention", "layer_norm",
        "log_softmax", "max_pool", "rms_norm", "softmax",
    ),
    "products": (
        "dot", "einsum", "matmul", "outer", "tensordot",
    ),
    "randomness": (
        "dropout", "kaiming_normal", "kaiming_uniform", "rand", "rand_like", "randint", "randn",
        "randn_like", "trunc_normal", "xavier_normal", "xavier_uniform",
    ),
    "reductions": (
        "all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "diff", "logsumexp",
        "max", "mean", "min", "prod", "sort", "std", "sum", "var",
    ),
    "shapes": (
        "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "cat", "concatenate", "diagonal",
        "expand_dims", "flip", "moveaxis", "pad", "repeat", "reshape", "roll", "split", "squeeze",
        "stack", "swapaxes", "take", "take_along_axis", "tile", "transpose",
    ),
}  # fmt: skip

# A name is imported at its first use, so that running an artifact never waits for MLIR.
_EXPORTS = {
    "oarlock.api": ("Artifact", "compile"),
    "oarlock.functions.sharding": ("shard",),
    "oarlock.functions.control_flow": ("cond", "while_loop"),
    "oarlock.functions.derivatives": ("grad", "jvp", "stop_gradient", "value_and_grad", "vjp"),
    "oarlock.importing.dimensions": ("Dim",),
    **{f"oarlock.functions.{module}": names for module, names in _FUNCTIONS.items()},
    "oarlock.tensors.random_keys": ("seed",),
    "oarlock.just_in_time.dispatch": ("jit",),
    "oarlock.importing.kernel_patterns": ("Pattern",),
    "oarlock.functions.quantizers": ("dequantize", "quantize"),
    "oarlock.tensors.tensor": ("Tensor",),
    "oarlock_compiler.custom.kernel": ("Kernel",),
    "oarlock_compiler.features.recipes": ("Recipe",),
    "oarlock_runtime": ("CorruptResultError", "CorruptStateError", "Error", "Model", "load"),
}
_MODULES = ("fft", "masks", "optim")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, *_MODULES])

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"oarlock.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__
