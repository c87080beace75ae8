"""The recipes in plain PyTorch, which is fast enough to check the largest shapes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

E4M3 = torch.float8_e4m3fn


class Format(NamedTuple):
    rule: str
    # Those that share a scale, where 0 is all of them.
    rows: int
    columns: int


_BLOCKS, _TENSOR = Format("power of two", 128, 128), Format("exact", 0, 0)
_MXFP8, _NVFP4, _INT8 = Format("mx", 1, 32), Format("nvfp4", 1, 16), Format("int8", 1, 0)
# Of the weights, and of the activations.
RECIPES: dict[str, tuple[Format, Format | None]] = {
    "fp8": (_BLOCKS, Format("power of two", 1, 128)),
    "fp8-tensor": (_TENSOR, _TENSOR),
    "fp8-delayed": (_TENSOR, _TENSOR),
    "mxfp8": (_MXFP8, _MXFP8),
    "nvfp4": (_NVFP4, _NVFP4),
    "int8": (_INT8, _INT8),
    "fp8-weights": (_BLOCKS, None),
    "int8-weights": (_INT8, None),
    "nvfp4-weights": (_NVFP4, None),
}
# Of the gradients, where that is not the activations' format.
_GRADIENTS = {_TENSOR: Format("e5m2", 0, 0)}
# Of attention's queries, keys and values.
HEADS = Format("power of two", 1, 0)


def spread(scales: torch.Tensor, form: Format, like: torch.Tensor) -> torch.Tensor:
    """The scale of each element of a matrix."""
    rows, columns = like.shape
    scales = scales.repeat_interleave(form.rows or 1, 0)[:rows]
    return scales.repeat_interleave(form.columns or 1, 1)[:, :columns]


def quantize(matrix: torch.Tensor, form: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes' values and their scales, in f32. Each block must be finite, and not all zeros."""
    x = matrix.float()
    rows, columns = form.rows or len(x), form.columns or x.shape[1]
    padded = functional.pad(x.abs(), [0, -x.shape[1] % columns, 0, -len(x) % rows])
    amax = padded.reshape(len(padded) // rows, rows, -1, columns).amax((1, 3))
    # PyTorch divides by a number, and a number by a tensor, through a rounded reciprocal.
    number = amax.new_tensor
    if form.rule == "int8":
        scales = amax / number(127)
        return (x / spread(scales, form, x)).round(), scales
    if form.rule == "nvfp4":
        stretch = number(2688) / amax.max()
        scales = _to_e4m3(amax * (stretch * (1 / 6))) * stretch.reciprocal()
        return _to_e2m1(x * spread(scales.reciprocal(), form, x)), scales
    if form.rule == "e5m2":
        stretch = number(57344) / amax
        return (x * stretch).clamp(-57344, 57344).to(
            torch.float8_e5m2
        ).float(), stretch.reciprocal()
    stretch = number(448) / amax
    if form.rule == "power of two":
        stretch = stretch / (2 * stretch.frexp().mantissa)
    elif form.rule == "mx":
        least = amax * (1 / 448)
        fraction = least.frexp().mantissa
        stretch = torch.where(fraction == 0.5, 1, fraction) / least
    return _to_e4m3(x * spread(stretch, form, x)), stretch.reciprocal()


def _to_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(E4M3).float()


def _to_e2m1(x: torch.Tensor) -> torch.Tensor:
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def rounded(x: torch.Tensor, form: Format) -> torch.Tensor:
    matrix = x.flatten(0, -2)
    codes, scales = quantize(matrix, form)
    return (codes * spread(scales, form, matrix)).reshape(x.shape).to(x.dtype)


def round_layers(module: torch.nn.Module, recipe: str) -> None:
    """Makes each linear layer multiply what the recipe leaves of its factors."""
    weights, activations = RECIPES[recipe]

    def round_input(_: torch.nn.Module, inputs: Any) -> Any:
        return inputs if activations is None else rounded(inputs[0], activations)

    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded(layer.weight, weights))
            layer.register_forward_pre_hook(round_input)


class _RoundedLinear(torch.autograd.Function):
    """Each of the three products rounds its factors anew, along its own sum."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, recipe: str) -> torch.Tensor:
        context.save_for_backward(x, weight)
        context.formats = weights, rows = RECIPES[recipe]
        assert rows is not None
        return rounded(x, rows) @ rounded(weight, weights).T

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        (x, weight), (weights, rows) = context.saved_tensors, context.formats
        dy, form = gradients[0], _GRADIENTS.get(rows, rows)
        left, right = (values.flatten(0, -2).T for values in (dy, x))
        dx = rounded(dy, form) @ rounded(weight.T, weights).T
        return dx, rounded(left, form) @ rounded(right, rows).T, None


def round_three_products(module: torch.nn.Module, recipe: str) -> None:
    """As `round_layers`, but for training under an FP8 recipe. The layers have no biases."""

    def forward(weight: torch.Tensor, x: torch.Tensor) -> Any:
        return _RoundedLinear.apply(x, weight, recipe)  # type: ignore[no-untyped-call]

    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(forward, layer.weight)  # type: ignore[method-assign]
