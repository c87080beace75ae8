"""Matrices that try a quantizer where it is most likely to be wrong."""

import numpy as np
import reference
from reference import E2M1, E4M3, LARGEST, f32

# Every block size leaves a partial block: the columns for all, and the rows for 128.
ROWS, COLUMNS = 134, 263
SMALLEST = np.finfo(f32).smallest_subnormal


def around_ties(magnitudes):
    """Each value, each midpoint, and the f32 on either side of them, with both signs."""
    points = np.concatenate([magnitudes, (magnitudes[1:] + magnitudes[:-1]) / 2]).astype(f32)
    near = np.concatenate([points, np.nextafter(points, f32(0)), np.nextafter(points, f32(np.inf))])
    near = near[near <= magnitudes[-1]]
    return np.concatenate([near, -near])


def _with_maximum(values, largest):
    """Every run of 16 holds `largest`, so that all blocks have a scale that changes no tie."""
    x = np.full((ROWS, COLUMNS), largest, f32)
    x[:, np.arange(COLUMNS) % 16 != 5] = np.resize(values, (ROWS, COLUMNS - 17))
    return x


def _with(x, value, *places):
    x = x.copy()
    for place in places:
        x[place] = value
    return x


def matrices():
    random = np.random.default_rng(0)
    normal = random.standard_normal((ROWS, COLUMNS), f32)
    e4m3, e2m1 = _with_maximum(around_ties(E4M3), 448), _with_maximum(around_ties(E2M1), 6)
    places = [(0, 0), (3, 130), (ROWS - 1, COLUMNS - 1)]
    exponents = np.linspace(-150, 124, ROWS)[:, None]
    # The maxima at which a scale steps to the next power of two, and those on either side.
    steps = np.exp2(np.arange(ROWS, dtype=f32) - 60) * f32(448)
    steps = np.stack([steps, np.nextafter(steps, f32(0)), np.nextafter(steps, f32(np.inf))], 1)
    bits = random.integers(0, 2**32, normal.shape, np.uint32).view(f32)
    return {
        "normal": normal,
        "e4m3 ties": e4m3,
        "e4m3 ties, scaled": e4m3 * f32(2**-20),
        "e2m1 ties": _with(e2m1, 2688, (0, 0)),
        "int8 ties": _with_maximum(around_ties(np.arange(128.0)), 127),
        "block scale ties": np.resize(around_ties(E4M3), (ROWS, 17)).repeat(16, 1)[:, :COLUMNS] * 6,
        "steps of the scale": np.clip(normal, -1, 1) * steps.repeat(128, 1)[:, :COLUMNS],
        "rows of every magnitude": (normal * np.exp2(exponents)).astype(f32),
        "an outlier": _with(normal, 3e5, places[1]),
        "zeros": np.copysign(f32(0), normal),
        "zero blocks": _with(normal, 0, np.s_[:128, 128:256], np.s_[130], np.s_[:, 256:]),
        "subnormals": np.rint(normal * 40) * SMALLEST,
        "scale overflow": normal * f32(1e-37),
        "largest": _with(normal * f32(1e37), -LARGEST, *places),
        # Beside these the scale is 1, so that large values saturate.
        "nan": _with(normal * 400, np.nan, *places),
        "inf": _with(_with(normal * 400, np.inf, *places), -np.inf, (1, 40), (3, 131)),
        "finite bits": np.where(np.isfinite(bits), bits, f32(1)),
        "any bits": bits,
    }


def assert_same_bits(actual, expected, where):
    """The reference holds narrow values as bytes. A NaN may have any sign and payload."""
    assert actual.shape == np.shape(expected), where
    expected = np.asarray(expected)
    assert actual.itemsize == expected.itemsize, where
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(actual) & np.isnan(expected.view(actual.dtype))
    wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~both_nan
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{where}: {wrong.sum()} differ; at {first} got {actual[first]}, "
            f"expected {expected.view(actual.dtype)[first]}"
        )


def assert_quantized(results, x, recipe, where):
    """`results` are the codes, the scales, and then what they dequantize to."""
    expected = reference.quantize(x, recipe)
    expected = (*expected, reference.dequantize(*expected, recipe=recipe))
    for part, pair in enumerate(zip(results, expected, strict=True)):
        assert_same_bits(*pair, f"{recipe}, {where}, result {part}")
