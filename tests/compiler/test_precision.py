"""`precision=`, against NumPy with the roundings written out."""

import numpy as np
import pytest

import oarlock
from oarlock_dialects.dtypes import BF16, F16, F32

RANDOM = np.random.default_rng(0)
TARGETS = ["cpu", "simt", "simt:sm_80"]


def run(function, inputs, target, precision, folder):
    artifact = oarlock.compile(function, inputs, target=target, precision=precision)
    artifact.save(folder / "model.oar")
    return oarlock.load(folder / "model.oar")(*inputs), artifact.summary()


def to_tf32(x):
    """To 11 significant bits, with ties away from zero."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, fraction)), exponent - 11)


@pytest.mark.parametrize("target", TARGETS)
def test_tf32_rounds_each_factor_exactly_and_nothing_else(target, tmp_path):
    x = RANDOM.standard_normal((40, 32), F32)
    ties = 1 + 2.0**-11 * np.arange(8)
    x[0, :16] = [*ties, *-ties]
    x[1, 0], x[2, 0] = np.inf, np.nan
    # One product in each sum leaves the order of summing no say.
    scales = np.diag(RANDOM.standard_normal(32, F32))

    (product, rest), _ = run(lambda x: (x @ scales, x * x), (x,), target, "tf32", tmp_path)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(product, (to_tf32(x) @ to_tf32(scales)).astype(F32))
    np.testing.assert_array_equal(rest, x * x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("precision", "narrow"), [("bf16", BF16), ("f16", F16)])
def test_factors_are_narrow_and_all_else_is_wide(precision, narrow, target, tmp_path):
    x, weight = RANDOM.standard_normal((9, 2048), F32), RANDOM.standard_normal((2048, 56), F32) / 32

    def model(x):
        return oarlock.softmax(x @ weight), (x @ weight) * 1e6

    (shares, large), summary = run(model, (x,), target, precision, tmp_path)
    sums = x.astype(narrow).astype(np.float64) @ weight.astype(narrow).astype(np.float64)
    assert (shares.dtype, summary["precision"]) == (F32, precision)
    assert summary["weight_bytes"] == pytest.approx(weight.size * 2, rel=0.25)
    np.testing.assert_allclose(large, sums * 1e6, atol=20)
    np.testing.assert_allclose(shares, np.exp(sums) / np.exp(sums).sum(1, keepdims=True), rtol=3e-5)


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_f32_widens_a_narrow_model_but_not_its_inputs(target, tmp_path):
    x = RANDOM.standard_normal(100).astype(BF16)
    result, _ = run(lambda x: (x + 256) - 256, (x,), target, "f32", tmp_path)
    np.testing.assert_array_equal(result, ((x.astype(F32) + 256) - 256).astype(BF16))
