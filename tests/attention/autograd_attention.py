"""Attention's gradients from PyTorch's autograd in f64, and a way to ask for Oarlock's."""

import numpy as np
import torch
from dense_attention import assert_close

import oarlock
from oarlock_dialects.dtypes import F32

RANDOM = np.random.default_rng(0)


def problem(queries, keys, depth=16, width=None, heads=(2, 1), batch=1, dtype=F32):
    """A cotangent, and the queries, keys and values."""
    width = width or depth
    shapes = [(0, queries, width), (0, queries, depth), (1, keys, depth), (1, keys, width)]
    return [RANDOM.standard_normal((batch, heads[n], *rest)).astype(dtype) for n, *rest in shapes]


def with_gradients(attend, count=3):
    """From a cotangent and the arguments to the result, and the gradients by the first few."""

    def function(cotangent, *arguments):
        first, rest = arguments[:count], arguments[count:]
        result, pull_back = oarlock.vjp(lambda *xs: attend(*xs, *rest), *first)
        return result, *pull_back(cotangent)

    return function


def scores_of(q, k):
    return q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5


def weighted(scores, v, visible=True, keep=1):
    """A query that sees nothing gives zeros."""
    visible = torch.as_tensor(visible).expand(scores.shape)
    hidden = ~visible & visible.any(-1, keepdim=True)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1) * visible * keep
    return weights @ v.repeat_interleave(scores.shape[1] // v.shape[1], 1)


def masked(visible):
    return lambda q, k, v: weighted(scores_of(q, k), v, visible)


def expected_of(dense, cotangent, *arguments):
    cotangent, *arguments = (torch.tensor(x.astype(np.float64)) for x in (cotangent, *arguments))
    result, pull_back = torch.func.vjp(dense, *arguments)
    return [x.numpy() for x in (result, *pull_back(cotangent))]


def assert_all_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)
