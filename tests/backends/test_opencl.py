"""The example `opencl`, on PoCL. Each kernel takes PoCL a good part of a second to build."""

import dataclasses
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparison import TOLERANCE, largest_error, load_reference
from compiled import assert_matches_interpreter, finish, program_of
from emulated_gpus import normal, padded_convolution, ragged_product

import oarlock
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.gpu.image import KernelInfo, encode_image
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, F16, F32, I64
from oarlock_dialects.program import ProgramBuilder


@pytest.fixture(scope="module")
def lookup():
    """One kernel, which checks its indices."""
    with ProgramBuilder() as builder:
        table = builder.input("table", [50], F32)
        indices = builder.input("indices", [builder.dimension("n", 0, 1 << 20, 8)], I64)
        program = finish(builder, [ops.gather(table, [indices])])
    return pipeline.compile_program(program, "opencl", strict=True)


def load(contents, folder, **options):
    write_artifact(contents, folder / "model.oar")
    return oarlock.load(folder / "model.oar", **options)


def run_suite(*arguments):
    command = [sys.executable, "-m", "oarlock", "backend", "test", "opencl", "-j1", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_device_library_conforms():
    run_suite("-k", "abi/")


@pytest.mark.slow
def test_the_whole_backend_conforms():
    run_suite()


def test_calls_from_threads_keep_their_own_results_and_faults(lookup, tmp_path):
    model, table = load(lookup, tmp_path), normal(50)

    def work(seed):
        # The last count needs more blocks than the device launches.
        for count in (1, 1000, 0, 77, 300_001):
            indices = np.random.default_rng(seed).integers(0, 50, count)
            np.testing.assert_array_equal(model(table, indices), table[indices])
            with pytest.raises(oarlock.Error, match=f"{50 + seed} .* 50"):
                model(table, np.append(indices, 50 + seed))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 9)))


@pytest.mark.slow
def test_matmul_and_attention():
    def model(x, weight):
        y = ops.matmul(x, weight)
        return [ops.attention(y, y, y, 0.1, causal=True)]

    inputs = [normal(2, 70, 24, dtype=BF16), normal(2, 24, 40, dtype=BF16)]
    assert_matches_interpreter(program_of(model, *inputs), [inputs], "opencl")


@pytest.mark.slow
@pytest.mark.parametrize("build", [ragged_product, padded_convolution])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_ragged_tiles(build, dtype):
    assert_matches_interpreter(*build(dtype), "opencl")


def test_a_tile_reads_nothing_past_its_factors():
    """With no barrier after the test of its loop, PoCL has every thread load, even the NaNs."""

    def model(x, rows):
        return [ops.matmul(x, ops.transpose(ops.slice(rows, [0, 0], [83, 72]), [1, 0]))]

    inputs = [normal(19, 72), normal(84, 72)]
    inputs[1][83] = np.nan
    assert_matches_interpreter(program_of(model, *inputs), [inputs], "opencl")


def test_barriers_in_a_branch():
    """With a plain `if` around them, PoCL has every thread store, even outside the result."""
    inputs = [normal(7, 8), normal(3, 8, 16), np.array([2, 0, 2, 2, 0, 2, 2])]
    program = program_of(lambda *xs: [ops.routed_matmul(*xs)], *inputs)
    assert_matches_interpreter(program, [inputs], "opencl")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no OpenCL source"),
        ("void broken(nonsense x) {}", "cannot build the kernels: .*nonsense"),
        ("__kernel void other(void) {}", "lacks the kernel 'gather"),
    ],
)
def test_source_that_is_not_the_kernels_is_refused(source, message, lookup, tmp_path):
    (symbol,) = lookup.plan.kernels
    code = encode_image([KernelInfo(symbol, 256, 0, False, 3, 2)], source.encode())
    with pytest.raises(oarlock.Error, match=message):
        load(dataclasses.replace(lookup, code=code), tmp_path)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("OCL_ICD_VENDORS", "{}", "there is no opencl:0: .* install one"),
        ("POCL_MAX_WORK_GROUP_SIZE", "64", "needs 256 threads .* gives a work-group 64"),
    ],
)
def test_a_machine_that_cannot_run_it_says_why(variable, value, message, lookup, tmp_path):
    write_artifact(lookup, path := tmp_path / "model.oar")
    command = [sys.executable, "-c", "import oarlock_runtime as r, sys; r.load(sys.argv[1])", path]
    environment = os.environ | {variable: value.format(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert re.search(message, done.stderr), done.stderr


def test_a_device_that_is_not_there(lookup, tmp_path):
    with pytest.raises(oarlock.Error, match="there is no opencl:99"):
        load(lookup, tmp_path, device="opencl:99")


@pytest.mark.all_models
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", [(1, 1, 0), (3, 19, 0), (2, 130, 0)]),
        ("microsoft/resnet-50", [(1, 0, 0), (2, 0, 0)]),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else "opencl",
)
def test_real_model(name, sizes, tmp_path, record_property):
    artifact = oarlock.compile(name, target="opencl", strict=True)
    assert not artifact.summary()["fallbacks"]
    artifact.save(tmp_path / "model.oar")
    error = largest_error(oarlock.load(tmp_path / "model.oar"), load_reference(name), sizes)
    record_property("relative_error", error)
    assert error <= TOLERANCE
