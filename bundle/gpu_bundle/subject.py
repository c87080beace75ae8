"""A program under test: its artifact and its PyTorch module, with the same random weights."""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any

import torch

from gpu_bundle import comparison, simulation
from gpu_bundle.declarations import Input, Program, Sizes, Tensors, Transformer
from gpu_bundle.installation import Installation

# PyTorch's nearest to each narrow precision. TF32 has the significand of f16.
NARROW_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float16}
# The longest block of any recipe.
_BLOCK = 128


class Subject:
    def __init__(self, program: Program, installation: Installation, folder: Path) -> None:
        """`folder` is for files that need not outlast the case."""
        self.program, self.installation, self.folder = program, installation, folder
        self.artifact = installation.artifact(program.name)
        self.module = program.module()
        self.weights = self._save_random_weights() if self.module.state_dict() else None
        # The largest share of its bound that any error has had.
        self.worst_error = 0.0
        self._copies: dict[tuple[torch.device, torch.dtype], torch.nn.Module] = {}

    @functools.cached_property
    def model(self) -> Any:
        return self.load(self.program)

    def load(self, program: Program) -> Any:
        """Any program that has these weights."""
        artifact = self.installation.artifact(program.name)
        return self.installation.runtime().load(artifact, weights=self.weights)

    def draw(self, sizes: Sizes, device: str = "cpu") -> Tensors:
        """They are new each time, so that no output is right for being left from another call."""
        print(f"drawing inputs for {dict(sizes)} on {device}")
        return {name: _draw(spec, sizes, device) for name, spec in self.program.inputs.items()}

    def verify(self, outputs: Any, inputs: Tensors) -> None:
        found, precision = comparison.by_name(outputs), self.program.precision
        if isinstance(self.program.source, Transformer):
            # Most processors take minutes over a model in f16.
            inputs = {name: x.to(self.installation.torch_device) for name, x in inputs.items()}
            expected = self._reference(inputs, torch.float64)
            narrow = NARROW_TYPES.get(precision or "f32")
            own = None if narrow is None else self._reference(inputs, narrow)
            bounds = comparison.model_bounds(expected, own)
        else:
            expected = self.expected(inputs)
            if self.program.has_fp8_attention:
                precision = comparison.FP8_ATTENTION
            bounds = comparison.kernel_bounds(
                expected, found, precision, self.program.has_uneven_rows
            )
            bounds = {name: self.program.passes * bound for name, bound in bounds.items()}
        self.worst_error = max(self.worst_error, comparison.compare(found, expected, bounds))

    def expected(self, inputs: Tensors) -> Tensors:
        if self.program.has_fp8_attention:
            inputs = {name: simulation.rounded(x, simulation.HEADS) for name, x in inputs.items()}
        return self._reference(inputs, torch.float64)

    def module_in(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        if (device, dtype) not in self._copies:
            self._copies[device, dtype] = copy.deepcopy(self.module).to(device, dtype)
            if self.program.recipe:
                simulation.round_layers(self._copies[device, dtype], self.program.recipe)
        return self._copies[device, dtype]

    def _reference(self, inputs: Tensors, dtype: torch.dtype) -> Tensors:
        module = self.module_in(next(iter(inputs.values())).device, dtype)
        return comparison.by_name(module(**with_floats_in(dtype, inputs)))

    def _save_random_weights(self) -> Path:
        _randomize(self.module)
        for weight in self.module.parameters():
            if self.program.recipe and weight.ndim == 2:
                weight.mul_(_uneven_sizes(weight, _BLOCK))
        folder = self.folder / "weights"
        if isinstance(self.program.source, Transformer):
            # Checkpoints keep their names from one release of transformers to the next.
            pretrained: Any = self.module
            pretrained.save_pretrained(folder)
        else:
            from safetensors.torch import save_file

            folder.mkdir()
            save_file(self.module.state_dict(), folder / "model.safetensors")
        return folder


def with_floats_in(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def _draw(spec: Input, sizes: Sizes, device: str) -> torch.Tensor:
    shape = spec.shape_at(sizes)
    if spec.is_mask:
        rows, length = shape
        lengths = torch.linspace(length, (length + 1) // 2, rows).long()
        return (torch.arange(length) < lengths[:, None]).to(device, spec.dtype)
    if spec.dtype.is_floating_point:
        x = torch.randn(shape, device=device)
        if spec.is_uneven:
            x.flatten(0, -2).mul_(_uneven_sizes(x.flatten(0, -2), 1))
        return x.to(spec.dtype)
    return torch.randint(spec.values.start, spec.values.stop, shape, dtype=spec.dtype).to(device)


def _uneven_sizes(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    """From a quarter to two, for each block of so many rows."""
    counts = (len(matrix) // rows + 1, matrix.shape[1] // _BLOCK + 1)
    sizes = matrix.new_empty(counts).uniform_(-2, 1).exp2()
    return simulation.spread(sizes, simulation.Format("", rows, _BLOCK), matrix)


def _randomize(module: torch.nn.Module) -> None:
    """A new model has zero biases, unit scales and tiny weights, which would hide faults."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    for name, buffer in module.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(std=0.1)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 1.5)
