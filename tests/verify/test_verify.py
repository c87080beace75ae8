"""Faults are planted in an import, passes and kernels, and `oarlock verify` must name each."""

import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import DECODER, Tiny, save_tiny

from oarlock.cli.main import main
from oarlock.torch_import.lowerings import LOWERINGS
from oarlock_compiler.passes.graph import recognize_norms
from oarlock_compiler.passes.kernels import pack_weights
from oarlock_compiler.passes.plan import plan_memory
from oarlock_compiler.targets.loops import vector_math
from oarlock_dialects import ops
from oarlock_dialects.operations import producer, rebuild
from oarlock_dialects.tensors import shape


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(24, 40), torch.nn.Linear(40, 24)
        self.weight = torch.nn.Parameter(torch.randn(40))

    def forward(self, x):
        hidden = torch.erf(self.first(x))
        scale = torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-2)
        normed = self.weight * (hidden * scale)
        return x + torch.sin(self.second(normed))


class Stack(torch.nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block(), Block())

    def forward(self, x):
        return super().forward(x)


class Fragile(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((24, 24), 3000.0))

    def forward(self, x):
        hidden = torch.where(x > 0, torch.log(x), x.abs())
        grown = torch.exp(hidden)
        return torch.tanh(grown - grown / 2) + (x.abs() @ self.weight * 2) @ self.weight


def line_of(module, text):
    lines, first = inspect.getsourcelines(module)
    return f"test_verify.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def export(module, folder):
    rows = [{0: torch.export.Dim("rows", max=64)}]
    exported = torch.export.export(module, (torch.randn(5, 24),), dynamic_shapes=rows)
    torch.export.save(exported, folder / "model.pt2")
    return folder / "model.pt2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    return export(Stack(), tmp_path_factory.mktemp("model"))


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["verify", *map(str, arguments)]) == status, capsys.readouterr()
        printed = capsys.readouterr()
        return " ".join((printed.out + printed.err).split())

    return run


def reproducer(report, most_ops):
    """The arguments of each command that the report gives."""
    assert int(re.search(r"reproducer of (\d+) op", report)[1]) <= most_ops
    commands = report.partition("reproducer of")[2].split(" oarlock ")[1:]
    return [shlex.split(command)[1:] for command in commands]


def test_a_right_model_passes_every_step(verify, model):
    report = verify(model)
    steps = ["inputs x [5, 24]", "against PyTorch", "recognize-norms", "launches", "artifact"]
    assert re.search(".*".join(map(re.escape, [*steps, "Nothing diverges."])), report)
    assert 0 < float(re.search(r"import (\S+) against PyTorch", report)[1]) < 1e-5
    assert not list(Path().iterdir())


def test_a_wrong_import_is_named(verify, model, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setitem(LOWERINGS, "aten.sin.default", LOWERINGS["aten.tanh.default"])
        report = verify(model, status=1)
    assert f"differs from PyTorch. in aten.sin in 0 ({line_of(Block, 'torch.sin')})" in report
    (again,) = reproducer(report, most_ops=1)
    assert "The import differs from PyTorch" in verify(*again, status=1)


def test_a_wrong_rewrite_is_named(verify, model, monkeypatch, capsys):
    def loses_epsilon(*arguments):
        norm = producer(right(*arguments))
        return rebuild(norm, list(norm.operands), shape(norm.result), epsilon=0.0)

    right = ops.rms_norm
    with monkeypatch.context() as planted:
        planted.setattr(recognize_norms.ops, "rms_norm", loses_epsilon)
        report = verify(model, status=1)
        assert "The pass recognize-norms is wrong. in aten.mul in 0" in report
        assert line_of(Block, "hidden * scale") in report
        again, opt = reproducer(report, most_ops=14)
        assert "The pass recognize-norms is wrong" in verify(*again, status=1)
        assert main(["opt", *opt]) == 0
        assert "oar.rms_norm" in capsys.readouterr().out
    assert "Nothing diverges" in verify(*again)


def test_a_wrong_layout_is_named_with_its_weights(verify, model, monkeypatch):
    def backwards(operand, *arguments):
        terms, columns = shape(operand)
        return right(ops.slice(operand, [0, columns - 1], [terms, columns], [1, -1]), *arguments)

    right = pack_weights._through_panels
    monkeypatch.setattr(pack_weights, "_through_panels", backwards)
    report = verify(model, status=1)
    assert "The pass pack-weights is wrong. in aten.linear in 0.first" in report
    again, _ = reproducer(report, most_ops=4)
    assert "The pass pack-weights is wrong" in verify(*again, status=1)


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_a_wrong_kernel_is_named(verify, model, monkeypatch, target):
    with monkeypatch.context() as planted:
        planted.setitem(vector_math.EXPANSIONS, "math.sin", vector_math.EXPANSIONS["math.tanh"])
        report = verify(model, "--target", target, "--sizes", "x_axis0=9", status=1)
        assert re.search(r"The kernel matmul_\d+ is wrong. in aten.linear in 0.second", report)
        assert line_of(Block, "self.second(normed)") in report and "of [9, 24]" in report
        (again,) = reproducer(report, most_ops=10)
        assert "The kernel matmul_0 is wrong" in verify(*again, status=1)
    assert "Nothing diverges" in verify(*again)


def test_a_wrong_plan_shows_in_the_artifact(verify, model, monkeypatch):
    right = plan_memory._lay_out

    def without_rivals(blocks, _, ranges):
        return right(blocks, plan_memory._Rivals([(n, n) for n in range(len(blocks))]), ranges)

    monkeypatch.setattr(plan_memory, "_lay_out", without_rivals)
    assert "Each kernel is right alone, but the artifact is wrong" in verify(model, status=1)


def test_the_first_nan_that_reaches_an_output_is_named(verify, tmp_path):
    path, x = export(Fragile(), tmp_path), np.full((2, 24), -1, np.float32)
    x[1, 3] = -100
    np.savez("in.npz", x=x)
    report = verify(path, "--inputs", "in.npz", "--reproducer", "my nan", status=1)
    assert f"NaN appears in PyTorch too. in aten.sub ({line_of(Fragile, 'grown / 2')})" in report
    assert "the first at [1, 3] operands inf, inf" in report
    assert f"infinite since aten.exp ({line_of(Fragile, 'torch.exp')})" in report
    (again,) = reproducer(report, most_ops=1)
    assert "The first NaN" in verify(*again, status=1)

    assert "which is its rounding" in verify(path, "--precision", "bf16")
    report = verify(path, "--precision", "f16", status=1)
    assert "The first infinity appears after the pass set-precision" in report
    assert line_of(Fragile, "@ self.weight") in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes", "columns=3"], "no dimension 'columns'; it has: x_axis0"),
        (["--sizes", "x_axis0=65"], "x_axis0 = 65 is outside its range"),
        (["--inputs", "in.npz"], "input 'x' is float64 [2, 24], but must be float32 [2, 24]"),
        (["--reproducer", "."], "it exists; name a new folder"),
        (["--no-weights"], "cannot be verified without its weights"),
    ],
)
def test_bad_options_are_refused(verify, model, arguments, message):
    np.savez("in.npz", x=np.zeros((2, 24)))
    assert message in verify(model, *arguments, status=1)


@pytest.mark.parametrize(
    "options",
    [
        "",
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                "--precision bf16",
                "--precision fp8 --attention fp8 --target simt",
                "--precision nvfp4",
                "--precision int8",
                "--precision tf32 --target simt:sm_80",
                "--mesh dp=2,tp=2 --sharding data,tensor",
                "--target npu",
            )
        ),
    ],
)
def test_a_language_model_raises_no_false_alarm(verify, tmp_path, options):
    save_tiny(Tiny("LlamaForCausalLM", {**DECODER, "num_hidden_layers": 1}), tmp_path / "llama")
    report = verify(tmp_path / "llama", *options.split())
    assert "derive-step" in report and "Nothing diverges." in report
