"""`oarlock bench`."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import time
import warnings

import numpy as np

from oarlock.cli.call import Call, prepare_call
from oarlock.cli.destinations import check_output_file
from oarlock.cli.formatting import format_seconds, format_shape, format_table
from oarlock.cli.ranks import decide_together, is_first_rank
from oarlock.files.npz import Arrays
from oarlock.inspection.profile import (
    Profile,
    Sample,
    median_samples,
    profile_of,
    profile_of_labels,
    untimed_samples,
)
from oarlock.inspection.profile_tables import profile_rows
from oarlock.inspection.record import Record
from oarlock.inspection.subject import Summary
from oarlock.inspection.terminal import show
from oarlock.inspection.trace import write_trace
from oarlock_compiler.inspection import SECTION
from oarlock_runtime import Error, Model

_WARM_UP_SECONDS = 0.3
_TIMED_SECONDS = 2.0
_FEWEST_RUNS = 5
_PROFILED_SECONDS = 0.5


def execute(options: argparse.Namespace) -> None:
    if options.gemms:
        # Only this needs the compiler, which is slow to import.
        from oarlock.cli import gemms

        gemms.execute(options)
        return
    if options.trace and is_first_rank(options):
        for source in filter(None, (options.artifact, options.inputs, options.weights)):
            check_output_file(options.trace, source)
    call = prepare_call(options)
    call.inputs = call.inputs or _made_up_inputs(call.model)
    with warnings.catch_warnings(record=True, action="always") as skips:
        _time_calls(options, call, runs=1, seconds=_WARM_UP_SECONDS)
        if options.runs:
            times = _time_calls(options, call, options.runs, seconds=0)
        else:
            times = _time_calls(options, call, _FEWEST_RUNS, _TIMED_SECONDS)
    if skips:
        more = f" ({len(skips) - 1} more were skipped)" * (len(skips) > 1)
        warnings.warn(f"{skips[0].message}{more}", stacklevel=1)

    shapes = ", ".join(f"{name} {format_shape(a.shape)}" for name, a in call.inputs.items())
    rows = [
        ("inputs", shapes or "none"),
        ("runs", str(len(times))),
        ("median", format_seconds(statistics.median(times))),
        ("fastest", format_seconds(min(times))),
        ("slowest", format_seconds(max(times))),
    ]
    show(format_table(rows))
    if options.profile or options.trace:
        profile = _profile(options, call)
        if options.trace and is_first_rank(options):
            write_trace(profile, options.artifact.name, options.trace)
        show(profile_rows(profile))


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


def _profile(options: argparse.Namespace, call: Call) -> Profile:
    runs: list[list[Sample]] = []
    deadline = time.perf_counter() + _PROFILED_SECONDS
    while len(runs) < (options.runs or _FEWEST_RUNS) or (
        not options.runs and decide_together(options, time.perf_counter() < deadline)
    ):
        runs.append(call.model._profile_run(call.inputs))
    samples, native = median_samples(runs), call.model._native
    if (section := native.section(SECTION)) is None:
        warnings.warn("no rates, as the artifact was compiled without inspection", stacklevel=1)
        return profile_of_labels(samples)
    record, summary = Record(section), json.loads(native.section("summary") or "{}")
    dimensions = record.dimensions_of({name: array.shape for name, array in call.inputs.items()})
    if summary.get("pipeline") and not is_first_rank(options):
        # Nobody sees this profile, but all ranks must ask for the same probes.
        samples = untimed_samples(record, dimensions)
    return _with_limits(options, profile_of(samples, record, summary, dimensions), summary)


def _with_limits(options: argparse.Namespace, profile: Profile, summary: Summary) -> Profile:
    # Only this needs the compiler, which is slow to import.
    from oarlock.api import public_errors
    from oarlock.inspection.probes import Probes

    agree = functools.partial(decide_together, options)
    probes = Probes(summary["target"], options.device, options.threads, summary["mesh"], agree)
    precisions = {each.precision for each in profile.steps if not each.step.on_cpu}
    largest = max((each.step.bytes for each in profile.steps), default=0)
    try:
        with public_errors():
            return profile.bounded_by(probes.measure(precisions, max(profile.footprint, largest)))
    except Error as error:
        warnings.warn(f"the limits could not be measured: {error}", stacklevel=1)
        return profile
