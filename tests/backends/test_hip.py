"""The example `hip`: its machine code, and its matrix tier over a host model of MFMA."""

import dataclasses
from pathlib import Path

import numpy as np
import oarlock_hip
import pytest
from code_objects import check_code_object
from compiled import assert_matches_interpreter, program_of
from emulated_gpus import emulated, normal, padded_convolution, ragged_product, variants
from oarlock_hip.mfma import LowerToHip

import oarlock
from oarlock.conformance.cases import CASES
from oarlock.conformance.cases.drafting import Batch
from oarlock_compiler.driver import pipeline
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, F16, F32

MFMA = {
    BF16: "v_mfma_f32_16x16x16_bf16",
    F16: "v_mfma_f32_16x16x16_f16",
    F32: "v_mfma_f32_16x16x4_f32",
}
HOST_MFMA = "".join(
    path.read_text()
    for path in (
        Path(__file__).with_name("mfma_model.h"),
        Path(oarlock_hip.__file__).with_name("mfma.h"),
    )
)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype", [BF16, *(pytest.param(x, marks=SLOW) for x in (F16, F32))], ids=str
)
def test_matmul_and_convolution_use_mfma_and_no_scratch(dtype, tmp_path):
    def model(a, b, image, weight):
        return [ops.matmul(a, b), ops.conv(image, weight, *[[1, 1]] * 4, 1)]

    shapes = [(4096, 1024), (1024, 4096), (1, 14, 14, 64), (3, 3, 64, 64)]
    program = program_of(model, *(np.empty(dims, dtype) for dims in shapes))
    pipeline.compile_program(program, "hip", dump_dir=tmp_path, strict=True)
    kernels = check_code_object(tmp_path)
    found = {
        name.split("_")[0] + name[name.rindex("_") :]
        for name, words in kernels.items()
        if MFMA[dtype] in words
    }
    assert found == {"matmul_128x128", "conv_64x64"}


def test_attention_and_reductions_shuffle_within_wide_warps(tmp_path):
    def model(x):
        return [ops.attention(x, x, x, 0.125, causal=True), ops.reduce("sum", x, [2])]

    program = program_of(model, np.empty((2, 100, 256), BF16))
    pipeline.compile_program(program, "hip:gfx942", dump_dir=tmp_path, strict=True)
    kernels = check_code_object(tmp_path)
    assert {"flash", "reduce"} <= {
        name.split("_")[0] for name, words in kernels.items() if "ds_bpermute_b32" in words
    }


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [
        (BF16, False),
        (F32, True),
        *(pytest.param(*case, marks=SLOW) for case in [(BF16, True), (F16, False), (F32, False)]),
    ],
    ids=str,
)
def test_products_on_a_model_of_mfma(dtype, transposed):
    program, calls = ragged_product(dtype, transposed)
    with emulated(LowerToHip, HOST_MFMA) as target:
        assert variants(program, target) == {
            "vector",
            "matrix_128x128",
            "matrix_64x64",
            "add_parts",
        }
        assert_matches_interpreter(program, calls, target)


@pytest.mark.parametrize("dtype", [F16, pytest.param(F32, marks=SLOW)], ids=str)
def test_a_convolution_on_a_model_of_mfma(dtype):
    program, calls = padded_convolution(dtype)
    with emulated(LowerToHip, HOST_MFMA) as target:
        assert variants(program, target) == {"matrix_64x64"}
        assert_matches_interpreter(program, calls, target)


@pytest.mark.parametrize(
    "fault",
    [
        {"sums": lambda lane, element: (lane // 16 + 4 * element, lane % 16)},
        pytest.param(
            {"left": lambda lane, element: (lane % 16, lane // 16 + 4 * element)}, marks=SLOW
        ),
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_the_model_catches_a_wrong_layout(fault):
    class Wrong(LowerToHip):
        matrix_instructions = (dataclasses.replace(LowerToHip.matrix_instructions[0], **fault),)

    inputs = [normal(16, 16, dtype=BF16), normal(16, 16, dtype=BF16)]
    program = program_of(lambda a, b: [ops.matmul(a, b)], *inputs)
    with emulated(Wrong, HOST_MFMA) as target, pytest.raises(AssertionError, match="Mismatched"):
        assert_matches_interpreter(program, [inputs], target)


@SLOW
def test_every_case_of_the_conformance_suite_compiles(tmp_path):
    cases = [case for name, case in CASES.items() if name.startswith("ops/")]
    program = Batch.of(cases).program
    pipeline.compile_program(program, "hip", dump_dir=tmp_path, strict=True)
    assert len(check_code_object(tmp_path)) > len(cases) // 2


def test_loading_says_that_it_has_no_device_library(tmp_path):
    oarlock.compile(lambda x: x * x, [normal(4)], target="hip").save(tmp_path / "model.oar")
    with pytest.raises(oarlock.Error, match=r"backend hip.* no device library"):
        oarlock.load(tmp_path / "model.oar")


def test_refusals(monkeypatch, tmp_path):
    with pytest.raises(oarlock.Error, match="no variant 'gfx90a'; it has only gfx942"):
        oarlock.compile(lambda x: x * x, [normal(4)], target="hip:gfx90a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(oarlock.Error, match="install clang-22, lld-22"):
        oarlock.compile(lambda x: x * x, [normal(4)], target="hip")
