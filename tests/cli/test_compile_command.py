"""`oarlock compile`, `inspect` and `opt`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import oarlock
from oarlock.cli.compile_arguments import CPU_STAGES, SHARED_STAGES
from oarlock_compiler.driver import pipeline

IDS = np.array([[2, 5, 6, 3]])
SUMMARY_KEYS = {"format_version", "target", "precision", "inputs", "outputs", "ops", "kernels"}
SUMMARY_KEYS |= {"launches", "weight_bytes", "arena_bytes", "collectives"}


def assert_same_answers(path, original):
    actual, expected = (oarlock.load(each)(IDS)["last_hidden_state"] for each in (path, original))
    np.testing.assert_array_equal(actual, expected)


def save_archive(module, path):
    torch.export.save(torch.export.export(module, (torch.ones(3, 3),)), path)


def test_the_help_lists_the_pipelines_stages():
    assert [*SHARED_STAGES, *CPU_STAGES] == pipeline.stages_of("cpu")


def test_a_bad_precision_is_refused_before_the_model_is_looked_for(cli):
    message = cli.refusal("compile", "./nowhere", "-o", "model.oar", "--precision", "f12")
    assert "unknown precision 'f12'; choose from f32, tf32, bf16, f16" in message


def test_the_precision_reaches_the_artifact_and_the_printed_ir(cli):
    save_archive(torch.nn.Linear(3, 4), "linear.pt2")
    cli.output("compile", "linear.pt2", "-o", "model.oar", "--precision", "bf16")
    assert json.loads(cli.output("inspect", "model.oar", "--json"))["precision"] == "bf16"
    assert "xf16>" in cli.output("compile", "linear.pt2", "--emit", "graph", "--precision", "f16")
    assert (
        oarlock.compile("linear.pt2", (), None, None, None, "cpu", "f16").summary()["precision"]
        == "f16"
    )


def test_compile_prints_one_line_and_no_noise(cli, bert_folder):
    (line,) = cli.output("compile", bert_folder, "-o", "model.oar").splitlines()
    assert line.startswith("Wrote model.oar: ")
    assert [path.name for path in Path().iterdir()] == ["model.oar"]


def test_emitted_ir_finds_its_weights_again(cli, bert_folder, bert):
    Path("graph.mlir").write_text(cli.output("compile", bert_folder, "--emit", "graph"))
    assert json.loads(cli.output("inspect", "graph.mlir", "--json"))["ops"]["oar.attention"] == 1
    assert "input_ids" in cli.output("inspect", "graph.mlir")
    assert "oar.attention" in cli.output("opt", "graph.mlir")
    cli.output("compile", "graph.mlir", "-o", "again.oar")
    assert_same_answers("again.oar", bert)


def test_a_dump_folder_can_be_moved_and_resumed(cli, bert_folder, bert):
    shutil.copytree(bert_folder, "model")
    cli.output("compile", "model", "-o", "model.oar", "--dump-dir", "dumps/first")
    shutil.rmtree("model")
    folder = Path("dumps/first").rename("moved")
    for stage in ("import", "graph", "kernels", "plan"):
        (path,) = folder.glob(f"*{stage}.mlir")
        cli.output("compile", path, "-o", "again.oar")
        assert_same_answers("again.oar", bert)

    (folder / "weights.safetensors").unlink()
    assert "cannot find the weights" in cli.refusal("compile", path, "-o", "again.oar")


def test_emit_writes_to_the_output_file(cli):
    save_archive(torch.nn.ReLU(), "relu.pt2")
    assert cli.output("compile", "relu.pt2", "--emit", "assembly", "-o", "relu.s") == ""
    assert ".text" in Path("relu.s").read_text()


def test_inspect_fits_one_screen(cli, bert):
    lines = cli.output("inspect", bert).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert any("input_ids" in line and "[batch, sequence]" in line for line in lines)
    assert json.loads(cli.output("inspect", bert, "--json")).keys() >= SUMMARY_KEYS


def test_all_unsupported_ops_are_reported_at_once(cli):
    class Spectral(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x), torch.linalg.matrix_exp(x)

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.spectral = Spectral()

        def forward(self, x):
            return self.spectral(x)

    save_archive(Outer(), "model.pt2")
    status, _, message = cli("compile", "model.pt2", "-o", "model.oar")
    line = Spectral.forward.__code__.co_firstlineno + 1
    assert status == 1
    assert all(word in message for word in ("eig", "matrix_exp", "spectral"))
    assert message.count(f"{Path(__file__).name}:{line}") == 2
    assert not Path("model.oar").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "absent/model.oar"], "there is no folder"),
        (["-o", "."], "it is a folder"),
        (["-o", "/dev/null"], "not a regular file"),
        (["-o", "model.pt2"], "also the input"),
        (["-o", "model.oar", "--dump-dir", "model.pt2"], "cannot create the folder"),
        (["-o", "model.oar", "--target", "abacus"], "abacus"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(cli, options, message):
    Path("model.pt2").write_text("not an archive")
    assert message in cli.refusal("compile", "model.pt2", *options)


@pytest.mark.parametrize("command", [["compile", "-o", "model.oar"], ["inspect"]])
@pytest.mark.parametrize("content", [b"func.func @", b"\xff\xfe\x00", b""])
def test_bad_ir_is_refused(cli, command, content):
    Path("bad.mlir").write_bytes(content)
    cli.refusal(*command, "bad.mlir")


def test_an_interrupted_compile_keeps_the_old_file(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    save_archive(torch.nn.ReLU(), "relu.pt2")
    Path("model.oar").write_text("old")
    monkeypatch.setattr("os.fsync", interrupt)
    assert cli("compile", "relu.pt2", "-o", "model.oar") == (130, "", "")
    assert Path("model.oar").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["model.oar", "relu.pt2"]
