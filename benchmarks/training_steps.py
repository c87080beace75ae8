"""The training steps that are measured, as each engine runs them, all with AdamW in f32.

Oarlock's are compiled by one function and run by another, so that a process which trains needs only
the runtime.
"""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Arrays, Workload

# Takes one step, and returns the loss before it.
Step = Callable[[], float]

GPT2 = Workload("gpt2", batch=4, sequence=128)
_SETTINGS: dict[str, Any] = {"gpt2": {"lr": 1e-5}, "pinn": {"lr": 1e-3, "weight_decay": 0.0}}


def _pinn() -> Any:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
    return importlib.import_module("pinn")


def make_inputs(model: str) -> Arrays:
    if model == "gpt2":
        return GPT2.inputs() | {"labels": GPT2.inputs()["input_ids"]}
    return dict(zip(("inner", "boundary"), _pinn().sample(np.random.default_rng(0)), strict=True))


def compile_step(model: str, inputs: Arrays, path: Path) -> None:
    import oarlock

    optimizer = oarlock.optim.AdamW(**_SETTINGS[model])
    if model == "gpt2":
        artifact = oarlock.compile(GPT2.hub_id, kwargs=inputs, optimizer=optimizer, dropout=False)
    else:
        artifact = oarlock.compile(_pinn().loss, kwargs=inputs, optimizer=optimizer)
    artifact.save(path)


def import_libraries(model: str, is_pytorch: bool) -> None:
    """All that a step needs, so that their memory can be told from its own."""
    if not is_pytorch:
        importlib.import_module("oarlock_runtime")
        return
    importlib.import_module("torch._dynamo")
    if model == "gpt2":
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    else:
        _pinn()


def oarlock_step(path: Path, inputs: Arrays, threads: int) -> Step:
    import oarlock_runtime

    step = oarlock_runtime.load(path, threads=threads)
    return lambda: float(step(**inputs))


def pytorch_step(model: str, inputs: Arrays, threads: int, is_compiled: bool) -> Step:
    import torch

    torch.set_num_threads(threads)
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    loss, parameters = _pytorch_gpt2() if model == "gpt2" else _pytorch_pinn()
    loss = torch.compile(loss) if is_compiled else loss
    optimizer = torch.optim.AdamW(parameters, fused=True, **_SETTINGS[model])

    def step() -> float:
        value = loss(**tensors)
        value.backward(inputs=parameters)
        optimizer.step()
        optimizer.zero_grad()
        return float(value.detach())

    return step


def _pytorch_gpt2() -> tuple[Callable[..., Any], list[Any]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # It is loaded in evaluation mode, which in GPT-2 only turns dropout off.
    module = transformers.AutoModelForCausalLM.from_pretrained(GPT2.hub_id)
    return lambda **inputs: module(**inputs, use_cache=False).loss, list(module.parameters())


def _pytorch_pinn() -> tuple[Callable[..., Any], list[Any]]:
    import torch

    example = _pinn()
    layers = [
        [torch.tensor(layer[key], requires_grad=True) for key in ("weight", "bias")]
        for layer in example.initial_layers()
    ]

    def network(points: torch.Tensor) -> torch.Tensor:
        hidden = 2 * points - 1
        for weight, bias in layers[:-1]:
            hidden = torch.addmm(bias, hidden, weight).tanh()
        return torch.addmm(layers[-1][1], hidden, layers[-1][0])[:, 0]

    def loss(inner: torch.Tensor, boundary: torch.Tensor) -> torch.Tensor:
        points = inner.detach().requires_grad_()

        def slopes(values: torch.Tensor) -> torch.Tensor:
            return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

        first = slopes(network(points))
        laplacian = slopes(first[:, 0])[:, 0] + slopes(first[:, 1])[:, 1]
        residual = laplacian + 2 * math.pi**2 * (math.pi * inner).sin().prod(1)
        edge: torch.Tensor = example.BOUNDARY_WEIGHT * network(boundary).square().mean()
        return residual.square().mean() + edge

    return loss, [tensor for layer in layers for tensor in layer]
