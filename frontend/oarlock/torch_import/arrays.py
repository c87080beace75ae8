"""PyTorch's dtypes and tensors as NumPy's."""

from __future__ import annotations

import torch

from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError

# PyTorch's only 4-bit float is packed in pairs.
TORCH_DTYPES: dict[DType, torch.dtype] = {
    kind: getattr(torch, kind.name)
    for kind in (*dtypes.ALL, *dtypes.COMPLEX)
    if hasattr(torch, kind.name)
}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_BITS = {1: torch.uint8, 2: torch.int16}


def to_dtype(kind: torch.dtype) -> DType:
    if kind not in _NUMPY_DTYPES:
        raise CompileError(f"the dtype {kind} is not supported")
    return _NUMPY_DTYPES[kind]


def to_array(tensor: torch.Tensor) -> Array:
    """A view of the same memory, if the tensor is on the CPU."""
    kind = to_dtype(tensor.dtype)
    if tensor.is_meta:
        raise CompileError("a tensor is on the meta device, and has no data")
    if tensor.layout != torch.strided:
        raise CompileError(f"the layout {tensor.layout} is not supported")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtypes.is_narrow_float(kind):
        tensor = tensor.view(_BITS[kind.itemsize])
    return tensor.numpy().view(kind)


def to_tensor(data: Array) -> torch.Tensor:
    """A view of the same memory."""
    if not dtypes.is_narrow_float(data.dtype):
        return torch.from_numpy(data)
    return torch.from_numpy(data.view(f"int{8 * data.itemsize}")).view(TORCH_DTYPES[data.dtype])
