"""Compares outputs with their references, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gpu_bundle.declarations import Tensors
from gpu_bundle.installation import Failure

# An element may be off by this share of its own size plus its tensor's root mean square.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2.0**-9,
    torch.bfloat16: 2.0**-6,
}
FP8_ATTENTION = "fp8 attention"
# The reference does not round attention's weights, and E4M3 moves each by up to 2^-4. That leaves
# errors of about 2^-5 of a row's root mean square, and the largest of 10^8 must pass.
_OF_PRECISIONS = {"tf32": 2.0**-8, FP8_ATTENTION: 2.0**-2}
# An element of a model's output may be off by this share of the largest.
_MODEL_TOLERANCE = 1e-4


def kernel_bounds(
    expected: Tensors, found: Tensors, precision: str | None, by_row: bool = False
) -> Tensors:
    def bound(name: str, values: torch.Tensor) -> torch.Tensor:
        if not (name in found and found[name].is_floating_point()):
            return torch.tensor(0)
        share = _OF_PRECISIONS.get(precision or "") or _TOLERANCES[found[name].dtype]
        squares = values.square().mean(-1, keepdim=True) if by_row else values.square().mean()
        return share * (values.abs() + squares.sqrt())

    return {name: bound(name, values) for name, values in expected.items()}


def model_bounds(expected: Tensors, narrow: Tensors | None) -> Tensors:
    """In a narrow precision, twice the largest error of PyTorch's own `narrow` outputs."""
    if narrow is None:
        return {name: _MODEL_TOLERANCE * values.abs().max() for name, values in expected.items()}
    return {name: 2 * (narrow[name] - values).abs().max() for name, values in expected.items()}


def compare(found: Tensors, expected: Tensors, bounds: Tensors) -> float:
    """Returns the largest share of its bound that any error has."""
    if list(found) != list(expected):
        raise Failure(f"the outputs are {list(found)}, not {list(expected)}")
    problems, worst = [], 0.0
    for name, wanted in expected.items():
        values, bound = found[name].to(wanted.device), bounds[name]
        if values.shape != wanted.shape:
            problems.append(f"{name} has shape {list(values.shape)}, not {list(wanted.shape)}")
        elif wanted.numel() > 0:
            if not (wanted.isfinite().all() and bound.isfinite().all()):
                raise Failure(f"PyTorch's {name} is not finite, so it is no reference")
            errors = (values.double() - wanted.double()).abs()
            shares = torch.where(errors == 0, 0, errors / bound).nan_to_num(torch.inf, torch.inf)
            worst = max(worst, shares.max().item())
            if (shares > 1).any():
                problems.append(_describe(name, values, wanted, shares))
    if problems:
        raise Failure("\n".join(problems))
    return worst


def _describe(name: str, values: torch.Tensor, wanted: torch.Tensor, shares: torch.Tensor) -> str:
    """Where the wrong elements lie often names the fault: a tail, one tile, or every other row."""
    is_wrong = shares > 1
    place = tuple(int(index) for index in np.unravel_index(int(shares.argmax()), shares.shape))
    lines = [
        f"{name}{list(shares.shape)}: {int(is_wrong.sum())} wrong; at {list(place)} it is "
        f"{values[place].item():.6g}, not {wanted[place].item():.6g} "
        f"({shares[place].item():.3g} times the tolerance)"
    ]
    for axis, extent in enumerate(shares.shape):
        indices = is_wrong.movedim(axis, 0).reshape(extent, -1).any(1).nonzero().flatten().tolist()
        lines.append(f"  axis {axis}: {len(indices)} indices up to {indices[-1]}: {indices[:24]}")
    return "\n".join(lines)


def by_name(outputs: Any) -> Tensors:
    """Oarlock's outputs or PyTorch's, without transformers' caches."""
    if isinstance(outputs, Mapping):
        return {name: to_torch(x) for name, x in outputs.items() if hasattr(x, "__dlpack__")}
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    return {f"output{number}": to_torch(x) for number, x in enumerate(listed)}


def to_torch(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return torch.utils.dlpack.from_dlpack(array)
    if array.dtype in (ml_dtypes.bfloat16, np.dtype("V2")):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()
