#!/usr/bin/env python3
"""Builds Oarlock's runtime, checks its GPU code against PyTorch, and times it."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

STARTED = time.monotonic()
BUNDLE = Path(__file__).resolve().parent
# The checks may not take the timings' share of the time.
TIMINGS_SHARE = 0.35


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> float:
        if not 0 < float(text) < 1e6:
            raise ValueError(text)
        return float(text)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="the folder for the log and figures")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'matmul/wgmma*'")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="such as 'timing/*'")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    add("--deadline", type=positive, default=450, help="seconds for the whole run (default: 450)")
    add("--patience", type=positive, default=1, help="multiplies each case's time limit")
    add("--workers", type=positive, help="checks at a time (default: half the cores, up to 8)")
    add("--seed", type=int, default=random.randrange(10**6), help="for inputs and weights")
    add("--build", type=Path, help="build the runtime here, and keep it for the next run")
    add("--torch-device", choices=["cuda", "cpu"], help="default: cuda, unless it is for simt")
    return parser.parse_args()


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    # Only now, so that --help answers at once.
    from gpu_bundle import jobs
    from gpu_bundle.installation import Failure, Installation, Manifest
    from gpu_bundle.isolation import Job, run_jobs
    from gpu_bundle.report import Report

    def is_chosen(job: Job) -> bool:
        only, skip = (
            any(fnmatch.fnmatchcase(job.name, pattern) for pattern in patterns)
            for patterns in (arguments.only, arguments.skip)
        )
        return only and not skip

    try:
        manifest = Manifest.read(BUNDLE)
    except Failure as failure:
        sys.exit(f"run.py: {failure}")
    torch_device = arguments.torch_device or ("cuda" if manifest.device == "cuda" else "cpu")
    build = (arguments.build or scratch / "build").resolve()
    installation = Installation(BUNDLE, manifest, build, torch_device)
    checks, timings = jobs.case_jobs(installation, arguments.seed, scratch)
    for pattern in arguments.only:
        if not fnmatch.filter((job.name for job in checks + timings), pattern):
            sys.exit(f"run.py: no case matches {pattern!r}; --list names them")
    checks, timings = list(filter(is_chosen, checks)), list(filter(is_chosen, timings))
    if not checks + timings:
        sys.exit("run.py: --skip leaves no case")
    if arguments.list:
        print(*(job.name for job in checks + timings), sep="\n")
        return True

    setting = {name: getattr(manifest, name) for name in ("device", "is_small", "commit")}
    report = Report(arguments.out, setting | {"torch_device": torch_device, "seed": arguments.seed})
    workers = max(1, int(arguments.workers or min(8, len(os.sched_getaffinity(0)) // 2)))
    for phase, count, share in (
        (jobs.build_jobs(installation), 1, 1),
        ([jobs.machine_job(installation), *checks], workers, 1 - TIMINGS_SHARE * bool(timings)),
        (timings, 1, 1),
    ):
        phase = [dataclasses.replace(j, seconds=j.seconds * arguments.patience) for j in phase]
        for result in run_jobs(phase, count, STARTED + share * arguments.deadline, scratch):
            report.add(result)
    report.finish(time.monotonic() - STARTED)
    return report.has_passed


def main() -> None:
    arguments = parse_arguments()
    # Otherwise asking whether there is a GPU starts CUDA, which no later fork could use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Leaving by an exception stops the workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("run.py: terminated"))
    try:
        with tempfile.TemporaryDirectory(prefix="oarlock-", ignore_cleanup_errors=True) as scratch:
            has_passed = run(arguments, Path(scratch))
    except (ModuleNotFoundError, OSError) as error:
        sys.exit(f"run.py: {error}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
