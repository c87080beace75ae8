"""Times Oarlock and its peers on the same models, interleaved in one run, and prints a table."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from importlib.metadata import version

import numpy as np
import torch
import transformers
from engines import ENGINES, Run
from pytorch_model import Reference
from timing import interleaved_medians, print_row, processor_name
from workloads import MODELS, Workload

_TITLES = {
    "oarlock": "Oarlock",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
}
_TOLERANCE = 1e-4


def main() -> None:
    options = _parse_arguments()
    silence_libraries()
    versions = ", ".join(f"{_TITLES[name]} {version(name)}" for name in options.engines)
    print(f"Median milliseconds in f32 on {options.threads} threads of {processor_name()}.")
    print(f"{versions}.\n")
    titles = [_TITLES[name] for name in options.engines]
    print_row(["model", "input", *titles, "Oarlock / best peer", "Oarlock's error"])
    print_row(["---", "---", *["---:"] * (len(titles) + 2)])
    for model in options.models:
        workloads = {
            (workload := Workload(model, batch, sequence)).size: workload
            for batch in options.batch
            for sequence in options.sequence
        }
        for workload in workloads.values():
            print_row([model, workload.size, *_measure(workload, options)])


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--batch", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument("--sequence", nargs="+", type=int, default=[128], metavar="N")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--rounds", type=int, default=8, metavar="N", help="turns for each engine")
    return parser.parse_args()


def _measure(workload: Workload, options: argparse.Namespace) -> list[str]:
    reference = Reference(workload)
    runs: dict[str, Run] = {}
    errors: dict[str, float] = {}
    for name in options.engines:
        _report(f"{workload.model}: preparing {_TITLES[name]}")
        runs[name] = ENGINES[name](workload, reference, options.threads)
        errors[name] = _relative_error(runs[name], reference)
        if not errors[name] <= _TOLERANCE:
            sys.exit(f"{_TITLES[name]} is off by {errors[name]:.1e} on {workload.model}")

    _report(f"{workload.model}: timing")
    medians = interleaved_medians(runs, options.rounds)
    _report("")
    peers = [seconds for name, seconds in medians.items() if name != "oarlock"]
    return [
        *(f"{1000 * seconds:.1f}" for seconds in medians.values()),
        f"{medians['oarlock'] / min(peers):.2f}" if peers and "oarlock" in medians else "",
        f"{errors['oarlock']:.0e}" if "oarlock" in errors else "",
    ]


def _relative_error(run: Run, reference: Reference) -> float:
    with torch.no_grad():
        expected = [output.numpy() for output in reference(*reference.example)]
    pairs = zip(run(), expected, strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def silence_libraries() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def _report(status: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{status}", end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
