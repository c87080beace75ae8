"""`oarlock bench`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict

import numpy as np

from oarlock.cli.call import Call, prepare_call
from oarlock.cli.formatting import format_seconds, format_shape, format_table
from oarlock.cli.ranks import decide_together
from oarlock.npz import Arrays
from oarlock_runtime import Model

_WARM_UP_SECONDS = 0.3
_TIMED_SECONDS = 2.0
_FEWEST_RUNS = 5
_PROFILED_RUNS = 5
_KERNELS_SHOWN = 20


def execute(options: argparse.Namespace) -> None:
    if options.gemms:
        # Only this needs the compiler, which is slow to import.
        from oarlock.cli import gemms

        gemms.execute(options)
        return
    call = prepare_call(options)
    call.inputs = call.inputs or _made_up_inputs(call.model)
    _time_calls(options, call, runs=1, seconds=_WARM_UP_SECONDS)
    if options.runs:
        times = _time_calls(options, call, options.runs, seconds=0)
    else:
        times = _time_calls(options, call, _FEWEST_RUNS, _TIMED_SECONDS)

    shapes = ", ".join(f"{name} {format_shape(a.shape)}" for name, a in call.inputs.items())
    rows = [
        ("inputs", shapes or "none"),
        ("runs", str(len(times))),
        ("median", format_seconds(statistics.median(times))),
        ("fastest", format_seconds(min(times))),
        ("slowest", format_seconds(max(times))),
    ]
    print("\n".join(format_table(rows)))
    if options.profile:
        print("\n" + "\n".join(_profile(call)))


def _made_up_inputs(model: Model) -> Arrays:
    """Inputs of the example sizes. An integer is 1, which serves as index, mask and divisor."""
    random = np.random.default_rng(0)
    shapes = model._example_shapes()
    inputs: Arrays = {}
    for name, dtype, _, optional in model.inputs:
        if not optional:
            values = random.normal(size=shapes[name]) if "float" in dtype else np.ones(shapes[name])
            inputs[name] = np.asarray(values, dtype)
    return inputs


def _time_calls(options: argparse.Namespace, call: Call, runs: int, seconds: float) -> list[float]:
    """At least `runs` calls, and more until `seconds` have passed."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < runs or decide_together(options, time.perf_counter() < deadline):
        start = time.perf_counter()
        call.model._run(call.inputs)
        times.append(time.perf_counter() - start)
    return times


def _profile(call: Call) -> list[str]:
    runs = [call.model._profile_run(call.inputs) for _ in range(_PROFILED_RUNS)]
    seconds: dict[str, float] = defaultdict(float)
    labels: dict[str, list[str]] = defaultdict(list)
    for samples in zip(*runs, strict=True):
        kernel, label, _ = samples[0]
        seconds[kernel] += statistics.median(sample[2] for sample in samples)
        labels[kernel].append(label)

    total = sum(seconds.values()) or 1.0

    def row(time: float, launches: int, kernel: str, label: str) -> tuple[str, ...]:
        return f"{time / total:.1%}", format_seconds(time), str(launches), kernel, label

    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    rows = [row(seconds[k], len(labels[k]), k, labels[k][0]) for k in ranked[:_KERNELS_SHOWN]]
    if rest := ranked[_KERNELS_SHOWN:]:
        launches = sum(len(labels[kernel]) for kernel in rest)
        rows.append(row(sum(map(seconds.__getitem__, rest)), launches, f"{len(rest)} others", ""))
    header = ("share", "time", "launches", "kernel", "first launched by")
    return format_table([header, *rows], right=[0, 1, 2])
