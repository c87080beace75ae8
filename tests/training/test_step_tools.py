"""The command line's tools, on a training step."""

import numpy as np
import pytest
from steps import compiled
from tiny_models import Tiny, save_tiny

import oarlock
from oarlock.cli.main import main

GPT2 = Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 16, "n_layer": 1, "n_head": 2})

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(GPT2, path := tmp_path_factory.mktemp("model"))
    return str(path)


@pytest.mark.parametrize("options", [["--no-dropout"], ["--mesh", "dp=2", "--sharding", "zero3"]])
def test_verify_does_not_blame_random_numbers(folder, options, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["verify", folder, "--optimizer", "adamw", *options]) == 0
    assert "apply-optimizer" in capsys.readouterr().out


def test_a_step_is_resumed_from_its_printed_graph(folder, capsys, tmp_path):
    options = ["--optimizer", "sgd", "--lr", "0.1", "--precision", "f16"]
    assert main(["compile", folder, *options, "--emit", "graph"]) == 0
    (path := tmp_path / "graph.mlir").write_text(capsys.readouterr().out)
    steps = compiled(path), compiled(folder, optimizer=oarlock.optim.SGD(0.1), precision="f16")
    tokens = np.arange(24).reshape(2, 12)
    resumed, direct = ([step(input_ids=tokens, labels=tokens) for _ in range(4)] for step in steps)
    assert resumed == direct
    assert resumed[-1] < resumed[0]
