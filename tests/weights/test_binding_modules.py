"""Modules and functions, compiled with their weights and without."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from checkpoints import TARGETS, X, assert_matches, compiled, perceptron, save_state
from torch import nn

import oarlock
from oarlock.cli.main import main


class Mixed(nn.Module):
    """Work on weights alone, on constants alone and on both, beside a state."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.left, self.right = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.randn(2, 8))
        self.gain = nn.Parameter(torch.randn(()))
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("total", torch.randn(8))
        self.register_buffer("ramp", torch.arange(8.0, device="cpu"), persistent=False)
        self.offsets = torch.linspace(1, 2, 8, device="cpu")

    def forward(self, x):
        self.total.add_(x.sum(0))
        product = (self.left @ self.right).softmax(1)[self.order]
        return x @ product + self.gain * self.ramp + self.offsets.exp() + self.total


class Table(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self):
        return self.table


@pytest.mark.parametrize("target", TARGETS)
def test_no_value_of_a_checkpoint_is_baked_in(target, tmp_path):
    with torch.device("meta"):
        skeleton = Mixed(0)
    artifact = compiled(tmp_path / "model.oar", skeleton, (X,), weights=False, target=target)
    for seed in (1, 2):
        module = Mixed(seed)
        state = module.state_dict() | {"ramp": torch.zeros(8), "offsets": torch.zeros(8)}
        model = oarlock.load(artifact, weights=save_state(state, tmp_path / "w.safetensors"))
        assert_matches(model, module)
        assert_matches(model, module)

    save_state(state | {"order": torch.full([8], 9)}, tmp_path / "w.safetensors")
    with pytest.raises(oarlock.Error, match="index 9 is out of range for size 8"):
        oarlock.load(artifact, weights=tmp_path / "w.safetensors")


@pytest.mark.parametrize("target", TARGETS)
def test_narrowing_at_load_equals_narrowing_at_compile_time(target, tmp_path):
    weights = save_state(perceptron(1), tmp_path / "w.safetensors")
    options = {"target": target, "precision": "bf16"}
    artifact = compiled(tmp_path / "model.oar", perceptron(0), (X,), weights=weights, **options)
    own, bound = oarlock.load(artifact)(X), oarlock.load(artifact, weights=weights)(X)
    np.testing.assert_array_equal(bound, own)
    np.testing.assert_allclose(bound, perceptron(1)(X).detach(), atol=0.02)


def test_the_checkpoint_is_not_needed_after_loading(tmp_path):
    artifact = compiled(tmp_path / "model.oar", perceptron(0), (X,))
    weights = save_state(perceptron(1), tmp_path / "w.safetensors")
    model = oarlock.load(artifact, weights=weights)
    weights.write_bytes(b"")
    assert_matches(model, perceptron(1))
    assert_matches(oarlock.load(artifact), perceptron(0))


@pytest.mark.parametrize("wanted", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_are_converted_as_pytorch_converts_them(wanted, tmp_path):
    """Every 16-bit pattern, and the float32 values at and around the ties between them."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    halves, bfloats = patterns.view(torch.float16), patterns.view(torch.bfloat16)
    tables = [halves, bfloats]
    for narrow in (halves, bfloats):
        ties = ((narrow.double() + narrow.roll(1).double()) / 2).float()
        tables += [ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)]
    artifact = compiled(tmp_path / "model.oar", Table(halves.to(wanted)), weights=False)
    for table in tables:
        table = table.masked_fill(table.isfinite() & table.to(wanted).isinf(), 0)
        weights = save_state({"table": table}, tmp_path / "w.safetensors")
        actual = oarlock.load(artifact, weights=weights)().astype(np.float32)
        expected = table.to(wanted).float().numpy()
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0])
        )


def test_a_value_that_float16_cannot_hold_is_refused(tmp_path):
    artifact = compiled(tmp_path / "model.oar", Table(torch.ones(2).half()))
    weights = save_state({"table": torch.tensor([1, 65520.0])}, tmp_path / "w.safetensors")
    with pytest.raises(oarlock.Error, match="table has a value too large for float16"):
        oarlock.load(artifact, weights=weights)


def test_a_functions_named_arrays_are_its_parameters(tmp_path):
    layer = {"w": np.ones((5, 8), np.float32), "b": np.ones(5, np.float32)}
    x, path = X.numpy(), tmp_path / "w.safetensors"
    w, b = np.random.default_rng(0).normal(size=(5, 8)).astype("f4"), np.arange(5, dtype="f4")
    safetensors.numpy.save_file({"layer.w": w, "layer.b": b.astype(ml_dtypes.bfloat16)}, path)
    artifact = compiled(
        tmp_path / "a.oar", lambda x: x @ layer["w"].T + layer["b"], (x,), weights=False
    )
    np.testing.assert_allclose(oarlock.load(artifact, weights=path)(x), x @ w.T + b, atol=1e-5)

    def stale(x):
        return x @ (2 * layer["w"]).T + layer["b"]

    with pytest.raises(oarlock.Error, match="NumPy may have computed it from the weights"):
        oarlock.compile(stale, (x,), weights=False)
    with pytest.raises(oarlock.Error, match="no weights that a checkpoint can replace"):
        oarlock.load(compiled(tmp_path / "b.oar", stale, (x,)), weights=path)


def test_what_has_no_data_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(oarlock.Error, match=r"(?s)'bias' is on the meta device.*weights=False"):
        oarlock.compile(nn.Linear(8, 4, device="meta"), (X,))
    module = Mixed(0).to("meta")
    with pytest.raises(
        oarlock.Error, match=r"'ramp'.*no checkpoint holds it; create it on the CPU"
    ):
        oarlock.compile(module, (X,), weights=False)
    weights = save_state(perceptron(0), tmp_path / "w.safetensors")
    with pytest.raises(oarlock.Error, match="no weights that a checkpoint can replace"):
        oarlock.compile(nn.ReLU(), (X,), weights=weights)
    with pytest.raises(oarlock.Error, match="2 missing: weight; bias"):
        oarlock.compile(nn.Linear(8, 4), (X,), weights=weights)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(True, "must be a safetensors file"), ("", "must be"), ("a\0", "NUL"), ("gone", "No such")],
)
def test_bad_weights_are_refused_before_the_model_is_looked_for(weights, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile("./nowhere", weights=weights)


@pytest.fixture
def oarlock_command(tmp_path, monkeypatch, capfd):
    """In a folder with model.pt2, other weights for it in w.safetensors, and in.npz."""
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(perceptron(0), (X,)), "model.pt2")
    save_state(perceptron(1), Path("w.safetensors"))
    np.savez("in.npz", input=X.numpy())

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capfd.readouterr())

    return run


def test_the_command_lines_take_weights(oarlock_command):
    oarlock_command("compile model.pt2 -o model.oar --no-weights")
    assert "not in this file: --weights gives its 4 parameters" in oarlock_command(
        "inspect model.oar"
    )
    summary = json.loads(oarlock_command("inspect model.oar --json"))
    assert not summary["has_weights"]
    assert {"name": "0.weight", "dtype": "float32", "shape": [20, 8]} in summary["parameters"]
    assert "compiled without its weights" in oarlock_command("run model.oar --inputs in.npz", 1)
    assert "median" in oarlock_command("bench model.oar --weights . --runs 1")

    options = "model.oar --weights w.safetensors --inputs in.npz --outputs"
    oarlock_command(f"run {options} first.npz")
    runner = Path(sys.executable).with_name("oar-run")
    subprocess.run([runner, *options.split(), "second.npz"], check=True)
    for outputs in ("first.npz", "second.npz"):
        assert_matches(lambda _, outputs=outputs: np.load(outputs)["output0"], perceptron(1))


def test_printed_ir_remembers_the_choice_of_weights(oarlock_command):
    oarlock_command("compile model.pt2 --no-weights --emit kernels -o none.mlir")
    oarlock_command("compile none.mlir -o none.oar")
    with pytest.raises(oarlock.Error, match="compiled without its weights"):
        oarlock.load("none.oar")
    assert_matches(oarlock.load("none.oar", weights="w.safetensors"), perceptron(1))

    oarlock_command("compile none.mlir --weights w.safetensors --emit plan -o other.mlir")
    oarlock_command("compile other.mlir -o other.oar --dump-dir stages")
    assert_matches(oarlock.load("other.oar"), perceptron(1))
    Path("w.safetensors").unlink()
    oarlock_command("compile stages/3-plan.mlir -o again.oar")
    assert_matches(oarlock.load("again.oar"), perceptron(1))
