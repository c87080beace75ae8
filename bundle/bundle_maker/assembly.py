"""Writes a bundle's folder: the script, the runtime's sources, and the artifacts."""

from __future__ import annotations

import fnmatch
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bundle_maker.primitives import compile_primitives
from bundle_maker.programs import compile_program, launched_kernels
from gpu_bundle.cases import all_cases
from gpu_bundle.declarations import Case
from gpu_bundle.installation import Failure, Manifest
from gpu_bundle.primitives import case_names
from oarlock_compiler.artifact.plan import Plan
from oarlock_compiler.driver import pipeline

_REPOSITORY = Path(__file__).resolve().parents[2]
_FILES = (
    "bundle/run.py",
    "bundle/CMakeLists.txt",
    "examples/c/run_on_zeros.c",
    "tests/primitives/primitive_checks.py",
    "tests/quantization/hard_values.py",
    "tests/quantization/reference.py",
)
_FOLDERS = ("bundle/gpu_bundle", "runtime")
_MOST_BYTES = 50_000_000


def make_bundle(
    destination: Path, device: str, is_small: bool, patterns: Sequence[str] = ("*",)
) -> int:
    """Returns its size in bytes. An earlier bundle is replaced only by a whole one."""
    pipeline.check_target(f"{device}:sm_90").require_tools()
    if destination.exists() and any(destination.iterdir()):
        # It refuses any other folder.
        Manifest.read(destination)
    cases = all_cases(is_small)
    names = _choose([*case_names(), *(case.name for case in cases)], patterns)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder = Path(scratch, "bundle")
        artifacts = folder / "artifacts"
        artifacts.mkdir(parents=True)
        _copy_sources(folder)
        chosen = [name for name in case_names() if name in names]
        primitives = compile_primitives(chosen, device, artifacts) if chosen else {}
        kernels = _compile([c for c in cases if c.name in names], device, is_small, artifacts)
        Manifest(device, is_small, _commit(), kernels, primitives).write(folder)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if size > _MOST_BYTES:
            raise Failure(f"the bundle has {size} bytes, and may have only {_MOST_BYTES}")
        if destination.exists():
            destination.rename(Path(scratch, "earlier"))
        folder.rename(destination)
    return size


def _choose(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise Failure(f"no case matches {pattern!r}")
        chosen.update(matches)
    return chosen


def _compile(
    cases: Sequence[Case], device: str, is_small: bool, folder: Path
) -> dict[str, list[str]]:
    """Returns the kernels that each case launches."""
    plans: dict[str, Plan] = {}
    kernels = {}
    for case in cases:
        for needed in case.programs:
            if needed.name not in plans:
                print(f"compiling {needed.name}", file=sys.stderr, flush=True)
                plans[needed.name] = compile_program(needed, device, is_small, folder)
        program = case.program
        calls = (launched_kernels(plans[program.name], program, sizes) for sizes in case.calls)
        kernels[case.name] = list(dict.fromkeys(kernel for call in calls for kernel in call))
        for wanted in case.launches:
            if not any(kernel.endswith(f"_{wanted}") for kernel in kernels[case.name]):
                launched = ", ".join(kernels[case.name])
                raise Failure(f"{case.name} is to check {wanted}, but launches only {launched}")
    return kernels


def _copy_sources(folder: Path) -> None:
    for name in _FILES:
        shutil.copy(_REPOSITORY / name, folder)
    left_out = shutil.ignore_patterns("__pycache__", "tests")
    for name in _FOLDERS:
        shutil.copytree(_REPOSITORY / name, folder / Path(name).name, ignore=left_out)
    nanobind = importlib.metadata.distribution("nanobind")
    shutil.copytree(str(nanobind.locate_file("nanobind")), folder / "nanobind", ignore=left_out)
    (folder / "nanobind" / "LICENSE").write_text(nanobind.read_text("licenses/LICENSE") or "")


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        done = subprocess.run(command, cwd=_REPOSITORY, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return done.stdout.strip()
