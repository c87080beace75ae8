"""Installs Oarlock as a user does, in a new environment, and runs it outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The checkout's own environment must not lend its tools.
    searched = environment["PATH"].split(os.pathsep)
    own = str(Path(sys.executable).parent)
    environment["PATH"] = os.pathsep.join(entry for entry in searched if entry != own)
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def from_wheel(programs, folder):
    # The checkout's build folder belongs to the editable install.
    build = f"--config-settings=build-dir={folder / 'build'}"
    run(programs / "pip", "wheel", "--no-deps", build, CHECKOUT, folder=folder)
    (wheel,) = folder.glob("oarlock-*.whl")
    return f"{wheel}[torch]"


def from_git(programs, folder):
    """This is the last commit, without any change that is not committed."""
    # The pip that comes with Python 3.11 refuses a URL that has no host.
    return f"oarlock[torch] @ git+{CHECKOUT.as_uri().replace('://', '://localhost', 1)}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_an_installation_compiles_and_runs_a_hub_model(requirement, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / "bin"
    tested_torch = f"torch=={version('torch').partition('+')[0]}"
    run(programs / "pip", "install", tested_torch, requirement(programs, tmp_path), folder=tmp_path)

    oarlock = programs / "oarlock"
    run(oarlock, "compile", MODEL, "-o", "minilm.oar", folder=tmp_path)
    answer = run(oarlock, "run", "minilm.oar", "--text", "An oar needs a lock", folder=tmp_path)
    assert "Embedding of 384 values" in answer
    assert "usage" in run(programs / "oar-run", "--help", folder=tmp_path)
    assert Path(
        run(programs / "python", "-c", "import oarlock; print(oarlock.__file__)", folder=tmp_path)
    ).is_relative_to(tmp_path)
    check_a_backend_in_cpp(programs, tmp_path)
    check_a_new_backend(programs, tmp_path)


def check_a_backend_in_cpp(programs, folder):
    """It builds against the installed headers, and its dialect loads beside Oarlock's."""
    package = shutil.copytree(CHECKOUT / "examples" / "backends" / "npu", folder / "npu")
    run(programs / "pip", "install", "oarlock[cpp]", "scikit-build-core", "lit", folder=folder)
    run(programs / "pip", "install", "--no-build-isolation", "--no-deps", package, folder=folder)
    run(programs / "lit", "lit_tests", folder=package)
    oarlock = programs / "oarlock"
    run(oarlock, "compile", MODEL, "--target", "npu", "-o", "npu.oar", folder=folder)
    answer = run(oarlock, "run", "npu.oar", "--text", "An oar needs a lock", folder=folder)
    assert "Embedding of 384 values" in answer


def check_a_new_backend(programs, folder):
    """The wheel has the template and the suite, which needs no pytest."""
    run(programs / "oarlock", "backend", "new", "chip", folder=folder)
    run(programs / "pip", "install", "--no-build-isolation", "--no-deps", "./chip", folder=folder)
    assert " 0 failed" in run(programs / "oarlock", "backend", "test", "chip", folder=folder)
