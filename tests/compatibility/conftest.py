import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.cli.main import main


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def oarlock_command(capfd):
    """Returns the status, the output and the errors."""
    return lambda *words: (main(list(map(str, words))), *capfd.readouterr())


@pytest.fixture
def oar_run():
    program = Path(sys.executable).with_name("oar-run")
    return lambda *words: subprocess.run([program, *words], capture_output=True, text=True)
