"""Measures what compiling adds to PyTorch's export, and what a start and a call cost."""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import depth
import numpy as np
from depth import cpu_seconds
from workloads import MODELS, Workload

import oarlock

_STARTS = 20
_CALLS, _ROUNDS = 10_000, 15
_LLAMA_CONFIG = Path(__file__).with_name("llama3_8b")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", nargs="*", choices=MODELS, default=["bert", "smollm2"])
    parser.add_argument("--start", nargs="*", choices=MODELS, default=["minilm"])
    parser.add_argument(
        "--llama",
        nargs="*",
        metavar="TARGET",
        default=["cpu", "cuda:sm_90"],
        help="compile a model of Llama-3-8B's shape for these, without weights",
    )
    parser.add_argument(
        "--depth",
        nargs="*",
        choices=depth.MODELS,
        default=list(depth.MODELS),
        help="compile narrow models of these kinds with 8 layers, and with 80",
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        summaries = {}
        print("Seconds of CPU time, with child processes.\n")
        print("| model | imports and loading | torch.export | compiling and saving |")
        print("| --- | ---: | ---: | ---: |")
        for model in dict.fromkeys(options.compile + options.start):
            # A new process pays for every import, as the command does. It also keeps this one
            # small: a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(max_workers=1) as process:
                task = process.submit(_time_compiling, model, Path(folder, f"{model}.oar"))
                phases, summaries[model] = task.result()
            print(f"| {model} | {' | '.join(f'{s:.1f}' for s in phases)} |", flush=True)

        print(f"\noar-run from start to exit, the median of {_STARTS} runs with the file cached.\n")
        print("| model | input | ms | peak MB | weights + arena MB | ratio |")
        print("| --- | --- | ---: | ---: | ---: | ---: |")
        for model in options.start:
            workload = Workload(model)
            seconds, peak = _time_starting(workload, Path(folder, f"{model}.oar"))
            needed = summaries[model]["weight_bytes"] + summaries[model]["arena_bytes"]
            print(
                f"| {model} | {workload.size} | {1000 * seconds:.0f} | {peak / 1e6:.1f} "
                f"| {needed / 1e6:.1f} | {peak / needed:.2f} |"
            )

        print("\nThe whole command `oarlock compile --no-weights`, for Llama-3-8B's shape.\n")
        print("| target | precision | seconds | CPU seconds | peak MB | artifact MB |")
        print("| --- | --- | ---: | ---: | ---: | ---: |")
        for target in options.llama:
            path = Path(folder, "llama.oar")
            precision = "f32" if target.startswith("cpu") else "bf16"
            choices = ["--no-weights", "--target", target, "--precision", precision]
            seconds, usage = _measure("oarlock", "compile", _LLAMA_CONFIG, "-o", path, *choices)
            print(
                f"| {target} | {precision} | {seconds:.0f} | {usage.ru_utime + usage.ru_stime:.0f} "
                f"| {usage.ru_maxrss * 1024 / 1e6:.0f} | {path.stat().st_size / 1e6:.1f} |"
            )

        depth.print_growth(options.depth, Path(folder))

        microseconds = 1e6 * _time_calling(Path(folder, "trivial.oar"))
        print(f"\nA call of x + 1 on four floats from Python: {microseconds:.1f} microseconds.")


def _time_compiling(model: str, path: Path) -> tuple[list[float], dict[str, Any]]:
    """The CPU time before, in and after the export, and the artifact's summary."""
    marks = [cpu_seconds()]
    import torch

    export = torch.export.export

    def timed_export(*args: Any, **kwargs: Any) -> Any:
        marks.append(cpu_seconds())
        exported = export(*args, **kwargs)
        marks.append(cpu_seconds())
        return exported

    with mock.patch("torch.export.export", side_effect=timed_export) as spy:
        artifact = oarlock.compile(MODELS[model])
        artifact.save(path)
    marks.append(cpu_seconds())
    if spy.call_count != 1:
        raise RuntimeError(f"{model} was exported {spy.call_count} times, not once")
    return np.diff(marks).tolist(), artifact.summary()


def _time_starting(workload: Workload, path: Path) -> tuple[float, int]:
    """The median seconds, and the largest resident bytes."""
    inputs = path.with_suffix(".npz")
    np.savez(inputs, allow_pickle=False, **workload.inputs())
    runs = [_measure("oar-run", path, "--inputs", inputs) for _ in range(_STARTS)]
    peak = max(usage.ru_maxrss for _, usage in runs) * 1024
    return statistics.median(seconds for seconds, _ in runs), peak


def _time_calling(path: Path) -> float:
    """The seconds of one call, in the median round."""
    x = np.zeros(4, np.float32)
    oarlock.compile(lambda x: x + 1, (x,)).save(path)
    model = oarlock.load(path)
    return (
        statistics.median(timeit.repeat(lambda: model(x), number=_CALLS, repeat=_ROUNDS)) / _CALLS
    )


def _measure(program: str, *arguments: str | Path) -> tuple[float, resource.struct_rusage]:
    """The seconds from start to exit, and what the process used."""
    command = [Path(sys.executable).with_name(program), *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return time.perf_counter() - start, usage


if __name__ == "__main__":
    main()
