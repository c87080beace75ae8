"""Every public function, eager and compiled, against NumPy or PyTorch."""

import math
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import BACKENDS, assert_same

import oarlock as ok
from oarlock.importing.tracing import trace
from oarlock.tensors import trees

RANDOM = np.random.default_rng(0)
every_way = pytest.mark.parametrize(
    "way", ["eager", "interpreter", pytest.param("cpu", marks=pytest.mark.slow)]
)


def run(way, function, *inputs):
    if way == "eager":
        return trees.mapped(np.asarray, function(*map(ok.asarray, inputs)))
    return BACKENDS[way](trace(function, inputs, {}, None))(*inputs)


def check(way, function, *inputs):
    assert_same(run(way, lambda *xs: function(ok, *xs), *inputs), function(np, *inputs))


@every_way
def test_elementwise(way):
    unary = (
        "abs sign floor ceil round square isnan isinf isfinite logical_not sqrt exp expm1 log "
        "log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh real imag conj angle"
    )
    binary = "power arctan2 maximum minimum logical_and logical_or"

    def function(xp, x, y):
        found = {name: getattr(xp, name)(x) for name in unary.split()}
        found |= {name: getattr(xp, name)(x, y) for name in binary.split()}
        return found, xp.clip(y, -1, 0.5), xp.where(y > 0, x, 2), xp.round(y * 4), xp.sign(y)

    check(way, function, RANDOM.uniform(0.1, 0.9, (2, 5)), RANDOM.standard_normal(5))


@every_way
def test_creation_and_reductions(way):
    def function(xp, x):
        made = (
            *(xp.zeros_like(x), xp.ones_like(x, int), xp.full_like(x, 2), xp.array([[1], [2]])),
            *(xp.linspace(-1, 2, 7, dtype=float), xp.linspace(0, 1, 4, False, dtype=float)),
            *(xp.eye(2, dtype=int), xp.eye(2, 3, dtype=float), xp.tril(x), xp.triu(x, 1)),
            *(
                *xp.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0]),
                *xp.meshgrid(x[0, 0], x[1, 0], indexing="ij"),
            ),
        )
        spread = xp.std(x), x.std(1, ddof=1), x.var((0, 2), keepdims=True), xp.max(x, 1), x.argmin()
        running = xp.cumsum(x), xp.cumprod(x, 1), xp.diff(x), xp.diff(x, 2, 1), xp.diff(x > 0)
        return made, spread, running, xp.sort(x, 0), xp.argsort(x)

    check(way, function, RANDOM.standard_normal((2, 3, 4)))


@every_way
def test_shapes(way):
    def function(xp, x, ids):
        ranks = x[0, 0, 0], x[0, 0], x[0], x
        return (
            (xp.atleast_1d(*ranks), xp.atleast_2d(*ranks), xp.atleast_3d(*ranks), xp.atleast_2d(3)),
            (xp.squeeze(x[:1]), xp.expand_dims(x, -1), xp.expand_dims(x, (3, 0)), x.flatten()),
            (xp.moveaxis(x, 0, -1), xp.swapaxes(x, 0, 2), x.transpose(1, 0, 2), xp.transpose(x)),
            (
                xp.flip(x),
                xp.flip(x, (0, 2)),
                xp.roll(x, 5),
                xp.roll(x, -1, 1),
                xp.roll(x, 1, (0, 2)),
            ),
            (xp.tile(x, 2), xp.tile(x[0, 0], (2, 2)), xp.repeat(x, 2), xp.repeat(x, 3, 1)),
            (xp.split(x, 2, -1), xp.split(x, [1, 1, 9], 1), xp.diagonal(x, 1, 1, 2)),
            [xp.pad(x[0], (1, 2), mode) for mode in ("constant", "reflect", "edge", "wrap")],
            (xp.pad(x, 1, constant_values=3), xp.take(x, ids), xp.take(x, [-1, 0], 1)),
            xp.take_along_axis(x, ids[None, None], 2),
        )

    check(way, function, RANDOM.standard_normal((2, 3, 4)), np.array([3, -1, 0]))


@every_way
def test_products(way):
    def function(xp, x, square, v):
        dots = [xp.tensordot(x, x.T, n) for n in (0, 1)], xp.tensordot(x, x[0]), xp.outer(x, v)
        pairs = xp.tensordot(x, x, ([2, 0], [-1, 0])), xp.tensordot(x, square, (2, 0))
        plain = xp.dot(x, v), xp.dot(v, v), xp.dot(x, x.mT), xp.dot(x, v[0])
        equations = {
            "ii": [square],
            "ii->i": [square],
            "Ba": [square],
            "...j,jk->k...": [x, square],
            "a...c,c": [x, v],
            "...i,...i->...": [x, x[:1, :1]],
            "ij,jj,j,bkj->bik": [x[0], square, v, x],
            "i,j,->ij": [v, v, v[0]],
            "iji->j": [x[:, :, :2]],
            "ab c, c d -> ": [x, square],
        }
        return dots, pairs, plain, {key: xp.einsum(key, *xs) for key, xs in equations.items()}

    check(way, function, *(RANDOM.standard_normal(shape) for shape in ((2, 3, 4), (4, 4), 4)))


@every_way
def test_what_only_pytorch_has(way):
    x, labels = RANDOM.standard_normal((3, 4, 2)), np.array([[0, 3], [-100, 1], [2, 2]])

    def function(top, layers, x, labels, **classes):
        names = "relu", "sigmoid", "silu", "softplus", "gelu", "elu", "leaky_relu"
        losses = [
            layers.cross_entropy(x, target, reduction=reduction, **classes)
            for target in (labels, layers.softmax(x * x, dim=1))
            for reduction in ("mean", "sum", "none")
        ]
        aliased = (
            *(top.logsumexp(x, dim=1, keepdim=True), top.std(x, dim=0, correction=1)),
            *(top.flip(x, dims=[0]), top.roll(x, shifts=1, dims=1), top.cat([x, x], dim=2)),
            top.tensordot(x, x, dims=([0], [0])),
        )
        others = top.rsqrt(x * x), top.erf(x), layers.one_hot(labels[0], 5)
        return [getattr(layers, name)(x) for name in names], losses, aliased, others

    expected = function(torch, F, torch.tensor(x), torch.tensor(labels))
    actual = run(way, lambda *xs: function(ok, ok, *xs, dim=1), x, labels)
    assert_same(actual, trees.mapped(np.asarray, expected))


def distance(first, second):
    """Kolmogorov and Smirnov's, between two samples."""
    first, second = (np.sort(np.asarray(sample), None) for sample in (first, second))
    points = np.concatenate([first, second])
    shares = (np.searchsorted(sample, points, "right") / sample.size for sample in (first, second))
    return np.abs(next(shares) - next(shares)).max()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("xavier_uniform", {}),
        ("xavier_normal", {"gain": 3.0}),
        ("kaiming_uniform", {"a": math.sqrt(5)}),
        ("kaiming_normal", {}),
        ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("trunc_normal", {}),
        ("trunc_normal", {"mean": 1.0, "std": 0.5, "a": 1.5, "b": 4.0}),
    ],
)
def test_initializers_have_pytorchs_distributions(name, settings):
    ok.seed(0), torch.manual_seed(0)
    ours = getattr(ok, name)((200, 50, 2, 3), **settings)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(ours.shape), **settings)
    assert ours.dtype == np.float32
    # Equal distributions go beyond this once in a thousand seeds.
    assert distance(ours, theirs) < 1.95 * math.sqrt(2 / ours.size)
    assert float(ours.std()) == pytest.approx(theirs.std().item(), rel=0.015)


def test_random_tensors():
    ok.seed(1)
    like, limit = np.empty((300, 200)), 1.95 * math.sqrt(2 / 60000)
    assert ok.randn_like(like).dtype == ok.rand_like(like).dtype == np.float64
    assert distance(ok.rand(300, 200), RANDOM.random(60000)) < limit
    assert distance(ok.randn((300, 200)), RANDOM.standard_normal(60000)) < limit
    assert distance(ok.randint(-2, 5, 60000), RANDOM.integers(-2, 5, 60000)) < limit
    assert abs((ok.randn_like(like) * ok.randn_like(like)).mean()) < 0.015
    dropped, gradient = ok.vjp(lambda x: ok.dropout(x, 0.2), ok.ones(60000))
    assert distance(dropped, 1.25 * (RANDOM.random(60000) > 0.2)) < limit
    assert (gradient(1)[0] == dropped).all() and (
        ok.dropout(dropped, training=False) == dropped
    ).all()


def test_a_seed_repeats_the_draws_eager_or_jitted_whatever_other_threads_do():
    def draws():
        return ok.rand(4), ok.dropout(ok.ones(30)), ok.randint(0, 99, 4)

    def twice(function):
        ok.seed(7)
        first = function()
        other = threading.Thread(target=lambda: (ok.seed(0), ok.rand()))
        other.start(), other.join()
        return trees.mapped(ok.Tensor.tolist, (first, function()))

    first, second = twice(draws)
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert twice(ok.jit(draws)) == twice(draws) == (first, second)


def test_dlpack_with_pytorch():
    x = ok.asarray(torch.arange(6.0).reshape(2, 3).T)
    for dtype in ("float32", "bfloat16", "float8_e4m3fn"):
        theirs = torch.from_dlpack(x.astype(dtype)[::-1])
        assert theirs.dtype == getattr(torch, dtype)
        assert theirs.float().tolist() == [[2, 5], [1, 4], [0, 3]]
