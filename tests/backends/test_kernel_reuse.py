"""The share of whole models' kernels that `hip` and `opencl` take from the GPU kit."""

import numpy as np
import pytest
from code_objects import check_code_object
from model_families import MODELS
from tiny_models import Tiny, save_tiny

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.contents.summary import summarize
from oarlock_compiler.driver import pipeline

IN_BF16_TOO = ("LlamaForCausalLM", "MixtralForCausalLM", "ConvNextForImageClassification")
WHOLE_MODELS = {
    "all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet-50": "microsoft/resnet-50",
    **{tiny.architecture: tiny for tiny in MODELS},
}


def check_reuse(summary):
    origins = summary["kernel_origins"]
    assert sum(origins.values()) == summary["kernels"] > 0
    assert origins["reused"] >= 0.95 * summary["kernels"]
    assert not summary["fallbacks"]
    return origins


@pytest.mark.parametrize("target", ["hip", "opencl"])
def test_matmul_and_attention_are_reused(target):
    def model(x, weight):
        return oarlock.attention(x @ weight, x, x)

    inputs = [np.ones((1, 1, 16, 16), np.float32), np.ones((16, 16), np.float32)]
    assert check_reuse(oarlock.compile(model, inputs, target=target).summary())["reused"] >= 2


@pytest.mark.all_models
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_nearly_all_kernels_of_a_model_are_reused(name, tmp_path):
    if isinstance(model := WHOLE_MODELS[name], Tiny):
        save_tiny(model, tmp_path)
        model = tmp_path
    program = import_model(model, Examples(), Trust()).program
    for precision in [None, *["bf16"] * (name in IN_BF16_TOO)]:
        for target in ("opencl", "hip"):
            # The count is settled before any source is built.
            pipeline.emit(lowered := program.copy(), target, "gpu", precision=precision)
            print(name, precision or "f32", target, check_reuse(summarize(lowered)))


@pytest.mark.all_models
def test_the_code_object_of_a_whole_model(tmp_path):
    program = import_model(WHOLE_MODELS["all-MiniLM-L6-v2"], Examples(), Trust()).program
    pipeline.compile_program(program, "hip", precision="bf16", dump_dir=tmp_path, strict=True)
    symbols = " ".join(check_code_object(tmp_path))
    assert all(part in symbols for part in ("_matrix_128x128", "_matrix_64x64", "flash_"))
