"""Attention in NumPy and f64, with every score stored, and a way to run Oarlock's."""

import numpy as np
from compiled import loaded

import oarlock

TARGETS = ["cpu", "simt", "simt:sm_80"]


def dense_attention(query, key, value, visible=True, bias=0.0, scale=None):
    """Heads of keys repeat in runs. A query that sees nothing gives zeros and a log-sum of -inf."""
    query, key, value = (x.astype(np.float64) for x in (query, key, value))
    key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    # A bias absorbs scores as it does in f32.
    biased = np.where(
        np.abs(bias) > 1e6, scores.astype(np.float32) + np.float32(bias), scores + bias
    )
    scores = np.where(visible, biased, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights @ value / np.maximum(total, 0.5), (peak + np.log(total))[..., 0]


def compiled(model, inputs, target="cpu", dynamic_shapes=None, **options):
    """The loaded model, and its summary."""
    artifact = oarlock.compile(model, tuple(inputs), None, dynamic_shapes, target=target, **options)
    return loaded(artifact), artifact.summary()


def assert_close(actual, expected, tolerance=1e-5):
    """A narrow result may be off by the rounding of the weights and by its own."""
    assert actual.shape == expected.shape
    tolerance = {"bfloat16": 2e-2, "float16": 3e-3}.get(actual.dtype.name, tolerance)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)
