"""The quantized work that is checked and timed, and PyTorch's way of running it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gpu_bundle import simulation
from gpu_bundle.declarations import Input, Program, Sizes, Tensors
from gpu_bundle.installation import Failure
from gpu_bundle.subject import Subject
from gpu_bundle.timing import Call

# Fast or not, an FP8 sum is far nearer than this to the exact one, and a misread scale is not.
_PEER_TOLERANCE = 0.02


def linear(recipe: str | None, rows: int | str, depth: int, columns: int) -> Program:
    """A layer of a model in bf16. Its weight is quantized on the device, as it is bound."""
    is_check = isinstance(rows, str)

    class Layer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(depth, columns, bias=is_check, dtype=torch.bfloat16)

        def forward(self, x: Any) -> Any:
            return self.layer(x)

    return Program(
        f"layer-{recipe or 'bf16'}-{rows}x{depth}x{columns}",
        Layer,
        {"x": Input([rows, depth], torch.bfloat16, is_uneven=is_check)},
        {rows: 1 << 16} if isinstance(rows, str) else {},
        precision="bf16",
        recipe=recipe,
        has_uneven_rows=is_check,
    )


def quantizer(recipe: str) -> Program:
    def round_trip(x: Any) -> Any:
        # Only the machine that makes the bundle has it.
        import oarlock

        parts = oarlock.quantize(x, recipe)
        return (*parts, oarlock.dequantize(*parts, recipe=recipe))

    # As many columns as hard_values.py has.
    inputs = {"x": Input(["rows", 263], torch.float32)}
    return Program(f"quantizer-{recipe}", round_trip, inputs, {"rows": 1024}, is_traced=True)


def bit_for_bit(recipe: str, subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """Ties, saturation, subnormals, zeros, NaN, inf and partial blocks, against NumPy."""
    import hard_values

    for sizes in calls:
        for name, matrix in hard_values.matrices().items():
            x = matrix[: sizes["rows"]]
            try:
                hard_values.assert_quantized(subject.model(x), x, recipe, name)
            except AssertionError as error:
                raise Failure(str(error)) from None
    return {}


def scaled_mm(subject: Subject, drawn: Sequence[Tensors]) -> Call:
    """On codes that are made beforehand."""
    weights, activations = simulation.RECIPES[subject.program.recipe or ""]
    assert activations is not None
    device = subject.installation.torch_device
    (weight,) = subject.module.parameters()
    right, right_scales = simulation.quantize(weight.to(device), weights)
    # A CPU has no blockwise kernel, but a call with no data checks what a GPU's would.
    if device != "cuda" and right_scales.numel() > 1:
        device = "meta"
    right, right_scales = right.to(device, simulation.E4M3).T, right_scales.to(device).T
    calls = []
    for inputs in drawn:
        left, scales = simulation.quantize(inputs["x"], activations)
        # The scales of a block of columns must be adjacent.
        operands = (left.to(device, simulation.E4M3), right, scales.T.contiguous().T.to(device))
        calls.append(
            functools.partial(torch._scaled_mm, *operands, right_scales, out_dtype=torch.bfloat16)
        )
    if device != "meta":
        expected = subject.expected(drawn[0])["output0"]
        if not (calls[0]() - expected).norm() <= _PEER_TOLERANCE * expected.norm():
            raise Failure("it does not compute the same product")
    return lambda number: calls[number]()
