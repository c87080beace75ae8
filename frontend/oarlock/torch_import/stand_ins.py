"""Lets a module whose tensors are on the meta device be exported as if they were on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def example_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of its own: given one twice, the export would read only one of the two inputs."""
    return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.detach()


@contextlib.contextmanager
def replacing(module: torch.nn.Module, by_identity: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Swaps parameters and buffers, under all of their names, until the block ends."""
    tables: list[dict[str, Any]] = [
        table for part in module.modules() for table in (part._parameters, part._buffers)
    ]
    swapped = [(t, key, old) for t in tables for key, old in t.items() if id(old) in by_identity]
    try:
        for table, key, old in swapped:
            table[key] = by_identity[id(old)]
        yield
    finally:
        for table, key, old in swapped:
            table[key] = old


def standing_in(module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """The graph depends on the device, and the meta device does not mix with real constants."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = FakeTensor(mode, tensor.detach(), torch.device("cpu"))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(result, tensor.requires_grad) if is_parameter else result

    stored = (*module.parameters(), *module.buffers())
    return replacing(module, {id(tensor): fake(tensor) for tensor in stored if tensor.is_meta})
