"""Trains a small Fourier neural operator, a PyTorch module with complex weights.

It learns to advance the viscous Burgers equation, `u_t + u u_x = viscosity u_xx`, on a ring. The
data is exact: the Cole-Hopf transformation turns the equation into one of heat.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import oarlock

POINTS, BATCH = 128, 32
VISCOSITY, DURATION = 0.1, 1.0
LEARNING_RATE = 5e-3

Array = NDArray[np.float32]


class SpectralConvolution(nn.Module):
    """Mixes the channels of each low frequency, and drops the others."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, dtype=torch.cfloat) / width)

    def forward(self, x: Tensor) -> Tensor:
        low = torch.fft.rfft(x)[..., : self.weight.shape[-1]]
        mixed: Tensor = torch.fft.irfft(torch.einsum("bim,iom->bom", low, self.weight), x.shape[-1])
        return mixed


class Operator(nn.Module):
    """From `[batch, points]` to the same, on a grid of any size."""

    def __init__(self, width: int = 24, modes: int = 16, depth: int = 3) -> None:
        super().__init__()
        self.lift, self.project = nn.Linear(1, width), nn.Linear(width, 1)
        self.spectral = nn.ModuleList(SpectralConvolution(width, modes) for _ in range(depth))
        self.local = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, u: Tensor) -> Tensor:
        hidden = self.lift(u[..., None])
        for spectral, local in zip(self.spectral, self.local, strict=True):
            hidden = F.gelu(spectral(hidden.mT).mT + local(hidden))
        result: Tensor = self.project(hidden)
        return result[..., 0]


class RelativeError(nn.Module):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.operator = operator

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        errors: Tensor = (self.operator(before) - after).norm(dim=1) / after.norm(dim=1)
        return errors.mean()


def sample(random: np.random.Generator, count: int = BATCH, points: int = POINTS) -> list[Array]:
    """Random smooth states on `[0, 2 pi)`, and what each has become after `DURATION`."""
    k = np.arange(points // 2 + 1)
    amplitudes = random.normal(size=(count, 4, 2)) @ [1, 1j] / k[1:5] ** 2
    potential = np.fft.irfft(np.pad(amplitudes, [(0, 0), (1, 0)]), points, norm="forward") / 4
    start = np.fft.rfft(np.exp(-potential / (2 * VISCOSITY)))
    spectra = (start * np.exp(-VISCOSITY * k**2 * time) for time in (0, DURATION))
    velocities = (-2 * VISCOSITY * np.fft.irfft(1j * k * s) / np.fft.irfft(s) for s in spectra)
    return [u.astype(np.float32) for u in velocities]


def train(model: RelativeError, steps: int, folder: Path) -> list[float]:
    """Returns each step's loss, and leaves the trained weights in the module."""
    random = np.random.default_rng(0)
    examples = tuple(map(torch.from_numpy, sample(np.random.default_rng(0))))
    optimizer = oarlock.optim.AdamW(lr=LEARNING_RATE)
    oarlock.compile(model, examples, optimizer=optimizer).save(folder / "step.oar")
    step, losses = oarlock.load(folder / "step.oar"), []
    for number in range(steps):
        step.learning_rate = LEARNING_RATE * (1 + math.cos(math.pi * number / steps)) / 2
        losses.append(float(step(*sample(random))))
        if number % 100 == 0:
            print(f"step {number:4}  loss {losses[-1]:.4f}", flush=True)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in step.state_dict().items()})
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    torch.manual_seed(0)
    model = RelativeError(Operator())
    with tempfile.TemporaryDirectory() as folder:
        train(model, parser.parse_args().steps, Path(folder))
    for points in (POINTS, 4 * POINTS):
        error = model(*map(torch.from_numpy, sample(np.random.default_rng(1), 256, points)))
        print(f"Relative L2 error on new states, on {points} points: {error.item():.1e}")


if __name__ == "__main__":
    main()
