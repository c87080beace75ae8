"""The algebra of sizes against Python's integers, on seeded random expressions."""

import itertools
import operator
import random

import pytest

from oarlock_dialects import sizes
from oarlock_dialects.ranges import Dimension, Ranges

DIMENSIONS = [Dimension("m", 1, 5, 2), Dimension("n", 2, 4, 3)]
M, N, I, J = map(sizes.dimension, "mnij")  # noqa: E741
RANGES = Ranges(DIMENSIONS).with_loops({"i": N, "j": 6})
POINTS = [
    {"m": m, "n": n, "i": i, "j": j}
    for m, n, j in itertools.product(range(1, 6), range(2, 5), range(6))
    for i in range(n)
]


def random_expression(generator, depth):
    """A size, and its value at each point, worked out apart from it."""
    if depth == 0:
        if generator.random() < 0.3:
            constant = generator.randint(-7, 12)
            return constant, [constant] * len(POINTS)
        name = generator.choice("mnij")
        return sizes.dimension(name), [point[name] for point in POINTS]
    left, lefts = random_expression(generator, depth - 1)
    kind = generator.choice(
        ["add", "add", "sub", "mul", "floordiv", "floordiv", "mod", "min", "max"]
    )
    if kind in ("floordiv", "mod"):
        right = generator.choice([2, 3, 4, 6, 12, N, 2 * M, M * N, N + 1])
        rights = [eval(str(right), {}, point) for point in POINTS]
    else:
        right, rights = random_expression(generator, generator.randrange(depth))
    symbolic = {"min": sizes.minimum, "max": sizes.maximum}.get(kind) or getattr(operator, kind)
    numeric = {"min": min, "max": max}.get(kind) or getattr(operator, kind)
    return symbolic(left, right), list(map(numeric, lefts, rights))


def values_of(size):
    code = compile(str(size), "size", "eval")
    return [eval(code, {"floordiv": operator.floordiv}, point) for point in POINTS]


@pytest.mark.parametrize("seed", range(4))
def test_canonical_forms_simplifications_and_proofs_are_true(seed):
    generator = random.Random(seed)
    proofs = 0
    for _ in range(400):
        size, values = random_expression(generator, 4)
        assert values_of(size) == values, size
        assert values_of(RANGES.simplify(size)) == values, size
        assert sizes.evaluate(size, POINTS[-1]) == values[-1], size
        assert not RANGES.at_most(min(values) + 1, size), size
        assert not RANGES.at_most(size, max(values) - 1), size
        proofs += RANGES.at_most(size, max(values))
    assert proofs > 100


def test_a_slack_bounds_dimensions_together():
    past, new = sizes.dimension("past"), sizes.dimension("new")
    dimensions = [Dimension("past", 0, 99, 5), Dimension("new", 1, 100, 7)]
    ranges = Ranges(dimensions, [100 - past - new])
    assert ranges.at_most(past + new, 100) and ranges.with_loops({}).at_most(past + new, 101)
    assert not ranges.at_most(past + new, 99) and not Ranges(dimensions).at_most(past + new, 100)
    assert max(sum(corner.values()) for corner in ranges.corners(["past", "new"])) == 100


def test_a_reshape_and_its_inverse_leave_no_division():
    offset = sizes.flatten_index([I, J], [N, 6])
    assert RANGES.unflatten(offset, [N, 6]) == (I, J)
    assert RANGES.unflatten(J * N + I, [6, N]) == (J, I)
    assert sizes.flatten_index(RANGES.unflatten(offset, [2, N, 3]), [2, N, 3]) == offset


def test_claims_about_wide_ranges_are_proved_without_trying_them_all():
    ranges = Ranges([Dimension("m", 1, 2**31, 1), Dimension("n", 1, 2**31, 1)])
    assert ranges.at_most(N, M * N)
    assert ranges.at_most((N + 1) // 2, N)
    assert not ranges.at_most(N, M)


def test_overflow_is_an_error():
    with pytest.raises(OverflowError):
        N * 2**62 * 2
