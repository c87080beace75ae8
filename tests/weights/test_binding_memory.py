"""Memory while compiling without weights, and while binding them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import compiled, save_state

from oarlock_runtime._sections import read_sections

LLAMA = Path(__file__).parents[2] / "benchmarks" / "llama3_8b"
# A child's peak starts at its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peak_bytes(program, *arguments):
    command = [sys.executable, "-c", MEASURE, Path(sys.executable).with_name(program), *arguments]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_binding_needs_little_more_than_the_prepared_weights(tmp_path):
    """The largest weight is the last, and the artifact has weights of its own."""
    layers = [torch.nn.Linear(1024, size, bias=False) for size in (*[1024] * 16, 16384)]
    module, x = torch.nn.Sequential(*layers), torch.ones(1, 1024)
    artifact = compiled(tmp_path / "model.oar", module, (x,))
    weights = save_state(module.bfloat16(), tmp_path / "w.safetensors")
    np.savez(tmp_path / "in.npz", input=x.numpy())
    peak = peak_bytes("oar-run", artifact, "--weights", weights, "--inputs", tmp_path / "in.npz")
    assert peak < 1.3 * artifact.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision", "element_bytes"), [("cpu", "f32", 4), ("cuda:sm_90", "bf16", 2)]
)
def test_a_model_of_eight_billion_parameters_compiles_in_4_gb(
    target, precision, element_bytes, tmp_path
):
    path = tmp_path / "llama.oar"
    options = ["--no-weights", "--target", target, "--precision", precision]
    assert peak_bytes("oarlock", "compile", LLAMA, "-o", path, *options) < 4e9
    summary = json.loads(read_sections(path)["summary"])
    assert sum(np.prod(each["shape"]) for each in summary["parameters"]) == 8_030_261_248
    assert summary["weight_bytes"] == pytest.approx(8.03e9 * element_bytes, rel=0.001)
    assert path.stat().st_size < 20e6
