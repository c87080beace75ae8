"""Follows docs/backend-tutorial.md in an environment of its own.

A block's first line names its file. In quoted code and in output, `...` stands for any text.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLES = CHECKOUT / "examples" / "backends"
PAGE = (CHECKOUT / "docs" / "backend-tutorial.md").read_text()
BLOCKS = re.findall(r"^```(.*?)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
FILES = [
    re.fullmatch(r"(?:#|//) (\S+)\n(.*)", text, re.DOTALL).groups()
    for kind, text in BLOCKS
    if not kind.startswith("console")
]


def pattern_of(quoted, gap):
    return gap.join(map(re.escape, quoted.split("...")))


def test_quoted_code_is_that_of_the_package():
    quotes = [(name, text) for name, text in FILES if name.startswith("npu/")]
    assert quotes
    for name, text in quotes:
        whole_lines = "(?m)^" + pattern_of(text, "(?s:.*?)")
        assert re.search(whole_lines, (EXAMPLES / name).read_text()), f"{name} lacks:\n{text}"


def environment_like_this(folder, without):
    """It has links to this one's packages, so what the page installs does not stay."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("platlib"))
    for entry in packages.iterdir():
        if not any(word in entry.name for word in ("__pycache__", *without)):
            (folder / packages.relative_to(sys.prefix) / entry.name).symlink_to(entry)
    for name in ("oarlock", "pip", "lit"):
        script = Path(sysconfig.get_path("scripts"), name).read_text().partition("\n")[2]
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\n{script}")
        (folder / "bin" / name).chmod(0o755)
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    return os.environ | {"PATH": path, "OARLOCK": str(CHECKOUT)}


@pytest.mark.parametrize(
    "is_whole", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "whole"]
)
def test_the_commands_print_what_the_page_says(is_whole, tmp_path):
    """The quick way leaves out the blocks marked `slow`, and uses the `npu` that is installed."""
    environment = environment_like_this(tmp_path / "venv", ["oarlock_npu"] if is_whole else [])
    if not is_whole:
        shutil.copytree(EXAMPLES / "npu" / "lit_tests", tmp_path / "npu" / "lit_tests")
    for name, text in FILES:
        if not name.startswith("npu/"):
            (tmp_path / name).write_text(text)

    kinds = ("console", "console slow") if is_whole else ("console",)
    transcript = "".join(text for kind, text in BLOCKS if kind in kinds)
    _, *steps = re.split(r"(?m)^\$ ", transcript)
    assert steps
    for command, *expected in map(str.splitlines, steps):
        result = subprocess.run(
            command,
            shell=True,
            cwd=tmp_path,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}"
        printed = iter(result.stdout.splitlines())
        for line in expected:
            is_found = any(re.fullmatch(pattern_of(line, ".*"), each) for each in printed)
            assert is_found, f"{command} does not print\n{line}\nbut\n{result.stdout}"
