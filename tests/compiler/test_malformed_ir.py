"""Whatever a `.mlir` file holds, a command ends with a result or a message that names the file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from mutated_ir import dump_stages, mutate

import oarlock
from oarlock.cli.main import main
from oarlock_compiler.passes.base import PASSES

COMMANDS = [["compile", "-o", "model.oar"], ["inspect"], ["opt"]]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """For each target, the text of each stage, which finds its weights from anywhere."""
    found = {}
    for target in ("cpu", "cuda:sm_80"):
        folder = tmp_path_factory.mktemp("stages")
        found[target] = {
            path.stem[2:]: path.read_text().replace('"weights.', f'"{folder}/weights.')
            for path in dump_stages(folder, target)
        }
    return found


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """The error, or None. An exception or a crash fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(content, command, *options):
        Path("bad.mlir").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main([command, "bad.mlir", *options])
        message = capfd.readouterr().err
        assert status == 0 or (status == 1 and "bad.mlir" in message), message
        return message if status else None

    return run


def line_of(text, words):
    return text.count("\n", 0, text.index(words)) + 1


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("to 9", "to 1", "needs 0 <= minimum <= example <= maximum"),
        ("oar.reduce max", "oar.reduce mean", "one of sum, prod, max, min"),
        ("to 9", "to " + "9" * 30, "out of range"),
        ('oar.stage = "graph"', "oar.stage = 3", "oar.stage must be a string"),
        ('oar.stage = "graph"', 'oar.stage = "\\FF"', "oar.stage must be a string"),
        ("oar.stage =", 'oar.signature = "[", oar.stage =', "must be a JSON object"),
        ("oar.stage =", "oar.remarks = [1], oar.stage =", "must be a list of dictionaries"),
        ("oar.stage =", f"deep = {'[' * 10**5}, oar.stage =", "nest deeper than the limit of 100"),
        ("oar.abs", "oar.\udce9bs", "not UTF-8 text"),
        ("oar.abs ", "oar.abs\xa0", "the line has the character U+00A0"),
        ("oar.abs", "oar.\0abs", "not UTF-8 text"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_fault_is_named_with_its_line_in_the_file(run, stages, command, old, new, message):
    text = stages["cpu"]["graph"]
    error = run(text.replace(old, new).encode(errors="surrogateescape"), *command)
    assert f"bad.mlir:{line_of(text, old)}: " in error and message in error


def test_what_a_pass_did_not_expect_names_the_pass_and_the_op(run, stages):
    text = re.sub(r"  oar\.dim .*\n", "", stages["cpu"]["graph"])
    expected = r"bad.mlir: in split-sums: at aten.op in layer \(model.py:7\): the IR is malformed"
    assert re.search(expected, run(text, "compile", "-o", "model.oar"))
    with pytest.raises(oarlock.Error, match=expected):
        oarlock.compile("bad.mlir")
    assert not Path("model.oar").exists()


def test_an_unknown_stage_is_named(run, stages):
    text = stages["cpu"]["plan"].replace('"plan"', '"later"')
    assert "bad.mlir: the module names an unknown stage, 'later'" in run(text, *COMMANDS[0])


def test_damaged_stages(run, stages):
    seeds = range(120)
    cases = [(target, text) for target, texts in stages.items() for text in texts.values()]
    refused = 0
    for seed in seeds:
        target, text = cases[seed % len(cases)]
        last = "llvm" if target == "cpu" else "source"
        command = [["compile", "--target", target, "--emit", last], ["inspect"], ["opt", "--cse"]]
        refused += run(mutate(text, seed), *command[seed % 3]) is not None
    assert len(seeds) / 3 < refused < len(seeds)


@pytest.mark.parametrize("stage", ["import", "kernels", "llvm"])
def test_any_pass_on_any_stage(run, stages, stage):
    errors = [run(stages["cpu"][stage], "opt", f"--{name}") for name in sorted(PASSES)]
    assert any(errors) and not all(errors)


def test_a_crash_in_mlir_is_an_error(tmp_path):
    """No bracket shows how deep its parser will go here."""
    (path := tmp_path / "bad.mlir").write_text(f"#map = affine_map<(i) -> ({'-' * 10**6}i)>")
    done = subprocess.run([sys.executable, "-m", "oarlock", "opt", path], capture_output=True)
    assert done.returncode == 1
    assert done.stderr.decode().startswith(f"error: {path}: MLIR stopped: the IR is malformed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ir_is_the_same_however_it_was_saved(stages, encoding, tmp_path, capfd):
    text = stages["cpu"]["graph"]
    (path := tmp_path / "mon modèle (2).mlir").write_text(text, encoding, newline="\r\n")
    assert main(["compile", str(path), "--emit", "graph"]) == 0
    assert capfd.readouterr().out == text
