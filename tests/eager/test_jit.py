"""`oarlock.jit`: what it traces and compiles again, and that it always equals the eager call."""

import collections
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import assert_same, interpret

import oarlock as ok
from oarlock.importing.tracing import trace
from oarlock.just_in_time import dispatch
from oarlock.tensors import trees
from oarlock_dialects.interpreter import Interpreter

RANDOM = np.random.default_rng(0)
GAIN = 2.0


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture
def compiled(monkeypatch):
    """The programs that are compiled. The interpreter runs them, which saves time."""
    programs = []

    def load(program, *_):
        programs.append(program)
        program.weights = {name: data.copy() for name, data in program.weights.items()}
        return lambda *inputs: [x.copy() for x in Interpreter(program)(*inputs)]

    monkeypatch.setattr(dispatch, "load_program", load)
    return programs


def assert_as_eager(jitted, *args, **kwargs):
    args = trees.mapped(lambda x: ok.asarray(x) if isinstance(x, np.ndarray) else x, args)
    results = jitted(*args, **kwargs), jitted.__wrapped__(*args, **kwargs)
    assert_same(*trees.mapped(np.asarray, results))


def test_a_training_step_compiles_once_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Layer, traces = collections.namedtuple("Layer", "weight bias"), []

    def loss(layer, x):
        return (ok.tanh(x @ layer.weight + layer.bias) ** 2).mean()

    @ok.jit
    def step(layer, x, *, rate):
        traces.append(x)
        value, slopes = ok.value_and_grad(loss)(layer, x)
        return {
            "loss": value,
            "layer": Layer(*(p - rate * g for p, g in zip(layer, slopes, strict=True))),
        }

    layer, x = Layer(normal(3, 4), normal(4)), normal(5, 3)
    for count in range(1, 4):
        assert_as_eager(step, layer, x, rate=1 / count)
        layer = step(layer, x, rate=0.5 / count)["layer"]
    assert isinstance(layer, Layer) and isinstance(layer.bias, ok.Tensor)
    assert sum(bool(x._recording) for x in traces) == 1
    assert not list(tmp_path.iterdir())


def test_target_and_precision():
    x, weight = normal(8, 128), normal(128, 128)
    for precision, error in (("bf16", 0.01), ("int8-weights", 0.02)):
        function = ok.jit(target="cpu", precision=precision)(lambda x: x @ weight)
        for _ in range(2):
            weight[...] = normal(128, 128)
            exact = x @ weight
            assert 1e-4 < np.linalg.norm(function(x) - exact) / np.linalg.norm(exact) < error
    with pytest.raises(ok.Error, match="tpu"):
        ok.jit(ok.sin, target="tpu")


@pytest.mark.slow
def test_on_simt():
    assert_as_eager(ok.jit(lambda x, rate: ok.softmax(x * rate), target="simt"), normal(3, 4), 0.5)


def test_it_caches_by_nesting_types_and_constants(compiled):
    traces = []

    @ok.jit
    def function(xs, name="exp", negate=False):
        traces.append(name)
        return [getattr(ok, name)(-x if negate else x) for x in xs], name, None

    x = normal(3)
    calls = [([x],), ((x, x),), ([x[:2]],), ([x.astype(float)],), ([x], "sin"), ([x], "sin", True)]
    for args in calls * 2:
        results, *rest = function(*args)
        assert rest == [(*args, "exp")[1], None]
        expected = getattr(np, rest[0])(-args[0][0] if len(args) == 3 else args[0][0])
        assert_same(np.asarray(results[0]), expected)
    assert len(traces) == len(compiled) == len(calls)


def test_numbers_change_without_compiling(compiled):
    @ok.jit
    def adam_like(x, rate, step):
        assert isinstance(rate, float) and isinstance(step, int)
        size = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        return x - size * x if rate > 0 else x, x.sum() * rate, ok.asarray(rate), 2 * rate

    for step in range(1, 30):
        assert_as_eager(adam_like, normal(3).astype(np.float16), 0.1 / step, step)
    assert len(compiled) == 1
    assert_as_eager(adam_like, normal(3).astype(np.float16), -1.0, 3)
    for rate in np.linspace(0.1, 1, 5):
        assert_as_eager(adam_like, normal(3), rate, 1)
    assert len(compiled) == 3


def test_a_number_that_must_be_constant_compiles_again_and_warns(compiled):
    @ok.jit
    def function(x, scale, count):
        return ok.stack([x * math.sqrt(scale)] * count).sum(count % 2)[: count + 1]

    with pytest.warns(match="function has been compiled 10 times, now because a number") as caught:
        for count in [*range(1, 7)] * 2:
            for scale in (1.0, 2.0):
                assert_as_eager(function, normal(3), scale, count)
    assert len(compiled) == 12 and caught[0].filename == __file__


class Model:
    def __init__(self):
        self.layers = [{"weight": ok.asarray(normal(3, 3))}]
        self.bias = normal(3)

    def hidden(self, x):
        return x @ self.layers[0]["weight"].T + self.bias

    @ok.jit
    def scaled(self, x):
        return self.hidden(x) * GAIN

    @ok.jit
    def __call__(self, x):
        return self.scaled(x)


def test_what_it_captures_may_change(compiled, monkeypatch):
    model, x = Model(), ok.asarray(normal(2, 3))
    changes = (
        lambda: None,
        lambda: model.bias.fill(RANDOM.random()),
        lambda: model.layers[0]["weight"].__imul__(2),
        lambda: setattr(model, "bias", normal(3)),
        lambda: setattr(model, "layers", Model().layers),
    )
    for change in changes * 2:
        change()
        assert_same(np.asarray(model(x)), np.asarray(model.hidden(x) * 2))
    assert len(compiled) == 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same(np.asarray(model(x)), np.asarray(model.hidden(x) * 3))


def test_what_numpy_or_python_makes_of_captures_stays_current(compiled):
    array, tensor, first = normal(3), ok.ones(()), ok.ones(3)
    second, hidden = ok.stop_gradient(first), Model()
    derived = ok.jit(lambda x: x * array + np.exp(array))
    looking = ok.jit(lambda x: x * tensor if tensor.item() > 2 else x + tensor)
    sharing = ok.jit(lambda x: x * first + second + tensor)
    indirect = ok.jit(lambda x: x + getattr(hidden, "".join("bias")))
    for step in range(4):
        for function in (derived, looking, sharing, indirect):
            assert_as_eager(function, normal(3))
        array += 1
        tensor += 1
        hidden.bias += 1
        if step > 1:
            second += 1
    assert_as_eager(sharing, normal(3))


def test_writes_reach_the_arguments(compiled):
    @ok.jit
    def function(x, y):
        x[0] += y[1]

    array, tensor = np.ones((2, 2)), ok.ones((2, 2), float)
    function(array, array.copy()), function(tensor.T, array)
    assert (array.tolist(), tensor.tolist()) == ([[2, 2], [1, 1]], [[2, 1], [2, 1]])
    for shared in (array, tensor):
        with pytest.raises(ok.Error, match="shares its elements"):
            function(shared, shared.T)
    with pytest.raises(ok.Error, match="read-only"):
        function(np.asarray(tensor), array)


def test_it_is_inlined_in_a_trace_and_under_a_derivative(compiled):
    cube, x = ok.jit(lambda x: x**3), np.array(2, np.float32)
    assert ok.grad(ok.grad(cube))(x) == 12
    assert ok.grad(lambda y: ok.jit(lambda: y * y)())(x) == 4
    assert interpret(trace(lambda x: cube(x) + 1, [x], {}, None))(x) == 9
    with ThreadPoolExecutor(1) as pool:
        assert ok.grad(lambda x: pool.submit(cube, x).result())(x) == 12
    assert not compiled


def test_threads_share_one_compilation(compiled):
    function = ok.jit(lambda x, n: ok.cumsum(x) * n)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: function(np.ones(2), float(n)).tolist(), range(20))
        assert list(results) == [[n, 2 * n] for n in range(20)]
    assert len(compiled) == 1


def test_refusals(compiled):
    x, escaped = normal(3), []
    with pytest.raises(ok.Error, match=r"test_jit.py:\d+.*oarlock.cond in the place of `if`"):
        ok.jit(lambda x: x if x.sum() > 0 else -x)(x)
    with pytest.raises(ok.Error, match="the result holds a object"):
        ok.jit(lambda x: object())(x)
    with pytest.raises(ok.Error, match="cannot take a set"):
        ok.jit(ok.sin)({1})
    with pytest.raises(ok.Error, match="cannot set the seed"):
        ok.jit(lambda: ok.seed(0))()
    ok.jit(escaped.append)(x)
    assert repr(escaped[0]) == "Tensor([3], float32)"
    for use in (ok.sin, np.asarray, ok.jit(ok.sin)):
        with pytest.raises(ok.Error, match="was made while a function was compiled"):
            use(escaped[0])
