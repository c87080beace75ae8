"""Whole models as CUDA source, run on the host, and in narrow floats on every target."""

import numpy as np
import pytest
import torch
from comparison import SIZES, TOLERANCE, calls, largest_error, load_reference
from continuations import check_generation
from model_families import MODELS
from tiny_models import save_tiny

import oarlock
from oarlock.api import compile_source
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import Source, import_model
from oarlock_dialects.program import Program

NARROW = {"bf16": torch.bfloat16, "f16": torch.float16}
IN_CI = ("MixtralForCausalLM",)


class Imported:
    """Exports a model once, for several targets and precisions."""

    def __init__(self, name, folder):
        self._name, self._path = name, folder / "model.oar"
        self._program = import_model(name, Examples(), Trust()).program
        self.reference = load_reference(name)

    def load(self, target, precision=None):
        copy = Program(Program.parse(self._program.text()).module, self._program.weights)
        compile_source(Source(copy), target, precision).save(self._path)
        return oarlock.load(self._path)

    def error_over_pytorchs(self, target, precision, sizes):
        """Both are the largest distance from PyTorch in f32, over all the calls."""
        model = self.load(target, precision)
        narrow = load_reference(self._name, NARROW[precision])
        ours, theirs = [], []
        for inputs in calls(model, self.reference.config, sizes):
            exact = _run(self.reference, inputs)
            for outputs, errors in ((model(**inputs), ours), (_run(narrow, inputs), theirs)):
                errors += [np.abs(outputs[key] - x).max() for key, x in exact.items()]
        return float(np.max(ours) / np.max(theirs))


@torch.no_grad()
def _run(model, inputs):
    tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
    outputs = model(
        **{n: x.to(model.dtype) if x.is_floating_point() else x for n, x in tensors.items()}
    )
    return {name: x.float().numpy() for name, x in outputs.items() if torch.is_tensor(x)}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param(
            "sentence-transformers/all-MiniLM-L6-v2",
            [(1, 1, 0), (3, 19, 0)],
            marks=pytest.mark.all_models,
        ),
        pytest.param(
            "openai-community/gpt2", [(1, 1, 0), (2, 19, 0)], marks=pytest.mark.all_models
        ),
        pytest.param("microsoft/resnet-50", [(1, 0, 0), (2, 0, 0)], marks=pytest.mark.all_models),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else "simt",
)
def test_real_model(name, sizes, tmp_path, record_property):
    model = Imported(name, tmp_path)
    error = largest_error(model.load("simt"), model.reference, sizes)
    record_property("relative_error", error)
    assert error <= TOLERANCE
    targets = ("simt", "simt:sm_80", "cpu")
    ratios = {target: model.error_over_pytorchs(target, "bf16", sizes) for target in targets}
    record_property("bf16_ratios", ratios)
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize(
    "tiny",
    [
        pytest.param(
            tiny,
            marks=() if tiny.architecture in IN_CI else pytest.mark.all_models,
            id=tiny.architecture,
        )
        for tiny in MODELS
    ],
)
def test_tiny_model(tiny, tmp_path):
    save_tiny(tiny, tmp_path)
    model = Imported(tmp_path, tmp_path)
    loaded = model.load("simt:warp64")
    assert largest_error(loaded, model.reference) <= TOLERANCE
    if tiny.architecture.endswith("ForCausalLM"):
        check_generation(loaded, model.reference, count=4)
    assert model.error_over_pytorchs("simt", "f16", SIZES) <= 2
