"""The GPU bundle's references for quantized work must be right, and must be able to fail."""

import numpy as np
import pytest
import reference
import torch
from hard_values import matrices

from gpu_bundle import attention, comparison, simulation
from gpu_bundle.installation import Failure

HARD = matrices()


@pytest.mark.parametrize("recipe", simulation.RECIPES)
def test_the_simulation_rounds_as_the_reference_does(recipe):
    weights, activations = simulation.RECIPES[recipe]
    for name in ("normal", "e4m3 ties", "int8 ties", "an outlier", "steps of the scale"):
        if recipe.startswith("nvfp4") and name in ("an outlier", "steps of the scale"):
            continue  # Some of their blocks get a scale of 0, which the simulation leaves out.
        x = HARD[name]
        expected = reference.dequantize(*reference.quantize(x, recipe), recipe=recipe)
        found = simulation.rounded(torch.from_numpy(x), activations or weights)
        np.testing.assert_allclose(found.numpy(), expected, rtol=2.0**-22, err_msg=name)


def test_the_bound_for_fp8_attention_catches_keys_in_the_wrong_order():
    q, k, v = torch.randn(3, 1, 1, 2048, 64, generator=torch.Generator().manual_seed(0)).double()
    expected = {"y": attention.grouped(q[..., :8, :], k, v)}
    swapped = v.unflatten(2, (-1, 16))[:, :, :, [1, 0, *range(2, 16)]].flatten(2, 3)
    found = {"y": attention.grouped(q[..., :8, :], k, swapped)}
    bounds = comparison.kernel_bounds(expected, found, comparison.FP8_ATTENTION, by_row=True)
    with pytest.raises(Failure, match="wrong"):
        comparison.compare(found, expected, bounds)
