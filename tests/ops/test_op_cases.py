"""Every case, on every backend."""

import functools

import operator_cases  # noqa: F401
import pytest
import rare_operator_cases  # noqa: F401
import semantics_cases  # noqa: F401
from backends import interpret
from harness import BACKENDS, CASES
from random_shardings import MESHES, simulated_at_random

from oarlock_dialects import operations
from oarlock_dialects.rules import RULES

# Only passes create these, so no model can have them as a case.
MADE_BY_PASSES = {
    "oar.attention_gradient",
    "oar.flash",
    "oar.flash_gradient",
    "oar.grouped_matmul",
    "oar.materialize",
    "oar.rotary",
    "oar.routed_outer",
    "oar.round_tf32",
}
TESTED_ELSEWHERE = {"oar.shard", "oar.custom", "oar.variable", "oar.gradient", "oar.threefry"}
# PyTorch has no counterpart to these. tests/quantization has their cases.
QUANTIZING = {
    *("oar.amax", "oar.scales", "oar.quantize", "oar.dequantize", "oar.scaled_matmul"),
    *("oar.bitcast", "oar.unpack", "oar.quantize_randomly", "oar.linear", "oar.straight_through"),
}


def is_slow(number, backend):
    """CI runs every third case on simt."""
    return backend == "simt:sm_80" or (backend == "simt" and number % 3 > 0)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=pytest.mark.slow if is_slow(number, backend) else ())
        for number, name in enumerate(CASES)
        for backend in BACKENDS
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_case_matches_eager(name, backend):
    CASES[name]().check(backend)


def on_simulated_ranks(mesh, seed, program):
    return interpret(program, simulated_at_random(program, MESHES[mesh], seed, density=0.7))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=pytest.mark.slow if (number - turn) % len(MESHES) else ())
        for number, name in enumerate(CASES)
        for turn, mesh in enumerate(MESHES)
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_case_matches_eager_under_random_shardings(name, mesh):
    CASES[name]().check(functools.partial(on_simulated_ranks, mesh, f"{name} {mesh}"))


def test_every_op_of_the_dialect_has_a_case():
    programs = (build().program for build in CASES.values())
    used = {op.name for program in programs for op in operations.nested_ops(program.main())}
    missed = {*RULES, "oar.update"} - used
    assert missed == MADE_BY_PASSES | QUANTIZING | TESTED_ELSEWHERE, "add to operator_cases.py"
