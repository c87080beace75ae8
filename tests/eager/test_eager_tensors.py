"""Tensors outside a trace: conversions, writes, errors, derivatives, memory and threads."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from backends import assert_same, interpret

import oarlock as ok
from oarlock.importing.tracing import trace
from oarlock.in_process.scratch import load_contents
from oarlock.tensors import routines, trees
from oarlock_dialects.differentiation import differentiate
from oarlock_dialects.errors import CompileError

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape)


def as_arrays(tree):
    return trees.mapped(np.asarray, tree)


def test_printing():
    x = ok.asarray([[1, 2.5], [3, 4]])
    assert str(x) == "Tensor([[1. , 2.5],\n        [3. , 4. ]], dtype=float32)"
    assert repr(x[0].astype(ml_dtypes.bfloat16)) == "Tensor([1. , 2.5], dtype=bfloat16)"
    assert f"{x.sum():.2f} {x.argmax()}" == "10.50 Tensor(3, dtype=int64)"
    assert repr(ok.zeros((0, 2))) == "Tensor([], shape=(0, 2), dtype=float32)"
    assert repr(ok.arange(2000)).endswith("1999], shape=(2000,), dtype=int64)")


def test_conversions():
    x = ok.arange(6).reshape(2, 3)
    assert x.tolist() == [row.tolist() for row in x] == [[0, 1, 2], [3, 4, 5]]
    assert (len(x), x.size, x[1, 1].item(), float(x[1, 2]), bool(x[0, 0])) == (2, 6, 4, 5.0, False)
    assert "abc"[x[0, 1]] == "b" and np.arange(9)[x[1]].tolist() == [3, 4, 5]
    assert np.sum(x) == 15 and np.allclose(np.sin(x), np.sin(x.numpy()))
    for clone in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), ok.asarray(list(x))):
        clone += 1
        assert (clone - x).tolist() == [[1] * 3] * 2
    assert np.from_dlpack(x[:, ::-1]).tolist() == [[2, 1, 0], [5, 4, 3]]
    with pytest.raises(ok.Error, match=r"shape \[2, 3\] is not one number"):
        bool(x > 0)
    with pytest.raises(ok.Error, match="asarray"):
        ok.Tensor([1.0])


def test_a_tensor_shares_no_writable_memory_with_numpy():
    array = np.zeros(3, np.float32)
    results = ok.asarray(array), ok.flip(array), ok.broadcast_to(array, (1, 3))
    pull_back = ok.vjp(lambda x: x * array, np.ones(3, np.float32))[1]
    array += 1
    results[0].numpy()[:] = 1
    assert not any(x.any() for x in (*results, *pull_back(array)))
    assert not np.asarray(results[0]).flags.writeable
    array -= 2 * ok.ones(3)
    assert type(array) is np.ndarray and array.tolist() == [-1] * 3
    assert isinstance(array + results[0], ok.Tensor)


def test_writes_show_in_views():
    def function(x, ids):
        row, flat, before = x[1], x.reshape(-1), x.copy()
        x[:, ::2] = x[:, 1::2] * 2
        x.T[3] += 1
        flat[ids] = 7
        y = x * 1
        y[y < 0] = 0
        y -= row
        y[...] = y[::-1].copy()
        y[::-1] = x
        return x, row, before, y

    x, ids = normal(3, 4), np.array([0, -2])
    assert_same(as_arrays(function(ok.asarray(x), ids)), function(x, ids), exact=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, ml_dtypes.bfloat16, float])
def test_numbers_promote_and_round_as_when_compiled(dtype):
    def function(x):
        results = [(x + n, x * n, n / x, x < n, ok.where(x, x, n)) for n in (True, 300, 0.1, 1e10)]
        return results, x + ok.full((), 0.1, float), x.sum() * np.float64(0.1), np.float64(2) * x

    x = np.arange(1, 6).astype(dtype)
    expected = interpret(trace(function, [x], {}, None))(x)
    assert_same(as_arrays(function(ok.asarray(x))), expected, exact=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x.T,
        lambda x: x @ x.T.astype(np.float32),
        lambda x: x.sum(2),
        lambda x: x[x > 0],
        lambda x: x[5],
        lambda x: ok.zeros(x.sum()),
        lambda x: x.sum(1.5),
        lambda x: ok.randint(0, 300, 2, np.uint8),
        lambda x: x + {},
        lambda x: ok.softmax([1.0]),
        lambda x: x.T.reshape(-1).__iadd__(1),
        lambda x: ok.split(x, 2),
        lambda x: ok.tensordot(x, x, 1),
        lambda x: ok.cross_entropy(x, ok.arange(4)),
        lambda x: ok.kaiming_normal((3,)),
        lambda x: ok.grad(ok.sin)(x),
    ],
)
def test_refusals_are_those_of_a_trace(function):
    with pytest.raises(CompileError) as traced:
        trace(function, [normal(3, 4)], {}, None)
    with pytest.raises(ok.Error, match=r"\(test_eager_tensors.py:\d+\)") as at_once:
        function(ok.asarray(normal(3, 4)))
    assert str(at_once.value) == str(traced.value)


def test_bad_data_is_an_error():
    with pytest.raises(ok.Error, match=r"index in .*out of range"):
        ok.arange(3)[[3]]
    with pytest.raises(ok.Error, match="division by zero"):
        ok.arange(3) // 0


def test_compiling_with_tensors():
    weight, x = ok.asarray(normal(3, 3)), ok.asarray(normal(2, 3)).astype(ml_dtypes.bfloat16)

    def function(x):
        return x.astype(float) @ weight.T

    assert list(trace(ok.jit(function), [x], {}, None).weights) == ["weight"]
    model = load_contents(ok.compile(function, (x,))._contents)
    assert_same(model(x), np.asarray(function(x)))
    with pytest.raises(ok.Error, match="cannot write to a tensor that it captures"):
        ok.compile(lambda x: weight.__iadd__(1), (x,))


def test_a_derivative_may_print_and_branch():
    seen = []

    def power(x):
        result = x
        while result < 20:
            seen.append(f"{result:.0f}")
            result = result * x
        return result

    derivatives = [power]
    for _ in range(4):
        derivatives.append(ok.grad(derivatives[-1]))
    assert [float(derivative(3.0)) for derivative in derivatives[1:]] == [27, 18, 6, 0]
    assert seen == ["3", "9"] * 4


def test_derivatives_match_finite_differences_and_the_traced_ones():
    def loss(p, x):
        hidden = ok.layer_norm(ok.tanh(x @ p["w"]), p["scale"])
        hidden[0] *= hidden[1].copy()
        hidden = ok.attention(hidden, hidden, x, causal=True) + abs(ok.fft.fft(hidden))
        return ok.cross_entropy(hidden, np.array([2, 0, 1]))

    def both(p, x, direction):
        return ok.jvp(lambda p: ok.value_and_grad(loss)(p, x), (p,), (direction,))

    (p, direction), x = ({"w": normal(4, 4), "scale": normal(4)} for _ in "ab"), normal(3, 4)
    found = as_arrays(both(p, x, direction))
    ahead, behind = (
        as_arrays(ok.value_and_grad(loss)({k: p[k] + step * direction[k] for k in p}, x))
        for step in (1e-6, -1e-6)
    )
    for slope, *ends in zip(*map(trees.leaves, (found[1], ahead, behind)), strict=True):
        np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, atol=1e-7)
    program = trace(both, [p, x, direction], {}, None)
    differentiate(program.main())
    assert_same(found, interpret(program)(p, x, direction))


def test_nested_derivatives_stay_apart():
    x = ok.asarray(3.0)
    assert ok.grad(lambda x: x * ok.grad(lambda y: x + y)(x))(x) == 1
    assert ok.grad(lambda y: y * x)(x) == ok.grad(lambda x: x * ok.stop_gradient(x))(x) == 3
    assert ok.grad(lambda x: x + ok.stop_gradient(ok.sqrt(x)) + ok.floor(ok.sqrt(x)))(0.0) == 1
    with pytest.raises(ok.Error, match=r"numpy.sin .* would lose the derivative"):
        ok.grad(np.sin)(x)


def test_an_eager_pull_back_serves_later_and_in_a_trace():
    x, seed = ok.asarray(normal(3)), normal(3)
    result, pull_back = ok.vjp(lambda y: y * y * x, x)
    expected = 2 * x.numpy() ** 2 * seed
    result += 1
    x += 1
    assert_same(np.asarray(pull_back(seed)[0]), expected)
    assert_same(np.asarray(ok.jit(pull_back)(seed)[0]), expected)


def test_the_gradient_passes_straight_through_a_quantizer():
    def rounded(x):
        return ok.dequantize(*ok.quantize(x, "mxfp8"), recipe="mxfp8")

    x = normal(2, 32).astype(np.float32)
    slope = ok.grad(lambda x: (rounded(x) ** 2).sum())(x)
    assert_same(np.asarray(slope), 2 * rounded(x), exact=True)


def test_nothing_outlives_its_use():
    inner = []

    def loss(x):
        hidden = ok.exp(x * 2)
        inner.append(weakref.ref(hidden._value.data))
        return hidden[1:].sum(), hidden.mean()

    gc.disable()
    try:
        kept = ok.value_and_grad(loss, has_aux=True)(ok.ones(3))
        assert inner[0]() is None and kept
    finally:
        gc.enable()
    x = ok.ones(3) * 0.5 - 1
    before = routines._kept.cache_info().misses
    for step in range(50):
        x = x * (1 / (step + 1)) - step
    assert routines._kept.cache_info().misses == before


def test_threads_keep_apart():
    meeting = threading.Barrier(3, timeout=60)

    def function(x):
        y = x * x
        meeting.wait()
        y = y * x
        meeting.wait()
        return y

    x = np.array(2, np.float32)
    jobs = (
        lambda: interpret(trace(function, [x], {}, None))(x),
        lambda: function(ok.asarray(x)),
        lambda: ok.grad(function)(x),
    )
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda job: float(job()), jobs)) == [8, 8, 12]
