"""The recipes in plain PyTorch: each factor is rounded as its recipe says, and multiplied in f32.

It shares no code with Oarlock, so that each checks the other.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Takes a matrix whose rows run along the sum, and returns the values that its codes stand for.
Rounding = Callable[[Tensor], Tensor]

_LARGEST_F32 = torch.finfo(torch.float32).max


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _e2m1(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step).copysign(x)


def _ratio(numerator: float, denominator: Tensor) -> Tensor:
    """PyTorch would multiply a number by the reciprocal, which rounds twice."""
    return (torch.tensor(numerator) / denominator).clamp(max=_LARGEST_F32)


def _block_amax(x: Tensor, height: int, width: int) -> Tensor:
    """For each element, the largest magnitude in its block."""
    rows, columns = x.shape
    padded = nn.functional.pad(x.abs(), (0, -columns % width, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    amax = blocks.amax((1, 3), keepdim=True).expand_as(blocks)
    return amax.reshape(padded.shape)[:rows, :columns]


def _fp8_tensor(x: Tensor) -> Tensor:
    amax = x.abs().max()
    scale = torch.where(amax > 0, _ratio(448.0, amax), 1.0)
    return _e4m3(x * scale) / scale


def _fp8_blocks(height: int) -> Rounding:
    def rounded(x: Tensor) -> Tensor:
        amax = _block_amax(x, height, 128)
        without_mantissa = (_ratio(448.0, amax).view(torch.int32) & 0x7F800000).view(torch.float32)
        scale = torch.where(amax > 0, without_mantissa, 1.0)
        return _e4m3(x * scale) / scale

    return rounded


def _mxfp8(x: Tensor) -> Tensor:
    wanted = (_block_amax(x, 1, 32) * (1 / 448)).double()
    scale = wanted.log2().ceil().clamp(min=-127).exp2().float()
    return _e4m3(x / scale) * scale


def _nvfp4(x: Tensor) -> Tensor:
    tensor_scale = _ratio(2688.0, x.abs().max())
    step = _e4m3(_block_amax(x, 1, 16) * (tensor_scale * (1 / 6))) * _ratio(1.0, tensor_scale)
    return _e2m1(x * _ratio(1.0, step)) * step


def _int8(x: Tensor) -> Tensor:
    amax = x.abs().amax(1, keepdim=True)
    scale = torch.where(amax > 0, amax / 127, 1.0)
    return (x / scale).round().clamp(-127, 127) * scale


# The roundings of weights and of activations.
RECIPES: dict[str, tuple[Rounding, Rounding | None]] = {
    "int8-weights": (_int8, None),
    "fp8-weights": (_fp8_blocks(128), None),
    "nvfp4-weights": (_nvfp4, None),
    "int8": (_int8, _int8),
    "fp8": (_fp8_blocks(128), _fp8_blocks(1)),
    "fp8-tensor": (_fp8_tensor, _fp8_tensor),
    "mxfp8": (_mxfp8, _mxfp8),
    "nvfp4": (_nvfp4, _nvfp4),
}


@torch.no_grad()
def simulate(model: nn.Module, recipe: str) -> nn.Module:
    """A copy of a transformers model that computes as the recipe does."""
    model = copy.deepcopy(model)
    round_weight, round_activation = RECIPES[recipe]
    head = model.get_output_embeddings()
    tables = set()
    for layer in model.modules():
        if layer is head or isinstance(layer, nn.Embedding):
            tables.add(layer.weight)
        elif isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(round_weight(weight.contiguous()))
            if round_activation:
                layer.register_forward_pre_hook(
                    lambda _, inputs: round_activation(inputs[0].flatten(0, -2)).view_as(inputs[0])
                )
    if not round_activation:
        for table in tables:
            table.copy_(_int8(table))
    return model
