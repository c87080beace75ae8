"""Models, checkpoints and artifacts for the tests of binding weights."""

import json
import struct
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import oarlock

TARGETS = ["cpu", "simt"]
X = torch.linspace(-1, 1, 24).reshape(3, 8)


def perceptron(seed: int, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(8, 20), torch.nn.ReLU(), torch.nn.Linear(20, 5)]
    return torch.nn.Sequential(*layers).to(dtype).eval()


def save_state(state, path: Path) -> Path:
    """Takes a module or a dict of tensors."""
    tensors = state.state_dict() if isinstance(state, torch.nn.Module) else state
    safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, path)
    return path


def save_raw(path: Path, header, data: bytes = b"") -> Path:
    """A file that the safetensors library would not write."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def compiled(path: Path, *args, **options) -> Path:
    oarlock.compile(*args, **options).save(path)
    return path


def assert_matches(model, module, x=X) -> None:
    with torch.no_grad():
        np.testing.assert_allclose(model(x), module(x).numpy(), rtol=1e-5, atol=1e-6)
