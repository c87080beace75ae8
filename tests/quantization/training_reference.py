"""A layer's three matmuls under each recipe, in NumPy. The weight is `[outputs, inputs]`."""

import numpy as np
import reference
from reference import f32

# The finite magnitudes, by code.
E5M2 = np.array([(m + 4 * (e > 0)) * 2.0 ** (max(e, 1) - 17) for e in range(31) for m in range(4)])
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
WEIGHTS = {"fp8": "fp8-weights", "nvfp4": "nvfp4 square"}


def rounded(x, recipe):
    return reference.dequantize(*reference.quantize(x, recipe), recipe=recipe)


def by_tensor(x, table, amax=None):
    """With the scale that suits `amax`, by default the tensor's own."""
    amax = abs(x).max() if amax is None else f32(amax)
    factor = f32(table[-1]) / amax if amax else f32(1)
    return np.sign(x) * table[reference.nearest(abs(x * factor), table)] * (f32(1) / factor)


def randomly(x, noise):
    """NVFP4, rounded up where the noise is below the remainder. With none, the mean of that."""
    _, scales, whole = reference.quantize(x, "nvfp4")
    scales = reference.from_e4m3(scales).repeat(16, 1)[:, : x.shape[1]] * whole
    with np.errstate(divide="ignore"):
        scaled = np.clip(x * np.minimum(f32(1) / scales, reference.LARGEST), -6, 6)
    if noise is None:
        return scaled * scales
    grid = np.concatenate([-reference.E2M1[:0:-1], reference.E2M1])
    above = np.clip(np.searchsorted(grid, scaled, "right"), 1, len(grid) - 1)
    low, high = grid[above - 1], grid[above]
    return np.where(noise < (scaled - low) / (high - low), high, low) * scales


def mixed(x):
    """The Hadamard transform of each 16 columns."""
    matrix = np.ones((1, 1))
    while len(matrix) < 16:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 16)]).reshape(len(x), -1, 16)
    return ((groups * SIGNS) @ matrix / 4).reshape(len(x), -1).astype(f32)


def factors(recipe, x, weight, dy, noise=None):
    """For the output, the input's gradient and the weight's: `a` and `b`, which give `a @ b.T`."""
    form = WEIGHTS.get(recipe, recipe)
    if recipe == "int8" or recipe.endswith("-weights"):
        x, weight = rounded(x, recipe) if recipe == "int8" else x, rounded(weight, form)
        return (x, weight), (dy, weight.T), (dy.T, x.T)

    def gradient(values):
        if recipe == "nvfp4":
            return randomly(values, noise)
        is_per_tensor = recipe in ("fp8-tensor", "fp8-delayed")
        return by_tensor(values, E5M2) if is_per_tensor else rounded(values, recipe)

    along_tokens = mixed if recipe == "nvfp4" else lambda values: values
    return (
        (rounded(x, recipe), rounded(weight, form)),
        (gradient(dy), rounded(weight.T, form)),
        (gradient(along_tokens(dy.T)), rounded(along_tokens(x.T), recipe)),
    )


def assert_is_product(actual, left, right, tolerance=2e-6, floor=1e-30):
    """Each element within f32's rounding of its own terms."""
    left, right = left.astype(np.float64), right.astype(np.float64).T
    assert actual.shape == (len(left), right.shape[1])
    bound = tolerance * (abs(left) @ abs(right)) + floor
    np.testing.assert_array_less(abs(actual - left @ right), bound)
