import numpy as np
import pytest
from compiled import assert_close, assert_matches_interpreter
from random_programs import random_program
from run_random_programs import difference, make_batch, mismatches

from oarlock_compiler.contents.stored_weights import prepare_weights
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.parameters import PREPARE
from oarlock_dialects import dtypes, operations
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES
from oarlock_dialects.tensors import dtype

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 300))]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_code_agrees_with_the_interpreter(seed):
    assert_matches_interpreter(*random_program(seed), tolerance=1e-4)


@pytest.mark.parametrize("seed", [*range(300, 306), *SEEDS[12:]])
def test_gpu_code_agrees_with_the_interpreter(seed):
    target = ("simt", "simt:sm_80", "simt:warp64")[seed % 3]
    assert_matches_interpreter(*random_program(seed), target, tolerance=1e-4)


def test_programs_of_every_dtype_agree_with_the_interpreter():
    assert mismatches([*range(290, 318), 541], ["cpu", "simt"]) == []


def test_the_mixed_programs_reach_every_op_and_dtype():
    program = make_batch([*range(320), 787]).program
    body = operations.ops_in(operations.body(program.main()))
    # Passes make the first two, and the others have tests of their own.
    left_out = {
        "flash",
        "grouped_matmul",
        "routed_outer",
        "custom",
        "shard",
        "variable",
        "gradient",
        "stop_gradient",
        "straight_through",
        "linear",
        "attention_gradient",
        "flash_gradient",
        "threefry",
        "quantize_randomly",
    }
    missed = {name.removeprefix("oar.") for name in RULES.keys() - {op.name for op in body}}
    assert missed == left_out, "add a move to MixedGenerator"
    assert {dtype(op.result) for op in body if op.results} == set(dtypes.ALL)


def test_one_wrong_element_is_a_difference():
    expected = np.float32([1, np.nan, np.inf, -0.5])
    assert difference(expected.copy(), expected, 0) is None
    actual = np.float32([1, np.nan, np.inf, -0.5000001])
    assert "at (3,)" in difference(actual, expected, 0)
    assert difference(actual, expected, 1e-6) is None


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_each_pass_keeps_the_meaning(seed):
    program, (_, inputs, _) = random_program(seed)
    expected = Interpreter(program)(*inputs)
    stages = pipeline.passes_by_stage("cpu")
    # The interpreter does not run linalg.
    for step in [*stages["graph"], *stages["kernels"][:-2]]:
        step.apply(program)
        prepared = prepare_weights(program) if PREPARE in program.functions() else []
        weights = {**program.weights, **{weight.name: weight.data for weight in prepared}}
        actual = Interpreter(Program(program.module, weights))(*inputs)
        for result, reference in zip(actual, expected, strict=True):
            assert_close(result, reference, 1e-4)
