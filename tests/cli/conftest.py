import contextlib
import io
from typing import NamedTuple

import numpy as np
import pytest
from inspected_models import compiled_network, save_hostile
from tiny_models import SMALLEST_BERT, Tiny, save_tiny, save_vocabulary

from oarlock.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class CommandLine:
    """Runs `oarlock` in this process, which has already paid for the imports."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments) -> Outcome:
        self._capture.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *self._capture.readouterr())

    def output(self, *arguments) -> str:
        outcome = self(*arguments)
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    def refusal(self, *arguments) -> str:
        outcome = self(*arguments)
        assert (outcome.status, outcome.out) == (1, "")
        assert outcome.err.startswith("error: ")
        assert len(outcome.err.splitlines()) <= 6
        return outcome.err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandLine(capfd)


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_tiny(Tiny("BertModel", SMALLEST_BERT), folder)
    save_vocabulary(folder)
    return folder


@pytest.fixture(scope="session")
def bert(bert_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "bert.oar"
    assert main(["compile", str(bert_folder), "-o", str(path)]) == 0
    return path


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "network.oar"
    compiled_network().save(path)
    return path


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "model.py").write_text("y = x @ w  # </script><img src=x> \x1b[2J\n")
    return save_hostile(folder / "hostile.oar", folder / "model.py")


@pytest.fixture(scope="session")
def profiled(network):
    """The trace of 50 tokens, which is not the example's size, and what `bench` printed."""
    inputs, trace = network.with_name("inputs.npz"), network.with_name("trace.json")
    np.savez(inputs, ids=np.ones((1, 50), np.int64))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        options = [f"--inputs={inputs}", f"--trace={trace}", "--runs=3", "--threads=1"]
        assert main(["bench", str(network), *options]) == 0
    return trace, printed.getvalue()
