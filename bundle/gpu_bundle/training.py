"""The training steps that are checked and timed, and PyTorch's gradients for them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from gpu_bundle import comparison, simulation
from gpu_bundle.declarations import Case, Input, Pick, Program, Sizes, Tensors
from gpu_bundle.subject import NARROW_TYPES, Subject, with_floats_in
from gpu_bundle.timing import Timing

_HEAD = 128
# The batch, length, width and inner width of a block that a small bundle trains.
_SMALL_BLOCK = (2, 24, 128, 144)
# AdamW's defaults.
_RATE, _BETAS, _EPSILON, _DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01
_LOSS_TOLERANCE = 0.01
# Over PyTorch's own largest error. A norm has so few weights that chance alone can make it 2.
_ERROR_RATIO = 3


def checks(pick: Pick) -> Iterator[Case]:
    """Each of a layer's three sums ends in a partial block."""
    shape = pick((2128, 2320, 2192), (144, 272, 160))
    for recipe in ("fp8", "fp8-delayed", *pick(["fp8-tensor", "mxfp8"], [])):
        tiles = "mma_128x128" if recipe == "mxfp8" else "wgmma_128x256"
        program, launches = layer(recipe, *shape), [pick(tiles, "wgmma_128x64")]
        yield Case(f"training/layer-{recipe}", program, [{}], one_step, launches)
    program = block(None, *pick((3, 333, 512, 1376), _SMALL_BLOCK))
    yield Case("training/block-bf16", program, [{}], one_step)


def timings(pick: Pick) -> Iterator[Case]:
    """In a full bundle, the block has the widths of Llama 2 7B."""
    batch, length, width, inner = shape = pick((8, 2048, 4096, 11008), _SMALL_BLOCK)
    measure = Timing(
        {"Oarlock in bf16": block(None, *shape)},
        goal=1.25,
        operations=block_operations(batch * length, width, inner),
        check=one_step,
    )
    for recipe in ("fp8-tensor", *pick(["fp8", "fp8-delayed"], [])):
        program, launches = block(recipe, *shape), [pick("wgmma_128x256", "wgmma_64x64")]
        yield Case(f"timing/training/{recipe}", program, [{}], measure, launches, seconds=120)


def layer(recipe: str, rows: int, depth: int, columns: int) -> Program:
    """Its input and its output's gradient are exact, and so the reference has the same codes."""

    class Layer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # Its gradient shows that of the layer's input.
            self.gains = torch.nn.Parameter(torch.ones(rows, depth))
            self.layer = torch.nn.Linear(depth, columns, bias=False)

        def forward(self, x: Any, dy: Any) -> Any:
            return (self.layer(x * self.gains) * dy).sum()

    widths = {"x": depth, "dy": columns}
    inputs = {name: Input([rows, n], torch.float32, is_uneven=True) for name, n in widths.items()}
    return Program(f"step-layer-{recipe}", Layer, inputs, recipe=recipe, is_trained=True)


def block(recipe: str | None, batch: int, length: int, width: int, inner: int) -> Program:
    """A block of Llama without rotary positions, in bf16 where the recipe leaves it wide."""

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            linear = functools.partial(torch.nn.Linear, bias=False)
            self.first, self.second = (torch.nn.RMSNorm(width, 1e-5) for _ in range(2))
            self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
            self.gate, self.up = (linear(width, inner) for _ in range(2))
            self.down = linear(inner, width)

        def forward(self, x: Any, target: Any) -> Any:
            x = x.to(self.out.weight.dtype)
            normal = self.first(x)
            query, key, value = (
                project(normal).unflatten(-1, (-1, _HEAD)).transpose(1, 2)
                for project in (self.query, self.key, self.value)
            )
            heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + self.out(heads.transpose(1, 2).flatten(2))
            normal = self.second(x)
            x = x + self.down(functional.silu(self.gate(normal)) * self.up(normal))
            return (x - target).square().sum()

    inputs = dict.fromkeys(("x", "target"), Input([batch, length, width], torch.bfloat16))
    name = f"step-block-{recipe or 'bf16'}-{batch}x{length}x{width}"
    return Program(name, Block, inputs, precision="bf16", recipe=recipe, is_trained=True)


def block_operations(tokens: int, width: int, inner: int) -> int:
    """In the three matmuls of its layers."""
    return 6 * tokens * width * (4 * width + 3 * inner)


def one_step(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """Each gradient against PyTorch's, and each new weight against AdamW's formula."""
    device, program = subject.installation.torch_device, subject.program
    for sizes in calls:
        model, inputs = subject.load(program), subject.draw(sizes, device)
        # This changes no weight, and gives delayed scales a history.
        model.learning_rate = 0
        model(**inputs)
        earlier = _states(subject, model, "#exp_avg")
        model.learning_rate = _RATE
        loss = comparison.to_torch(model(**inputs))
        means = _states(subject, model, "#exp_avg")
        found = {n: (means[n] - _BETAS[0] * earlier[n]) / (1 - _BETAS[0]) for n in means}

        dtype = NARROW_TYPES.get(program.precision or "f32", torch.float32)
        _, expected = _gradients(subject, inputs, program.recipe, dtype)
        bounds = comparison.kernel_bounds(expected, found, "tf32", by_row=True)
        if dtype != torch.float32:
            own, (exact_loss, expected) = expected, _gradients(subject, inputs, None, torch.float32)
            bounds = {n: _ERROR_RATIO * (own[n] - expected[n]).abs().max() for n in expected}
            bounds["loss"] = _LOSS_TOLERANCE * exact_loss
            found["loss"], expected["loss"] = loss, exact_loss
        weights, stepped = _states(subject, model, ""), _second_step(subject, model, means)
        subject.worst_error = max(
            subject.worst_error,
            comparison.compare(found, expected, bounds),
            comparison.compare(weights, stepped, comparison.kernel_bounds(stepped, weights, None)),
        )
    return {}


def _states(subject: Subject, model: Any, suffix: str) -> Tensors:
    device, names = subject.installation.torch_device, subject.module.state_dict()
    return {name: torch.from_numpy(model._state[name + suffix]).to(device) for name in names}


def _second_step(subject: Subject, model: Any, means: Tensors) -> Tensors:
    squares, stepped = _states(subject, model, "#exp_avg_sq"), {}
    for name, weight in subject.module.state_dict().items():
        mean, square = means[name] / (1 - _BETAS[0] ** 2), squares[name] / (1 - _BETAS[1] ** 2)
        decayed = weight.to(mean.device) * (1 - _RATE * _DECAY)
        stepped[name] = decayed - _RATE * mean / (square.sqrt() + _EPSILON)
    return stepped


def _gradients(
    subject: Subject, inputs: Tensors, recipe: str | None, dtype: torch.dtype
) -> tuple[torch.Tensor, Tensors]:
    """The loss, and its gradients."""
    module = copy.deepcopy(subject.module).to(subject.installation.torch_device, dtype)
    if recipe:
        simulation.round_three_products(module, recipe)
    torch.set_float32_matmul_precision("highest")
    with torch.enable_grad():
        loss = module(**with_floats_in(dtype, inputs))
    weights = dict(module.named_parameters())
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return loss.detach(), dict(zip(weights, gradients, strict=True))
