"""The precisions that a model may be compiled in, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from oarlock_dialects.dtypes import F4E2M1FN, F8E4M3FN, F8E5M2, I8
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import WHOLE, Format


@dataclass(frozen=True)
class Scheme:
    """How a layer holds the factors of its matmuls."""

    weights: Format
    activations: Format | None = None
    # The scheme of the embeddings and the output head, which lose the most in narrow floats.
    tables: str | None = None
    _: KW_ONLY
    # With none, gradients stay wide, and meet the very values that the forward matmul had.
    gradients: Format | None = None
    # In the place of `weights` where there are gradients: it is the same along both axes.
    square_weights: Format | None = None
    rounds_gradients_randomly: bool = False
    # Whether both factors of the weight's gradient go through the Hadamard transform.
    mixes_tokens: bool = False
    # Whether a training step takes its scales from the steps before it.
    is_delayed: bool = False


_FP8_WEIGHTS = Format(F8E4M3FN, (128, 128), "power_of_two")
_FP8_ROWS = Format(F8E4M3FN, (1, 128), "power_of_two")
_FP8_TENSOR = Format(F8E4M3FN, (WHOLE, WHOLE), "exact")
_E5M2_TENSOR = Format(F8E5M2, (WHOLE, WHOLE), "exact")
_MXFP8 = Format(F8E4M3FN, (1, 32), "shared_exponent")
_NVFP4 = Format(F4E2M1FN, (1, 16), "two_level")
_INT8 = Format(I8, (1, WHOLE), "integer")

SCHEMES: Mapping[str, Scheme] = {
    "fp8": Scheme(_FP8_WEIGHTS, _FP8_ROWS, gradients=_FP8_ROWS),
    "fp8-tensor": Scheme(_FP8_TENSOR, _FP8_TENSOR, gradients=_E5M2_TENSOR),
    "fp8-delayed": Scheme(_FP8_TENSOR, _FP8_TENSOR, gradients=_E5M2_TENSOR, is_delayed=True),
    "mxfp8": Scheme(_MXFP8, _MXFP8, gradients=_MXFP8),
    "nvfp4": Scheme(
        _NVFP4,
        _NVFP4,
        gradients=_NVFP4,
        square_weights=Format(F4E2M1FN, (16, 16), "two_level"),
        rounds_gradients_randomly=True,
        mixes_tokens=True,
    ),
    "int8": Scheme(_INT8, _INT8),
    "fp8-weights": Scheme(_FP8_WEIGHTS, tables="int8-weights"),
    "int8-weights": Scheme(_INT8, tables="int8-weights"),
    "nvfp4-weights": Scheme(_NVFP4, tables="int8-weights"),
}
WIDE_PRECISIONS = ("f32", "tf32", "bf16", "f16")
PRECISIONS = (*WIDE_PRECISIONS, *SCHEMES)
# In place of a scheme's name: the layer is not quantized.
WIDE = "wide"
# On a module: the precision that it gets when the user names none.
DEFAULT_PRECISION = "oar.default_precision"


@dataclass(frozen=True)
class Recipe:
    """A precision with its settings, for `oarlock.compile(precision=...)`.

    Args:
        name: A precision, such as `fp8` or `int8-weights`.
        overrides: For `fnmatch` patterns over layer names, another recipe's name, or `wide`. A
            pattern that matches a module takes in its layers, and the last match wins.
        wide: The precision of all that is not quantized: `f32`, `tf32`, `bf16` or `f16`.
        attention: `fp8` to multiply in FP8 inside attention too.
    """

    name: str
    overrides: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    wide: str = "f32"
    attention: str | None = None


def check_precision(precision: object) -> Recipe | None:
    """In the result, `wide` is the float type of a precision that quantizes nothing by itself."""
    if precision is None:
        return None
    recipe = precision if isinstance(precision, Recipe) else Recipe(precision)  # type: ignore[arg-type]
    _check_choice("precision", recipe.name, PRECISIONS)
    _check_choice("wide precision", recipe.wide, WIDE_PRECISIONS)
    if recipe.attention is not None:
        _check_choice("precision of attention", recipe.attention, ("fp8",))
    wide = recipe.name if recipe.name in WIDE_PRECISIONS else recipe.wide
    if recipe.wide not in ("f32", wide):
        raise CompileError(f"the precision {recipe.name} cannot have {recipe.wide} as its wide one")
    if not isinstance(recipe.overrides, Mapping):
        raise CompileError(
            f"overrides must be a dict of patterns and recipes, not {recipe.overrides!r:.80}"
        )
    for pattern, name in recipe.overrides.items():
        if not isinstance(pattern, str):
            raise CompileError(f"an override's pattern must be a string, not {pattern!r:.80}")
        _check_choice(f"recipe for {pattern!r:.80}:", name, (*SCHEMES, WIDE, wide))
    overrides = {key: WIDE if name == wide else name for key, name in recipe.overrides.items()}
    return Recipe(recipe.name, overrides, wide=wide, attention=recipe.attention)


def _check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise CompileError(f"unknown {what} {value!r:.80}; choose from {', '.join(choices)}")
