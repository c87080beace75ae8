"""Compiled branches and loops, against Python's own on NumPy arrays."""

import numpy as np
import pytest
from compiled import loaded
from picky_backend import picky
from python_control import NUMPY

import oarlock
from oarlock.importing.tracing import trace
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import output_names

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((8, 8), np.float32) / 3
TABLE = np.arange(10, dtype=np.float32)
ROWS = ({0: oarlock.Dim("rows", min=1, max=64)}, None)


def everything(xp, x, n):
    """Many cases in one program, since compiling takes longer than running."""
    results = {}
    first, rest = xp.cond(
        n > 1,
        lambda y: (xp.tanh(y @ WEIGHT), {"a": y.sum(), "b": x}),
        lambda y: (x, {"b": xp.sin(y), "a": xp.asarray(np.float32(2))}),
        x * 2,
    )
    results |= {"first": first, **rest}

    results["nested"] = xp.cond(
        n % 2 == 0,
        lambda: xp.cond(n > 2, lambda: x + 1, lambda: x - 1),
        lambda: xp.cond(x.sum() > 0, lambda: x, lambda: -x) * 3,
    )

    # The variables change places, and one never changes.
    def rotate(state):
        count, a, b, c, fixed = state
        return count + 1, b, c, a + fixed, fixed

    _, *turned, _ = xp.while_loop(lambda s: s[0] < n, rotate, (0, x, x * 2, x * 3, x[0]))
    results |= dict(zip("pqr", turned, strict=True))

    def collatz(state):
        value = state["value"]
        value = xp.cond(value % 2 == 0, lambda: value // 2, lambda: 3 * value + 1)
        return {"value": value, "steps": state["steps"] + 1}

    start = {"steps": 0, "value": n + 1}
    results["steps"] = xp.while_loop(lambda s: s["value"] != 1, collatz, start)["steps"]
    results["cut"] = xp.while_loop(lambda s: s["value"] != 1, collatz, start, max_iterations=3)[
        "value"
    ]

    def outer(state):
        i, y = state
        inner = xp.while_loop(
            lambda s: s[0] <= i, lambda s: (s[0] + 1, xp.tanh(s[1] @ WEIGHT + y)), (0, x)
        )
        return i + 1, xp.cond(n > 2, lambda: inner[1] + xp.cos(x), lambda: inner[1].T.T)

    results["twice"] = xp.while_loop(lambda s: s[0] < n, outer, (0, x))[1]

    def fill(state):
        i, squares = state
        squares[i] = i * i
        return i + 1, squares

    results["squares"] = xp.while_loop(lambda s: s[0] < n, fill, (0, xp.zeros(6, np.int64)))[1]

    # The predicate is a variable that the same iteration overwrites.
    def lagging(state):
        i, _, next_time = state
        return i + 1, next_time, i < n

    results["lag"] = xp.while_loop(lambda s: s[1], lagging, (0, n >= 0, n > 0))[0]
    return results


def calls():
    for rows, n in [(3, 0), (1, 1), (17, 2), (3, 3), (40, 4), (3, 0)]:
        yield RANDOM.standard_normal((rows, 8), np.float32), np.array(n)


def assert_like_python(model):
    for x, n in calls():
        actual = model(x, n)
        for name, expected in everything(NUMPY, x, n).items():
            np.testing.assert_allclose(np.asarray(actual[name]), expected, atol=2e-5, err_msg=name)


def traced(x, n):
    return everything(oarlock, x, n)


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_a_compiled_program_takes_pythons_path(target):
    assert_like_python(loaded(oarlock.compile(traced, next(calls()), None, ROWS, target=target)))


def test_the_interpreter_does():
    interpreter = Interpreter(trace(traced, next(calls()), None, ROWS))
    names = output_names(interpreter.program.main())
    assert_like_python(lambda x, n: dict(zip(names, interpreter(x, n), strict=True)))


@pytest.mark.slow
def test_eager_tensors_do():
    assert_like_python(lambda x, n: traced(oarlock.asarray(x), oarlock.asarray(n)))


@pytest.mark.slow
def test_a_program_that_partly_falls_back_does():
    with picky(["tanh", "sin", "compare"], on_gpu=True) as target, pytest.warns(match="on the CPU"):
        assert_like_python(
            loaded(oarlock.compile(traced, next(calls()), None, ROWS, target=target))
        )


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_only_what_runs_can_fail(target):
    def guarded(x, i):
        table, rows = oarlock.asarray(TABLE), oarlock.asarray(x.shape[0])
        return (
            oarlock.cond(i < 10, lambda: table[i], lambda: -1.0),
            oarlock.cond(i != 12, lambda: 100 // (i - 12), lambda: 0),
            # Neither the table nor the positions are data.
            oarlock.cond(rows <= 10, lambda: table[oarlock.arange(x.shape[0])] + x, lambda: x),
            oarlock.while_loop(lambda y: y < 3 - i, lambda y: y + table[i], 0.0, max_iterations=4),
        )

    model = loaded(
        oarlock.compile(guarded, (np.ones(3, np.float32), np.array(0)), None, ROWS, target=target)
    )
    for rows, i, expected in [(3, 2, (2, -10, TABLE[:3] + 1, 2)), (11, 12, (-1, 0, 1, 0))]:
        for actual, wanted in zip(
            model(np.ones(rows, np.float32), np.array(i)), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, wanted)
    with pytest.raises(oarlock.Error, match="index -11 is out of range for size 10"):
        model(np.ones(3, np.float32), np.array(-11))


def test_each_iteration_draws_its_own_numbers():
    def draws(n):
        def step(state):
            i, rows = state
            rows[i] = oarlock.rand((4,))
            return i + 1, rows

        return oarlock.while_loop(lambda s: s[0] < n, step, (0, oarlock.zeros((3, 4))))[1]

    call = Interpreter(trace(draws, (np.array(3),), None, None))
    assert len(np.unique([call(np.array(3)), call(np.array(3))])) == 24


def test_complex_numbers_pass_through():
    def power(z, n):
        turned = oarlock.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * z), (0, z))[1]
        return oarlock.cond(n > 1, lambda: turned, lambda: z)

    z = np.array([1 + 2j, -1j], np.complex64)
    (actual,) = Interpreter(trace(power, (z, np.array(3)), None, None))(z, np.array(3))
    np.testing.assert_allclose(actual, z**4)


def write_outside(x):
    def branch():
        x[0] = 1
        return x

    return oarlock.cond(x[0] > 0, branch, lambda: x)


def leak(x):
    kept = []
    oarlock.cond(x[0] > 0, lambda: kept.append(x + 1) or kept[0], lambda: x)
    return kept[0]


def unbounded_derivative(x):
    return oarlock.grad(lambda y: oarlock.while_loop(lambda z: z < 9, lambda z: z * 2, y))(x[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "oarlock.cond in the place of `if`"),
        (lambda x: oarlock.cond(x > 0, lambda: x, lambda: x), r"is bool \[3\]; reduce it with any"),
        (lambda x: oarlock.cond(x[0], lambda: x, lambda: x), "is float32; compare it"),
        (lambda x: oarlock.cond(None, lambda: x, lambda: x), "one bool, but is a NoneType"),
        (lambda x: oarlock.cond(x[0] > 0, lambda: x, lambda: "x"), "holds a str"),
        (
            lambda x: oarlock.cond(x[0] > 0, lambda: {"y": [x]}, lambda: {"y": [x[1:]]}),
            r"at \['y'\]\[0\], false_fn's result is float32 \[2\], but true_fn's is float32 \[3\]",
        ),
        (lambda x: oarlock.cond(x[0] > 0, lambda: (x, x), lambda: x), "nest them alike"),
        (
            lambda x: oarlock.while_loop(lambda y: y < 3, lambda y: y + x[0], 0),
            r"body_fn's result is float32 \[\], but init is int64 \[\]; convert one with astype",
        ),
        (
            lambda x: oarlock.while_loop(lambda y: y < 3, lambda y: y, 0, max_iterations=-1),
            "max_iterations must be a whole number from 0, not -1",
        ),
        (write_outside, "cannot write to a tensor from outside it"),
        (leak, "add .* is inside a branch or a loop, but its result is used outside"),
        (unbounded_derivative, "while_loop .* give while_loop max_iterations"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(function, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(function, (np.ones(3, np.float32),))
