from typing import NamedTuple

import pytest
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
