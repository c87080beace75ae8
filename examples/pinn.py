"""Trains a physics-informed network to solve Poisson's equation on the unit square.

The equation is `-(u_xx + u_yy) = 2 pi^2 sin(pi x) sin(pi y)`, with `u = 0` on the boundary. The
network sees only that, and is then compared with the solution, `sin(pi x) sin(pi y)`.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock as ok

WIDTHS = (2, 64, 64, 64, 64, 1)
INNER_POINTS, BOUNDARY_POINTS = 2048, 512
BOUNDARY_WEIGHT = 100.0
LEARNING_RATE = 3e-3

Array = NDArray[np.float32]


def initial_layers(seed: int = 0) -> list[dict[str, Array]]:
    random = np.random.default_rng(seed)
    return [
        {
            "weight": random.normal(0, math.sqrt(2 / (m + n)), (m, n)).astype(np.float32),
            "bias": np.zeros(n, np.float32),
        }
        for m, n in itertools.pairwise(WIDTHS)
    ]


# The arrays that a compiled function uses are its weights, here `layers.0.weight` and so on.
layers = initial_layers()


def network(points: ok.Tensor, layers: list[dict[str, Array]]) -> ok.Tensor:
    hidden = 2 * points - 1
    for layer in layers[:-1]:
        hidden = ok.tanh(hidden @ layer["weight"] + layer["bias"])
    return (hidden @ layers[-1]["weight"] + layers[-1]["bias"])[:, 0]


def loss(inner: ok.Tensor, boundary: ok.Tensor) -> ok.Tensor:
    # The points are independent, so the gradient of a sum holds each point's own.
    slopes = ok.grad(lambda points: network(points, layers).sum())
    u_xx = ok.grad(lambda points: slopes(points)[:, 0].sum())(inner)[:, 0]
    u_yy = ok.grad(lambda points: slopes(points)[:, 1].sum())(inner)[:, 1]
    source = 2 * math.pi**2 * ok.sin(math.pi * inner[:, 0]) * ok.sin(math.pi * inner[:, 1])
    residual = u_xx + u_yy + source
    return (residual**2).mean() + BOUNDARY_WEIGHT * (network(boundary, layers) ** 2).mean()


def sample(random: np.random.Generator) -> tuple[Array, Array]:
    """Points inside the square, and on its four sides."""
    inner = random.random((INNER_POINTS, 2), np.float32)
    boundary = random.random((BOUNDARY_POINTS, 2), np.float32)
    rows = np.arange(BOUNDARY_POINTS)
    boundary[rows, rows % 2] = rows // 2 % 2
    return inner, boundary


def relative_error(weights: dict[str, Array]) -> float:
    """Outside `compile`, the same function computes at once."""
    trained = [
        {key: weights[f"layers.{n}.{key}"] for key in layer} for n, layer in enumerate(layers)
    ]
    grid = np.stack(np.mgrid[0:1:101j, 0:1:101j], -1).reshape(-1, 2).astype(np.float32)
    found, exact = np.asarray(network(ok.asarray(grid), trained)), np.sin(np.pi * grid).prod(1)
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def train(steps: int, folder: Path) -> tuple[list[float], float]:
    """Each step's loss, and the relative error at the end."""
    random = np.random.default_rng(0)
    optimizer = ok.optim.AdamW(lr=LEARNING_RATE, weight_decay=0)
    ok.compile(loss, sample(random), optimizer=optimizer).save(folder / "step.oar")
    step, losses = ok.load(folder / "step.oar"), []
    for number in range(steps):
        step.learning_rate = LEARNING_RATE * (1 + math.cos(math.pi * number / steps)) / 2
        losses.append(float(step(*sample(random))))
        if number % 250 == 0:
            print(f"step {number:5}  loss {losses[-1]:.3e}", flush=True)
    return losses, relative_error(step.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    with tempfile.TemporaryDirectory() as folder:
        _, error = train(parser.parse_args().steps, Path(folder))
    print(f"Relative L2 error against the exact solution: {error:.1e}")


if __name__ == "__main__":
    main()
