"""Derivatives through branches and loops, against finite differences of Python's own."""

import numpy as np
import pytest
from compiled import loaded
from python_control import NUMPY

import oarlock
from oarlock.importing.tracing import trace
from oarlock.verification.interpreting import interpretable
from oarlock_dialects.interpreter import Interpreter

RANDOM = np.random.default_rng(0)
X, W, DIRECTION = RANDOM.standard_normal(4), RANDOM.standard_normal((4, 4)) / 2, np.arange(4.0)
STEP = 1e-4


def branches(xp, x, w, n):
    # The side that is not taken would give NaN, and so would its derivative.
    sign = (n % 2 * 2 - 1) * (x * x + 1)
    root = xp.cond(n % 2 == 1, lambda y: xp.sqrt(y), lambda y: xp.log(-y) @ w, sign)
    a, b = xp.cond(
        n > 1,
        lambda: xp.cond(n > 2, lambda: (root * x, x), lambda: (xp.sin(root), root)),
        lambda: (x * x, xp.ones_like(x)),
    )
    return (a * b).sum()


def loops(xp, x, w, n):
    def inner(state):
        return state[0] + 1, xp.tanh(state[1] @ w)

    def outer(state):
        i, h, earlier, total = state
        # One predicate changes with the iteration, and one does not.
        h = xp.cond(i % 2 == 0, lambda: xp.sin(h) * x, lambda: h + earlier)
        h = h + xp.cond(n > 2, lambda: xp.cos(x) * h, lambda: x)
        deep = xp.while_loop(lambda s: s[0] < i, inner, (0, h), max_iterations=3)[1]
        return i + 1, deep, state[1], total + (h * h).sum()

    start = (0, x, xp.zeros_like(x), np.float64(0))
    _, h, _, total = xp.while_loop(lambda s: s[0] < n, outer, start, max_iterations=4)
    return total + (h * x).sum()


def slopes(function, x):
    steps = STEP * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + h) - function(x - h) for h in steps], x.shape) / (2 * STEP)


def derivatives(loss):
    def both(x, w, n):
        first = oarlock.grad(lambda *args: loss(oarlock, *args), (0, 1))
        second = oarlock.grad(lambda x: (first(x, w, n)[0] * DIRECTION).sum())
        return *first(x, w, n), second(x)

    return both


def assert_like_differences(model, loss):
    for n in map(np.array, [0, 1, 2, 3, 6]):

        def along(x, n=n):
            moved = (loss(NUMPY, x + sign * STEP * DIRECTION, W, n) for sign in (1, -1))
            return (next(moved) - next(moved)) / (2 * STEP)

        by_x, by_w, second = model(X, W, n)
        np.testing.assert_allclose(by_x, slopes(lambda x, n=n: loss(NUMPY, x, W, n), X), 1e-5, 1e-6)
        np.testing.assert_allclose(by_w, slopes(lambda w, n=n: loss(NUMPY, X, w, n), W), 1e-5, 1e-6)
        np.testing.assert_allclose(second, slopes(along, X), 1e-4, 1e-4)


@pytest.mark.parametrize("loss", [branches, loops])
def test_two_orders_in_the_interpreter(loss):
    program = interpretable(trace(derivatives(loss), (X, W, np.array(1)), None, None))
    assert_like_differences(Interpreter(program), loss)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (branches, "cpu"),
        pytest.param(loops, "cpu", marks=pytest.mark.slow),
        pytest.param(loops, "simt", marks=pytest.mark.slow),
    ],
)
def test_two_orders_compiled(loss, target):
    model = loaded(oarlock.compile(derivatives(loss), (X, W, np.array(1)), target=target))
    assert_like_differences(model, loss)


def test_a_derivative_inside_a_loop():
    def descend(x):
        slope = oarlock.grad(lambda y: ((y - x) ** 2).sum())
        return oarlock.while_loop(
            lambda y: oarlock.abs(slope(y)).max() > 1e-9,
            lambda y: y - slope(y) / 4,
            oarlock.zeros_like(x),
            max_iterations=60,
        )

    def both(x):
        return descend(x), oarlock.grad(lambda x: (descend(x) * DIRECTION).sum())(x)

    lowest, slope = Interpreter(interpretable(trace(both, (X,), None, None)))(X)
    np.testing.assert_allclose([lowest, slope], [X, DIRECTION], atol=1e-8)


def test_a_parameter_inside_a_loop_is_trained():
    def loss(x, n):
        def step(state):
            return state[0] + 1, oarlock.tanh(state[1] @ W)

        return oarlock.while_loop(lambda s: s[0] < n, step, (0, x), max_iterations=4)[1].sum()

    def reference(w):
        return np.tanh(np.tanh(X @ w) @ w).sum()

    model = loaded(oarlock.compile(loss, (X, np.array(2)), optimizer=oarlock.optim.SGD(lr=0.125)))
    losses = [model(X, np.array(2)) for _ in range(2)]
    expected = [reference(W), reference(W - 0.125 * slopes(reference, W))]
    np.testing.assert_allclose(losses, expected, rtol=1e-6)
