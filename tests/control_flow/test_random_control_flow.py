"""Random nests of branches and loops that update state, against the same recipe run in Python."""

import random

import numpy as np
import pytest
from compiled import load
from lazy_device import lazy as lazy
from picky_backend import picky

from oarlock_compiler.driver import pipeline
from oarlock_dialects import control_flow, dtypes, ops
from oarlock_dialects.formulas import Term
from oarlock_dialects.program import ProgramBuilder
from oarlock_runtime import Error

SIDE, STATES, DEPTH = 5, 3, 3
# A new value for each state, and a result.
VALUES = STATES + 1
MODULUS = 1009


class Python:
    """Integers, so that any wrong read shows exactly."""

    def mix(self, a, b, salt):
        return (a * 3 + b + salt) % MODULUS

    def turn(self, a):
        return a.T

    def shuffle(self, a, index):
        return a[np.full(SIDE, index)]

    def put(self, a, b):
        changed = a.copy()
        changed[1] = b[0]
        return changed

    def is_odd(self, a):
        return a.sum() % 2 == 1

    def cond(self, predicate, on_true, on_false):
        return (on_true if predicate else on_false)()

    def loop(self, a, body, start):
        for _ in range(a.sum() % 3):
            start = body(start)
        return start


class Built:
    def mix(self, a, b, salt):
        return (Term(a) * 3 + Term(b) + salt).apply("rem", MODULUS).value

    def turn(self, a):
        return ops.transpose(a, [1, 0])

    def shuffle(self, a, index):
        return ops.gather(a, [ops.broadcast(index, [SIDE, SIDE], []), 1])

    def put(self, a, b):
        row = ops.reshape(ops.slice(b, [0, 0], [1, SIDE]), [SIDE])
        return ops.scatter("replace", a, row, [ops.full([SIDE], 1, dtypes.I64), 0])

    def is_odd(self, a):
        return (Term(a).sum([0, 1]).apply("rem", 2) > 0).value

    cond = staticmethod(control_flow.cond)

    def loop(self, a, body, start):
        return control_flow.while_loop(
            lambda x: (Term(x[0]) > 0).value,
            lambda x: [(Term(x[0]) - 1).value, *body(x[1:])],
            [Term(a).sum([0, 1]).apply("rem", 3).value, *start],
        )[1:]


def follow(how, seed, known, index, count, depth):
    """Some of the values that a few random steps make of the known ones."""
    choose, known = random.Random(seed), list(known)
    for _ in range(choose.randint(1, 4)):
        a, b = choose.choice(known[-4:]), choose.choice(known)
        first, second, width = choose.random(), choose.random(), choose.randint(1, 3)

        def inner(seed, more=(), known=tuple(known), width=width):
            return follow(how, seed, [*known, *more], index, width, depth - 1)

        match choose.choice(
            ["mix", "mix", "turn", "shuffle", "put", *["cond", "loop"] * min(depth, 2)]
        ):
            case "mix":
                known.append(how.mix(a, b, choose.randrange(MODULUS)))
            case "turn":
                known.append(how.mix(how.turn(a), b, 1))
            case "shuffle":
                known.append(how.shuffle(a, index))
            case "put":
                known.append(how.put(a, b))
            case "cond":
                known += how.cond(
                    how.is_odd(b), lambda s=first: inner(s), lambda s=second: inner(s)
                )
            case "loop":
                start = choose.choices(known, k=width)
                known += how.loop(b, lambda x, s=first: inner(s, x), start)
    return [choose.choice(known[-5:]) for _ in range(count)]


@pytest.mark.parametrize(
    ("seed", "target"),
    [
        *((seed, "cpu") for seed in range(3)),
        *(pytest.param(seed, "cpu", marks=pytest.mark.slow) for seed in range(3, 60)),
        *(pytest.param(seed, "simt", marks=pytest.mark.slow) for seed in range(4)),
    ],
)
def test_a_random_program(seed, target):
    check(seed, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:.*on the CPU")
def test_a_random_program_that_partly_falls_back(seed):
    with picky([["compare"], ["mul", "scatter"]][seed % 2], on_gpu=True) as target:
        check(seed, target)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_a_random_program_on_a_plug_in_that_defers_its_work(seed, lazy):
    def load_lazily(program, target):
        return lazy.load(pipeline.compile_program(program, target))

    with picky(["reduce"][: seed % 2]) as target:
        check(seed, target, load_lazily)


def check(seed, target, load=load):
    data = np.random.default_rng(seed)
    states = list(data.integers(0, MODULUS, (STATES, SIDE, SIDE)))
    with ProgramBuilder() as builder:
        x, index = builder.input("x", [SIDE, SIDE], dtypes.I64), builder.input("i", [], dtypes.I64)
        old = [builder.state(f"s{n}", start) for n, start in enumerate(states)]
        *new, result = follow(Built(), seed, [x, *old], index, VALUES, DEPTH)
        for state, value in zip(old, new, strict=True):
            ops.update(state, value)
        # It depends on each state, and leaves them free to be overwritten.
        seen = ops.concat([Term(state).sum([0]).value for state in old], 0)
        program = builder.finish({"result": result, "seen": seen})
    model = load(program, target)

    for call in range(12):
        x, index = data.integers(0, MODULUS, (SIDE, SIDE)), np.array(call % (SIDE + 1))
        try:
            actual = model(x, index)
        except Error:
            with pytest.raises(IndexError):
                follow(Python(), seed, [x, *states], index, VALUES, DEPTH)
            continue
        np.testing.assert_array_equal(actual[1], np.concatenate([s.sum(0) for s in states]))
        # What no result needs is not computed, so a bad index may have gone unnoticed.
        *states, expected = follow(Python(), seed, [x, *states], index % SIDE, VALUES, DEPTH)
        np.testing.assert_array_equal(actual[0], expected)
