import json

import numpy as np
import pytest
from compiled import assert_close, assert_matches_interpreter, finish, load, program_of

import oarlock
from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import shape

X = np.random.default_rng(0).standard_normal((5, 32), np.float32)


def layers(count):
    random = np.random.default_rng(1)
    with ProgramBuilder() as builder:
        x = builder.input("x", [builder.dimension("rows", 1, 100, 10), 32], dtypes.F32)
        for layer in range(count):
            weight = builder.weight(f"w{layer}", random.standard_normal((32, 32), np.float32))
            x = ops.layer_norm(ops.elementwise("add", x, ops.matmul(x, weight)), [1], 1e-5)
        return finish(builder, [x])


def summary_of(program):
    """For one processor, since the panels of weights are as wide as its vectors."""
    return json.loads(pipeline.compile_program(program, "cpu:x86-64-v3").sections["summary"])


def test_every_dumped_stage_resumes_to_the_same_result(tmp_path):
    (expected,) = Interpreter(layers(2))(X)
    pipeline.compile_program(layers(2), "cpu", dump_dir=tmp_path)
    stages = sorted(tmp_path.glob("*.mlir"))
    assert [path.stem[2:] for path in stages] == [
        "import",
        "graph",
        "kernels",
        "plan",
        "vector",
        "llvm",
    ]
    for stage in stages:
        oarlock.compile(stage).save(tmp_path / "model.oar")
        assert_close(oarlock.load(tmp_path / "model.oar")(X), expected)


def test_a_lowered_stage_keeps_its_target_and_cannot_go_back():
    program = layers(1)
    pipeline.emit(program, "cpu:aarch64", "kernels")
    with pytest.raises(CompileError, match="lowered for the target cpu:aarch64, not cpu"):
        pipeline.compile_program(program, "cpu")
    with pytest.raises(CompileError, match="stage kernels, which comes after graph"):
        pipeline.emit(program, "cpu:aarch64", "graph")


def test_more_layers_need_no_more_kernels_and_no_more_arena():
    few, many = summary_of(layers(3)), summary_of(layers(30))
    assert (few["kernels"], few["launches"], many["launches"]) == (2, 6, 60)
    assert (many["kernels"], many["arena_bytes"]) == (2, 2 * 10 * 32 * 4)
    assert many["weight_bytes"] == 30 * 32 * 32 * 4
    assert many["ops"]["oar.layer_norm"] == 30


def test_a_stored_weight_names_its_sources():
    (weight,) = pipeline.compile_program(layers(1), "cpu").weights
    assert weight.sources == {"w0": (32, 32)}


def test_a_missing_or_misshapen_weight_is_named():
    program = layers(1)
    program.weights = {}
    with pytest.raises(CompileError, match="'w0' is missing"):
        pipeline.compile_program(program, "cpu")
    program = layers(1)
    program.weights = {"w0": X}
    with pytest.raises(CompileError, match=r"'w0' is float32 \[5, 32\], but .* float32 \[32, 32\]"):
        pipeline.compile_program(program, "cpu")


def test_a_dimension_that_no_input_gives_is_refused():
    with ProgramBuilder() as builder:
        program = finish(builder, [ops.iota([builder.dimension("n", 1, 9, 2)], 0)])
    with pytest.raises(CompileError, match="no required input gives the dimension n"):
        pipeline.compile_program(program, "cpu")


def test_inputs_may_be_swapped_and_returned():
    def swap(a, b):
        ops.update(a, b)
        ops.update(b, a)
        return [a, a, ops.elementwise("neg", b)]

    a, b = X.copy(), 2 * X
    outputs = load(program_of(swap, a, b))(a, b)
    for actual, expected in zip([*outputs, a, b], [X, X, -2 * X, 2 * X, X], strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: ops.elementwise("neg", x),
        lambda x: ops.reshape(ops.transpose(x, [1, 0]), shape(x)),
        lambda x: ops.concat([ops.slice(x, [1, 0], [4, 32]), ops.slice(x, [0, 0], [1, 32])], 0),
    ],
)
def test_a_very_long_chain_is_cut_into_kernels(step):
    def chain(x):
        for _ in range(400):
            x = step(x)
        return [x]

    assert_matches_interpreter(program_of(chain, X), [[X]])
