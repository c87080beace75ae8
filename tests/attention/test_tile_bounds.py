"""Random masks and biases: every element must lie within the bounds of its tile."""

import numpy as np
import pytest

from oarlock_compiler.passes.kernels.tile_bounds import TileBounds
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BOOL, F32, I64
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import dtype

SHAPE, I8 = (2, 150, 150), np.dtype(np.int8)


class Expressions:
    def __init__(self, builder, seed):
        self._builder, self._random = builder, np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def leaf(self, kind):
        """Runs of equal values, so that bounds are tight enough to be wrong."""
        axis = self.pick(1, 2)
        if kind == I64 and self._random.random() < 0.5:
            return ops.broadcast(ops.iota([150], 0), SHAPE, [axis])
        extremes = {
            F32: [np.nan, np.inf, -np.inf, -0.5],
            I8: [-128, 127, 70],
            I64: [-(2**63), 2**62],
        }
        values = np.array([0, 1, 2, -3, 0, 1, *extremes.get(kind, [])]).astype(kind)
        runs = self._random.choice(values, (2, 5)).repeat(self.pick(32, 64, 70), 1)[:, :150]
        return ops.broadcast(self._builder.constant(runs), SHAPE, [0, axis])

    def of(self, kind, depth):
        if depth == 0:
            return self.leaf(kind)

        def inner(element=kind):
            return self.of(element, self._random.integers(depth))

        other = self.pick(F32, I64, I8)
        binary = ("and", "or", "xor") if kind == BOOL else ("add", "sub", "mul", "min", "max")
        builds = [
            lambda: ops.elementwise(self.pick(*binary), inner(), inner()),
            lambda: ops.elementwise("not" if kind == BOOL else self.pick("neg", "abs"), inner()),
            lambda: ops.select(inner(BOOL), inner(), inner()),
            lambda: ops.cast(inner(self.pick(BOOL, other)), kind),
            lambda: ops.transpose(inner(), [0, 2, 1]),
            lambda: ops.reshape(
                ops.reshape(inner(), self.pick([300, 150], [2, 1, 150, 150])), SHAPE
            ),
        ]
        predicate = self.pick("eq", "ne", "lt", "le", "gt", "ge")
        builds += [lambda: ops.compare(predicate, inner(other), inner(other))] * 4 * (kind == BOOL)
        return self.pick(*builds)()


@pytest.mark.parametrize("first_seed", range(0, 240, 60))
def test_bounds_hold_every_element(first_seed):
    decided = 0
    for seed in range(first_seed, first_seed + 60):
        with ProgramBuilder() as builder:
            value = Expressions(builder, seed).of((BOOL, F32, I8)[seed % 3], 4)
            low, high = TileBounds().of(value, frozenset((1, 2)))
            assert dtype(low) == dtype(high) == dtype(value)
            program = builder.finish({"value": value, "low": low, "high": high})
        actual, *bounds = Interpreter(program)()
        low, high = (bound.repeat(64, 1).repeat(64, 2)[:, :150, :150] for bound in bounds)
        assert not ((actual < low) | (actual > high)).any(), seed
        # A tile whose value is said to be known holds no NaN either.
        assert (actual == low)[low == high].all(), seed
        decided += (low == high).any()
    assert decided > 20
