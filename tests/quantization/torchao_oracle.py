"""Quantizes each `RECIPE:NAME` of one .npz file with torchao, into `RECIPE:NAME:PART` of another.

It is a process of its own, since transformers imports torchao wherever it finds it, and that is
slow and prints warnings.
"""

import sys

import numpy as np
import torch
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

E4M3 = torch.float8_e4m3fn


def fp8_tensor(x):
    stretch = tensor_to_scale(x, E4M3)
    return to_fp8_saturated(x * stretch, E4M3), 1 / stretch


def fp8(x):
    x = x.reshape(-1, 128)
    stretch = tensor_to_scale(
        x,
        E4M3,
        scaling_granularity=ScalingGranularity.AXISWISE,
        axiswise_dim=-1,
        round_scales_to_power_of_2=True,
    )
    return to_fp8_saturated(x * stretch, E4M3), 1 / stretch


def mxfp8(x):
    return to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL)[::-1]


def nvfp4(x):
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    scales, packed = nvfp4_quantize(x, 16, tensor_scale)
    packed = packed.view(torch.uint8)
    return torch.stack([packed & 15, packed >> 4], -1).reshape(x.shape), scales, tensor_scale


if __name__ == "__main__":
    recipes = {"fp8-tensor": fp8_tensor, "fp8": fp8, "mxfp8": mxfp8, "nvfp4": nvfp4}
    results = {
        f"{case}:{part}": (result.view(torch.uint8) if result.itemsize == 1 else result).numpy()
        for case, x in np.load(sys.argv[1]).items()
        for part, result in enumerate(recipes[case.partition(":")[0]](torch.from_numpy(x)))
    }
    np.savez(sys.argv[2], **results)
