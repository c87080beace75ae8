"""The checks that run a program with no Python in the process."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_bundle.comparison import by_name, to_numpy
from gpu_bundle.declarations import Sizes
from gpu_bundle.installation import Failure
from gpu_bundle.subject import Subject

_CLEAN_SUMMARY = re.compile(r"SUMMARY: 0 (errors|hazards)")


@dataclass(frozen=True)
class OarRun:
    """Runs oar-run, under this tool of compute-sanitizer unless the device is simt."""

    tool: str | None = None

    def __call__(self, subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
        given, taken = subject.folder / "inputs.npz", subject.folder / "outputs.npz"
        command: list[str | Path] = [subject.installation.executable("oar-run"), subject.artifact]
        command += ["--inputs", given, "--outputs", taken]
        command += ["--weights", subject.weights] if subject.weights else []
        tool = self.tool if subject.installation.manifest.device == "cuda" else None
        if tool:
            command[:0] = [_find_sanitizer(), "--tool", tool, "--error-exitcode", "3"]
        for sizes in calls:
            inputs = subject.draw(sizes)
            np.savez(given, **{name: to_numpy(x) for name, x in inputs.items()})
            said = run_command(command)
            if tool and not _CLEAN_SUMMARY.search(said):
                raise Failure(f"{tool} did not say that it found nothing")
            with np.load(taken) as outputs:
                subject.verify(dict(outputs), inputs)
        return {"sanitizer": tool}


def c_example(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """The example links the shared library, runs on zeros, and prints how f32 outputs start."""
    said = run_command([subject.installation.executable("run_on_zeros"), subject.artifact])
    zeros = {name: torch.zeros(shape) for name, shape in subject.model._example_shapes().items()}
    expected = [x.flatten()[0].item() for x in by_name(subject.module(**zeros)).values()]
    found = [float(value) for value in re.findall(r"starting with (\S+)", said)]
    if len(found) != len(expected) or not np.allclose(found, expected, rtol=1e-4, atol=1e-6):
        raise Failure(f"the outputs start with {found}, not {expected}")
    return {}


def run_command(command: Sequence[str | Path]) -> str:
    """Returns what it printed. That also goes to the log at once, in case it hangs."""
    print(shlex.join(map(str, command)))
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            print(line, end="")
            lines.append(line)
    if process.returncode != 0:
        telling = (line for line in lines if re.search("error|oar-run:", line, re.IGNORECASE))
        cause = next(telling, "".join(lines[-1:])).strip("= \n")
        raise Failure(f"{Path(command[0]).name} ended with status {process.returncode}: {cause}")
    return "".join(lines)


def _find_sanitizer() -> str:
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if found is None:
        raise Failure(f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    return found
