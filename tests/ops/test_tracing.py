"""The tracer, against NumPy. This file must run without torch: the last test sees to that."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from backends import BACKENDS, assert_same, interpret

import oarlock as ok
from oarlock.importing.tracing import trace
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.program import input_names, output_names

every_backend = pytest.mark.parametrize("backend", BACKENDS)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def check(backend, function, *inputs, dynamic_shapes=None, more=()):
    """`function` takes its namespace first: Oarlock when traced, and NumPy for the reference."""
    run = BACKENDS[backend](trace(lambda *xs: function(ok, *xs), inputs, {}, dynamic_shapes))
    for given in (inputs, *more):
        ours, theirs = [x.copy() for x in given], [x.copy() for x in given]
        assert_same(run(*ours), function(np, *theirs))
        assert_same(ours, theirs, "inputs")


@every_backend
def test_operators(backend):
    row = normal(4)

    def function(xp, x, n):
        floats = (x + 1, 2 - x, row * x, x / row, 3 / x, -x, abs(x) ** 1.5, x @ x.T, row @ x.mT)
        whole = (n // 3, n % -3, 2 ** abs(n), n & 6, n | 1, n ^ n[0], ~n, n << 2, n >> 1)
        return floats, whole, (x < 0, x <= row, 0 > x, x >= x, n == 2, n != 2), x.astype(np.int8)  # noqa: SIM300

    check(backend, function, normal(3, 4), np.arange(-5, 6))


@every_backend
def test_indexing(backend):
    def function(xp, x, ids):
        basic = (x[1], x[-1, 2, 0], x[:, None, 1:-1], x[..., ::2], x[::-1, 3:0:-2], x[:, -9::-1])
        return basic, x[ids], x[:, [0, 2], [1, -1]], x[ids, :, ids], x[None, ..., ids], list(x[0])

    check(backend, function, normal(3, 4, 5), np.array([[2, -1], [0, 1]]))


@every_backend
def test_functions_that_numpy_has(backend):
    def function(xp, x):
        maths = [f(xp.abs(x)) for f in (xp.sqrt, xp.exp, xp.log, xp.sin, xp.cos, xp.tanh, xp.floor)]
        choices = (
            xp.maximum(x, 0),
            xp.minimum(x, x[0]),
            xp.clip(x, -1, 0.5),
            xp.where(x > 0, x, 2),
        )
        totals = (xp.sum(x), xp.prod(x, 0), x.mean((0, 2), keepdims=True), xp.var(x, 1, ddof=1))
        extremes = (xp.max(x, -1), x.min(), xp.argmax(x, 1), x.argmin(), xp.any(x > 1, 0), x.all())
        ordered = (xp.cumsum(x, 1), xp.sort(x, 0), xp.argsort(x), xp.isnan(x))
        views = (
            xp.reshape(x, (-1, 4)),
            xp.transpose(x, (1, 2, 0)),
            x.swapaxes(0, 1),
            x[:1].squeeze(),
        )
        joined = (xp.concatenate([x, x[:1]]), xp.stack([x, -x], -1), xp.pad(x[0], [(1, 0), (0, 2)]))
        made = (xp.zeros(2, np.int32), xp.ones((1, 2), bool), xp.full(2, 7), xp.arange(1, 9, 3))
        products = (
            xp.matmul(x, x[0].T),
            xp.einsum("abc,abd->cd", x, x),
            xp.broadcast_to(x[0, 0], (2, 4)),
        )
        return maths, choices, totals, extremes, ordered, views, joined, made, products

    check(backend, function, normal(2, 3, 4))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@every_backend
def test_layers(backend):
    x, scale, kernel = normal(2, 4, 3, 6), normal(6), normal(5, 4, 3, 1)

    def function(x):
        return {
            "softmax": ok.softmax(x, dim=3),
            "log_softmax": ok.log_softmax(x),
            "layer_norm": ok.layer_norm(x, scale, scale, eps=0),
            "rms_norm": ok.rms_norm(x, scale, eps=0),
            "conv": ok.conv(x, kernel, stride=(1, 2)),
            "pools": (ok.max_pool(x, (1, 2)), ok.avg_pool(x, (3, 6))),
            "attention": ok.attention(x, x[:, :2], x[:, 2:], causal=True, scale=0.5),
            "activations": (
                ok.relu(x),
                ok.silu(x),
                x * ok.sigmoid(x),
                ok.gelu(x) - x / 2 * ok.erf(x / 2**0.5),
            ),
            "aliases": ok.cat([x, x], dim=1).sum(dim=1, keepdim=True),
        }

    keys, values = x[:, :2].repeat(2, 1), x[:, 2:].repeat(2, 1)
    centred, swish = x - x.mean(-1, keepdims=True), x / (1 + np.exp(-x))
    expected = {
        "softmax": softmax(x),
        "log_softmax": np.log(softmax(x)),
        "layer_norm": centred / x.std(-1, keepdims=True) * scale + scale,
        "rms_norm": x / np.sqrt((x * x).mean(-1, keepdims=True)) * scale,
        "conv": np.einsum("bchw,fchi->bfiw", x[..., ::2], kernel),
        "pools": (x.reshape(2, 4, 3, 3, 2).max(-1), x.mean((2, 3), keepdims=True)),
        "attention": softmax(np.where(np.tri(3), x @ keys.mT / 2, -np.inf)) @ values,
        "activations": (x.clip(0), swish, swish, x / 2),
        "aliases": 2 * x.sum(1, keepdims=True),
    }
    assert_same(BACKENDS[backend](trace(function, [x], {}, None))(x), expected)


@every_backend
def test_writes_show_in_views_and_in_inputs(backend):
    def function(xp, x, ids):
        row, flat, before = x[1], x.reshape(-1), x.copy()
        x[:, ::2] = x[:, 1::2] * 2
        x.T[3] += 1
        flat[ids] = 7
        y = x * 1
        y[y < 0] = 0
        y -= row
        y[...] = y[::-1]
        return row + 0, before, y

    check(backend, function, normal(3, 4), np.array([0, -2]))


@every_backend
def test_dynamic_sizes(backend):
    def function(xp, x, odd):
        count = x.shape[0]
        mean = x.sum(0) / count if count >= 1 else None
        return (
            mean,
            x[-1] * count**-0.5,
            x[: count // 2],
            odd[1:].reshape(count, 2),
            xp.arange(count),
        )

    n = ok.Dim("n", max=50)
    more = [(normal(rows, 3), normal(2 * rows + 1)) for rows in (2, 50)]
    shapes = ({0: n}, [2 * n + 1])
    check(backend, function, normal(1, 3), normal(3), dynamic_shapes=shapes, more=more)


def test_names_weights_and_locations():
    layers = [{"weight": normal(4, 4)}]

    def network(x, extras, *, power=1):
        hidden = x @ layers[0]["weight"] @ layers[0]["weight"]
        return {"sum": hidden + extras["bias"][0], "rest": [hidden**power]}

    x, extras = normal(2, 4), {"bias": (normal(4),)}
    program = trace(network, [x], {"power": 2, "extras": extras}, {"x": {0: ok.Dim("batch")}})
    assert input_names(program.main()) == [
        "x",
        "extras.bias.0",
    ]
    assert output_names(program.main()) == ["sum", "rest.0"]
    assert list(program.weights) == ["layers.0.weight"]
    assert program.weights["layers.0.weight"] is layers[0]["weight"]
    first = next(operations.nested_ops(program.main()))
    line = network.__code__.co_firstlineno + 1
    assert Source.of(first.location) == Source("network", "matmul", __file__, line)
    assert_same(interpret(program)(x[:1], extras, power=2), network(x[:1], extras, power=2))


def test_a_local_array_is_captured_as_it_was_at_each_use():
    def function(xp, x):
        offsets = np.zeros(3, np.float32)
        first = x + offsets
        offsets[1] = 5
        return first, x + offsets

    check("interpreter", function, normal(3))


def _write_through_an_uncertain_view(x):
    x.T.reshape(-1)[0] = 1


def _add_floats_to_integers(x):
    whole = x.astype(np.int32)
    whole += 0.5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x + x.T,
            r"add in <lambda> \(test_tracing.py:\d+\): the shapes .* do not broadcast",
        ),
        (lambda x: x + normal(3, 4), "do not broadcast when n = 2"),
        (lambda x: x[1], "out of range for size n when n = 1"),
        (lambda x: x @ x, r"cannot multiply \[n, 4\] by \[n, 4\]"),
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: x.reshape(5, -1), "cannot be reshaped"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[0.5], "expected an integer"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x if x.sum() > 0 else -x, "oarlock.where"),
        (lambda x: np.asarray(x), "has no data"),
        (lambda x: x if x.shape[0] > 2 else -x, "comparing n with 2 has another outcome"),
        (lambda x: list(x), "the size n is dynamic"),
        (lambda x: x + "1", "expected a tensor or a number"),
        (lambda x: ok.softmax([1.0]), "expected a tensor, but got a list"),
        (lambda x: ok.pad(x, [(1, 1)]), "1 pair"),
        (lambda x: ok.einsum("ij->k", x), "unknown label"),
        (lambda x: x * np.ones(4, np.longdouble), r"dtype float\d+ is not supported"),
        (lambda x: {x.ndim: object()}, "holds a object"),
        (_write_through_an_uncertain_view, r"call copy\(\) first"),
        (_add_floats_to_integers, "cannot write float32 into a tensor of int32"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(CompileError, match=message):
        trace(function, [normal(3, 4)], {}, [{0: ok.Dim("n")}])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": None}, r"keys among \['x', 'y'\]"),
        ([None], "of length 2"),
        ([{2: ok.Dim("n")}, None], "keys are axes of"),
        ([{0: "n"}, None], "dynamic_shapes gives it 'n'"),
        ([{0: ok.Dim("n", max=2)}, None], "no n from 1 to 2"),
        ([{0: ok.Dim("n")}, {1: ok.Dim("n")}], "makes n 4, but an earlier axis 3"),
        ([{0: ok.Dim("n")}, {0: ok.Dim("n", max=9)}], "two ranges"),
    ],
)
def test_bad_dynamic_shapes(shapes, message):
    with pytest.raises(CompileError, match=message):
        trace(lambda x, y: x + y, [normal(3, 4)] * 2, {}, shapes)


def test_tensors_end_with_their_trace():
    kept = []
    trace(lambda x: kept.append(x), [normal(2)], {}, None)
    with pytest.raises(ok.Error, match="was made while a function was compiled"):
        kept[0] + 1
    with pytest.raises(CompileError, match="was made while a function was compiled"):
        trace(lambda x: x + kept[0], [normal(2)], {}, None)


@pytest.mark.parametrize("name", ok._FUNCTIONS)
def test_the_package_exports_every_function(name):
    module = importlib.import_module(f"oarlock.functions.{name}")
    defined = {
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") in (module.__name__, "oarlock.tensors.tensor")
        and name.islower()
        and name[0] != "_"
    }
    helpers = {"apply", "apply_all", "as_data", "as_shape", "listed"}
    assert defined - helpers == set(ok._FUNCTIONS[name])


def test_all_of_this_runs_without_torch():
    script = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    options = ["-q", "-p", "no:cacheprovider", "-k", "not without_torch and not cpu", __file__]
    run = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
