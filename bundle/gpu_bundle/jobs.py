"""Everything that the script does in a worker."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

from gpu_bundle import primitives
from gpu_bundle.cases import all_cases
from gpu_bundle.declarations import Case
from gpu_bundle.executables import run_command
from gpu_bundle.installation import Installation
from gpu_bundle.isolation import Job
from gpu_bundle.subject import Subject

_PACKAGES = ("numpy", "ml_dtypes", "torch", "transformers", "safetensors", "triton")
_GPU_FACTS = "name,driver_version,memory.total,clocks.max.sm,power.limit"
_TORCH_THREADS = 4


def build_jobs(installation: Installation) -> list[Job]:
    """They run in order. oar-run's checks need only the first."""

    def build_c() -> dict[str, Any]:
        options = [f"-DPython_EXECUTABLE={sys.executable}"]
        options += [] if "CMAKE_BUILD_TYPE" in os.environ else ["-DCMAKE_BUILD_TYPE=Release"]
        run_command([cmake, "-S", installation.bundle, "-B", installation.build, *options])
        run_command([*build, "oar-run", "run_on_zeros"])
        return {}

    def build_python() -> dict[str, Any]:
        run_command([*build, "oarlock_runtime_native"])
        return {"prefix": installation.runtime().get_prefix()}

    beside_python = shutil.which("cmake", path=os.path.dirname(sys.executable))
    cmake = shutil.which("cmake") or beside_python or "cmake"
    cores = len(os.sched_getaffinity(0))
    build = [cmake, "--build", str(installation.build), f"--parallel={cores}", "--target"]
    return [Job("build/c", build_c, 90), Job("build/python", build_python, 120)]


def machine_job(installation: Installation) -> Job:
    def describe() -> dict[str, Any]:
        facts: dict[str, Any] = {"python": platform.python_version()}
        for package in _PACKAGES:
            found = importlib.metadata.distributions(name=package)
            facts[package] = next((each.version for each in found), None)
        if installation.torch_device == "cuda":
            facts["gpu"] = str(torch.cuda.get_device_properties(0))
            if shutil.which("nvidia-smi"):
                query = ["nvidia-smi", f"--query-gpu={_GPU_FACTS}", "--format=csv"]
                facts["nvidia-smi"] = run_command(query)
        print(facts)
        return facts

    return Job("machine", describe, 60)


def case_jobs(installation: Installation, seed: int, scratch: Path) -> tuple[list[Job], list[Job]]:
    """The checks, and the timings."""
    manifest = installation.manifest
    checks = [
        Job(name, functools.partial(primitives.check_primitive, installation, name), 30)
        for name in manifest.primitives
    ]
    timings: list[Job] = []
    for case in all_cases(manifest.is_small):
        if case.name in manifest.kernels:
            action = functools.partial(_run_case, installation, case, seed, scratch)
            (timings if case.is_timing else checks).append(Job(case.name, action, case.seconds))
    return checks, timings


def _run_case(installation: Installation, case: Case, seed: int, scratch: Path) -> dict[str, Any]:
    kernels = ", ".join(installation.manifest.kernels[case.name])
    print(f"artifacts/{case.program.name}.cu: {kernels}")
    torch.set_num_threads(min(_TORCH_THREADS, torch.get_num_threads()))
    # A case draws the same numbers whichever others run.
    torch.manual_seed(zlib.crc32(case.name.encode(), seed))
    with tempfile.TemporaryDirectory(dir=scratch) as folder, torch.no_grad():
        subject = Subject(case.program, installation, Path(folder))
        figures = case.procedure(subject, case.calls)
    return {**figures, "error": subject.worst_error}
