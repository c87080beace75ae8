"""The generated functions against NumPy's in higher precision, in units of the last place."""

import ml_dtypes
import numpy as np
import pytest
import torch
from compiled import load, program_of

from oarlock_dialects import dtypes, ops
from oarlock_dialects.ops.arithmetic import ARITHMETIC

FLOATS = [np.float32, np.float64]
UNARY, BINARY = (
    {
        name: op.reference
        for name, op in ARITHMETIC.items()
        if op.operand_count == count and (op.is_approximated or name in ("sqrt", "rem"))
    }
    for count in (1, 2)
)


def special_values(dtype):
    info = np.finfo(dtype)
    values = [0, 0.5, 1, 2, 3, 1e-20, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    return np.array([*values, *(-value for value in values)], dtype)


def samples(dtype, seed, count=20_001):
    """Ordinary magnitudes, and bit patterns from the whole range."""
    random = np.random.default_rng(seed)
    patterns = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    spans = [random.uniform(-limit, limit, count).astype(dtype) for limit in (1, 6, 110, 800)]
    return np.concatenate([*spans, patterns])


def assert_within_ulps(name, actual, exact, ulps, floor=0.0):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], err_msg=name)
    unit = np.maximum(np.spacing(np.abs(rounded[finite]) / 2) * 2, floor)
    errors = np.abs(actual[finite] - exact[finite]) / unit
    assert np.all(errors <= (ulps[finite] if np.ndim(ulps) else ulps)), (name, errors.max())
    zeros = (exact == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(rounded[zeros]), name)


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_unary_functions(dtype):
    x = np.concatenate([special_values(dtype), samples(dtype, 0)])
    model = load(program_of(lambda x: [ops.elementwise(name, x) for name in UNARY], x))
    for (name, reference), actual in zip(UNARY.items(), model(x), strict=True):
        # Beyond 1e9 an f64 angle is reduced to an absolute error, not a relative one.
        floor = np.where(np.abs(x) > 1e9, 1e-15, 0)[np.isfinite(x)] if name in ("sin", "cos") else 0
        assert_within_ulps(name, actual, reference(x.astype(np.longdouble)), 5, floor)


@np.errstate(all="ignore")
def test_exp_through_a_gpus_instruction():
    x = np.concatenate([special_values(np.float32), samples(np.float32, 0)])
    (actual,) = load(program_of(lambda x: [ops.elementwise("exp", x)], x), "simt")(x)
    # The host's form of the instruction is nearly exact, and a GPU's may add two units.
    assert_within_ulps("exp", actual, np.exp(x.astype(np.longdouble)), 2)


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_binary_functions(dtype):
    left, right = (grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2))
    x = np.concatenate([left, samples(dtype, 1), samples(dtype, 2)])
    y = np.concatenate([right, samples(dtype, 3), np.round(samples(dtype, 4)[::-1])])
    model = load(program_of(lambda x, y: [ops.elementwise(name, x, y) for name in BINARY], x, y))
    for (name, reference), actual in zip(BINARY.items(), model(x, y), strict=True):
        exact = reference(x.astype(np.longdouble), y.astype(np.longdouble))
        ulps = {"rem": 0, "atan2": 6, "pow": 1}.get(name, 5)
        assert_within_ulps(name, actual, exact, ulps)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@np.errstate(all="ignore")
def test_narrow_floats_convert_as_in_pytorch(name):
    narrow = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(1 << (8 * narrow.itemsize)).astype(f"uint{8 * narrow.itemsize}").view(narrow)
    exact = np.unique(codes.astype(np.float32))
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
    near_ties = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate(
        [exact, ties, *near_ties, special_values(np.float32), samples(np.float32, 5)]
    )

    program = program_of(lambda x, c: [ops.cast(x, narrow), ops.cast(c, dtypes.F32)], x, codes)
    narrowed, widened = load(program)(x, codes)
    expected = torch.from_numpy(x).to(getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)
    np.testing.assert_array_equal(widened, codes.astype(np.float32))
