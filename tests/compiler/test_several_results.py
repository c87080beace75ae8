"""Which work shares a kernel that stores several results, and that it computes the right ones."""

import numpy as np
import pytest
from compiled import assert_matches_interpreter, finish, program_of

from oarlock_compiler.passes.kernels.decompose import Decompose
from oarlock_compiler.passes.kernels.form_kernels import FormKernels
from oarlock_dialects import dtypes, operations, ops
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops.slices import reverse
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import shape

WIDTH = 20


def moments(p, g, m, _):
    new = Term(m) * 0.9 + Term(g)
    return [(Term(p) - new).value, new.where(Term(g) > 0, Term(m)).value, (Term(g) * Term(g)).value]


def activation_and_argument(x, y, _, w):
    argument = Term(ops.matmul(x, w)) + Term(y)
    return [argument.value, argument.apply("tanh").value]


def equal_results(x, *_):
    return [(Term(v) + 1).value for v in (x, ops.reshape(x, [3 * shape(x)[1], WIDTH]))]


def other_dtypes(x, y, *_):
    total = Term(x) + Term(y)
    return [total.cast(dtypes.F64).value, (total > 0).value, (Term(x) * Term(y)).value]


def read_out_of_step(x, *_):
    first = (Term(x) * 2).value
    return [first, ops.elementwise("add", x, reverse(first, [2]))]


def around_a_reduction(x, *_):
    first = Term(x).apply("exp")
    return [first.value, (Term(x) - first.sum([1]).spread(first, [1])).value]


def norm_and_statistic(x, y, *_):
    mean = Term(x).mean([2]).spread(Term(x), [2])
    return [(Term(x) - mean).value, (Term(y) * mean).sum([0, 1]).value]


def steps_needed_again(x, _, __, w):
    curve = (Term(x) * 0.5).apply("tanh") + 1
    return [(curve * Term(ops.matmul((Term(x) * curve).value, w))).value]


def positions_needed_often(x, *_):
    position = Term(ops.iota(shape(x), 1)).cast(dtypes.F32)
    return [((Term(x) + n) * position).sum([1]).value for n in range(7)]


# The number of results of each launch.
CASES = {
    moments: [3],
    activation_and_argument: [2],
    equal_results: [2],
    other_dtypes: [3],
    read_out_of_step: [1, 1],
    around_a_reduction: [1, 1, 1],
    norm_and_statistic: [2, 1],
    steps_needed_again: [1, 1],
    positions_needed_often: [1] * 7,
}


def build(functions):
    with ProgramBuilder() as builder:
        shapes = [[3, builder.dimension("rows", 0, 100, 9), WIDTH]] * 3 + [[WIDTH, WIDTH]]
        outputs = []
        for function in functions:
            named = enumerate(shapes)
            inputs = [builder.input(f"{function.__name__}{n}", s, dtypes.F32) for n, s in named]
            outputs += function(*inputs)
        return finish(builder, outputs)


def results_of_launches(function, several_results):
    program = build([function])
    for step in (Decompose(), FormKernels(several_results)):
        step.apply(program)
    body = operations.ops_in(operations.body(program.main()))
    return [len(op.results) for op in body if op.name == "oar.launch"]


@pytest.mark.parametrize("function", CASES)
def test_launches(function):
    assert results_of_launches(function, 1) == CASES[function]
    assert set(results_of_launches(function, 0)) == {1}


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_values(target):
    random = np.random.default_rng(0)
    calls = [
        [random.standard_normal(s, np.float32) for s in shapes * len(CASES)]
        for shapes in ([(3, rows, WIDTH)] * 3 + [(WIDTH, WIDTH)] for rows in (0, 1, 37))
    ]
    assert_matches_interpreter(build(CASES), calls, target)


def test_on_tensor_cores_with_a_split_sum():
    def layer(x, w):
        argument = Term(ops.matmul(x, w, wide=True))
        squares = (Term(x).wide() * Term(x).wide()).sum([0, 1])
        return [argument.value, argument.apply("abs").cast(dtypes.BF16).value, squares.value]

    random = np.random.default_rng(0)
    inputs = [random.standard_normal(s).astype(dtypes.BF16) for s in ((72, 1024), (1024, 40))]
    assert_matches_interpreter(program_of(layer, *inputs), [inputs], "simt")
