import pytest
from compiled import assert_close, assert_matches_interpreter
from random_programs import random_program

from oarlock_compiler import pipeline
from oarlock_compiler.parameters import PREPARE
from oarlock_compiler.stored_weights import prepare_weights
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 300))]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_code_agrees_with_the_interpreter(seed):
    assert_matches_interpreter(*random_program(seed), tolerance=1e-4)


@pytest.mark.parametrize("seed", [*range(300, 306), *SEEDS[12:]])
def test_gpu_code_agrees_with_the_interpreter(seed):
    target = ("simt", "simt:sm_80", "simt:warp64")[seed % 3]
    assert_matches_interpreter(*random_program(seed), target, tolerance=1e-4)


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
