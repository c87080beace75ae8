"""Each op's first and second derivatives against finite differences, in f64."""

import numpy as np
import pytest
from compiled import finish

from oarlock_compiler.passes.graph.check_program import CheckProgram
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_dialects import operations, ops
from oarlock_dialects.dtypes import F32, F64, I64
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ops.arithmetic import ARITHMETIC
from oarlock_dialects.ops.experts import routed_outer
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.rules import RULES
from oarlock_dialects.tensors import shape

STEP = 1e-5
M = (3, 4)
POSITIVE = (0.5, 2.0)


def indices(extents, bound):
    """With repeats."""
    counted = ops.reshape(ops.iota([int(np.prod(extents))], 0), extents)
    squares = ops.elementwise("mul", counted, counted)
    return ops.elementwise("rem", squares, ops.full(extents, bound, I64))


def masked_attention(q, k, v, bias):
    mask = ops.compare("ne", indices(shape(bias), 7), ops.full(shape(bias), 2, I64))
    return ops.attention(q, k, v, 0.7, bias=bias, mask=mask, softcap=3.0, causal=True)


def _elementwise(name):
    return lambda *xs: ops.elementwise(name, *xs)


def _scatter(kind):
    return lambda base, updates: ops.scatter(kind, base, updates, [indices([5, 4], 3), 1])


def _conv(*geometry):
    return lambda image, kernel: ops.conv(image, kernel, *geometry)


KINDS = ("sum", "prod", "max", "min")
# A function of values, and the shapes of its arguments.
CASES = {
    **{
        name: (_elementwise(name), [M] * op.operand_count)
        for name, op in ARITHMETIC.items()
        if op.takes_floats and name != "round_tf32"
    },
    "finite": (_elementwise("finite"), [M]),
    "pow of any base": (lambda x: ops.elementwise("pow", x, ops.cast(indices(M, 5), F64)), [M]),
    "select": (lambda a, b: ops.select(ops.compare("lt", a, b), a, b), [M, M]),
    "reshape": (lambda x: ops.reshape(x, [2, 6]), [M]),
    "transpose": (lambda x: ops.transpose(x, [2, 0, 1]), [(2, 3, 4)]),
    "broadcast": (lambda x: ops.broadcast(x, [2, 3, 5, 4], [1, 3]), [M]),
    "slice": (lambda x: ops.slice(x, [1, 7], [3, 3], [2, -3]), [(7, 9)]),
    "windows": (lambda x: ops.windows(x, [0, 2], [3, 2], [2, 3], [1, 2]), [(8, 2, 10)]),
    "materialize": (ops.materialize, [M]),
    "pad": (lambda x: ops.pad(x, [1, 0], [2, 1], 5.0, [0, 2]), [M]),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), [M, (3, 2)]),
    "gather of one in each line": (lambda x: ops.gather(x, [0, indices([3, 1], 4)]), [(3, 4)]),
    "gather": (lambda x: ops.gather(x, [indices([5, 4], 3), 1]), [M]),
    **{f"scatter {kind}": (_scatter(kind), [M, (5, 4)]) for kind in ("replace", *KINDS)},
    **{f"reduce {k}": (lambda x, k=k: ops.reduce(k, x, [0, 2]), [(2, 3, 2)]) for k in KINDS},
    **{f"scan {k}": (lambda x, k=k: ops.scan(k, x, 0), [(5, 2)]) for k in KINDS},
    "matmul": (ops.matmul, [(2, 3, 4), (2, 4, 5)]),
    "matmul by one matrix": (ops.matmul, [(2, 3, 4), (4, 5)]),
    "routed_matmul": (
        lambda x, stack: ops.routed_matmul(x, stack, indices([9], 5)),
        [(9, 2), (4, 2, 3)],
    ),
    "routed_outer": (lambda x, y: routed_outer(x, y, indices([9], 5), 4), [(9, 2), (9, 3)]),
    "conv": (_conv([2, 1], [1, 2], [1, 0], [2, 1]), [(2, 6, 7, 2), (3, 2, 2, 3)]),
    "conv by phases": (_conv([2, 3], [1, 1], [1, 0], [2, 1], 2), [(1, 4, 5, 2), (3, 2, 1, 2)]),
    "conv of one tap, stored by feature": (
        lambda image, kernel: ops.conv(image, ops.transpose(kernel, [2, 1, 0]), [2], [1], [0], [0]),
        [(2, 6, 3), (4, 3, 1)],
    ),
    "conv in groups": (_conv([3], [1], [0], [0], 2), [(2, 9, 4), (2, 2, 6)]),
    "conv padded beyond its reach": (_conv([2], [1], [3], [4]), [(1, 4, 2), (2, 2, 3)]),
    "softmax": (lambda x: ops.softmax(x, 0), [M]),
    "rms_norm": (lambda x: ops.rms_norm(x, [1], 0.1), [M]),
    "layer_norm": (lambda x: ops.layer_norm(x, [0, 2], 0.1), [(2, 3, 4)]),
    "rotary": (ops.rotary, [M, M, M]),
    "attention": (masked_attention, [(2, 3, 4), (2, 5, 4), (2, 5, 2), (2, 3, 5)]),
    "attention to itself": (lambda x: ops.attention(x, x, x, 0.5), [(2, 3, 4)]),
}


def derivatives(function, shapes):
    """A program from the arguments and a direction to a loss, its gradient, and that of the
    gradient's part along the direction. A sine gives even a linear op some curvature."""
    with ProgramBuilder() as builder:
        inputs = [builder.input(f"x{n}", extents, F64) for n, extents in enumerate(shapes * 2)]
        points, directions = inputs[: len(shapes)], inputs[len(shapes) :]
        variables = [ops.variable(x, number) for number, x in enumerate(points)]
        result = ops.elementwise("sin", function(*variables))
        weights = ops.elementwise("cos", ops.cast(indices(shape(result), 11), F64))
        loss = ops.elementwise("mul", result, weights)
        first = [ops.gradient([result], [weights], x) for x in variables]
        second = [ops.gradient(first, directions, x) for x in variables]
        program = finish(builder, [loss, *first, *second])
    names = {op.name for op in operations.nested_ops(program.main())}
    for step in (Differentiate(), CheckProgram()):
        step.apply(program)
    return Interpreter(program), names


def check(function, shapes, points, orders=(1, 2)):
    run, count = derivatives(function, shapes)[0], len(shapes)
    directions = [np.random.default_rng(1).standard_normal(extents) for extents in shapes]
    _, *found = run(*points, *directions)
    for number, point in enumerate(points):
        slopes, curvatures = np.zeros((2, *point.shape))
        for index in np.ndindex(point.shape):
            for sign in (1, -1):
                moved = [x.copy() for x in points]
                moved[number][index] += sign * STEP
                loss, *gradients = run(*moved, *directions)
                along = sum(np.vdot(g, d) for g, d in zip(gradients, directions, strict=False))
                slopes[index] += sign * loss.sum() / (2 * STEP)
                curvatures[index] += sign * along / (2 * STEP)
        assert np.isfinite(slopes).all(), "the points are outside the function's domain"
        np.testing.assert_allclose(found[number], slopes, rtol=1e-5, atol=1e-7)
        if 2 in orders:
            np.testing.assert_allclose(found[count + number], curvatures, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    function, shapes = CASES[name]
    random = np.random.default_rng(0)
    magnitudes = ARITHMETIC[name].magnitudes if name in ARITHMETIC else POSITIVE
    points = [random.uniform(*magnitudes, s) * random.choice([1, -1], s) for s in shapes]
    with np.errstate(invalid="ignore"):
        if name in ARITHMETIC and np.isnan(ARITHMETIC[name].reference(*points)).any():
            points = list(map(np.abs, points))
    check(function, shapes, points)


@pytest.mark.parametrize(
    ("name", "orders"), [("reduce prod", (1, 2)), ("scan prod", (1,)), ("scatter prod", (1,))]
)
def test_products_through_zeros(name, orders):
    function, shapes = CASES[name]
    random = np.random.default_rng(0)
    points = [random.uniform(*POSITIVE, s) * (random.random(s) > 0.35) for s in shapes]
    check(function, shapes, points, orders)


def test_rounding_passes_the_gradient_through():
    def rounded(x):
        return ops.cast(ops.elementwise("round_tf32", ops.cast(x, F32)), F64)

    x = np.random.default_rng(0).standard_normal(M)
    ours, plain = (derivatives(f, [M])[0](x, x)[1] for f in (rounded, ops.materialize))
    np.testing.assert_allclose(ours, plain, atol=2e-3)


# Every op that has no case above, by the reason.
WITHOUT_A_CASE = {
    "takes no floats, or gives none": "weight state size argsort threefry "
    + " ".join(name for name, op in ARITHMETIC.items() if not op.takes_floats),
    "has no slope that differences can show": "round_tf32 linear straight_through stop_gradient",
    "needs a mesh": "shard",
    "is part of attention's second derivative": "attention_gradient",
    "is made after differentiation": "grouped_matmul flash flash_gradient",
    "is refused": "amax scales quantize quantize_randomly dequantize scaled_matmul bitcast unpack "
    "custom",
}


def test_every_op_has_a_case_or_a_reason():
    covered = set().union(*(derivatives(*case[:2])[1] for case in CASES.values()))
    listed = {f"oar.{name}" for names in WITHOUT_A_CASE.values() for name in names.split()}
    assert RULES.keys() - covered == listed, "add to CASES, or to WITHOUT_A_CASE"
    with_rules = {name.removeprefix("oar.") for name in listed if RULES[name].gradient}
    assert with_rules == {"round_tf32", "linear", "straight_through", "stop_gradient", "shard"}
