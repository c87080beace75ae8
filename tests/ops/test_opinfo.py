"""A seeded part of PyTorch's OpInfo samples. `make test-opinfo` runs them all.

Importing PyTorch's test package freezes its global flags, so that happens in another process.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import write_supported_ops

HERE = Path(__file__).parent


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_seeded_samples_match_or_are_refused_as_on_record():
    lines = map(str.split, run("run_opinfo.py", "--seed", "0").splitlines())
    counts = {title: cells for title, *cells in lines}
    samples, close = map(int, counts["all"][:2])
    assert close > samples / 2 > 50


@pytest.mark.slow
def test_planted_faults_are_found():
    run("-m", "opinfo.planted_faults")


@pytest.mark.slow
def test_gradients_and_complex_results_match():
    run("-m", "opinfo.gradients")


def test_the_page_of_supported_ops_is_current():
    written = (HERE.parents[1] / "docs/supported-ops.md").read_text()
    assert written == write_supported_ops.page() + "\n", "run `make docs`"
