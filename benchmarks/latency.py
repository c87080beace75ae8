"""Times Oarlock and its peers on the same models, interleaved in one run, and prints a table."""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch
import transformers
from engines import DEFAULT_ENGINES, ENGINES, Run
from pytorch_model import Reference
from timing import interleaved_medians, print_row, processor_name
from workloads import HEADLINE_MODELS, MODELS, MODULES, Workload

# A workload, and the threads that run it.
Case = tuple[Workload, int]

_TOLERANCE = 1e-4
# A turn has as many timed calls as fit in this time, within these bounds.
_TURN_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.4, 1, 20


def main() -> None:
    options = _parse_arguments()
    silence_libraries()
    engines = [ENGINES[name] for name in options.engines]
    try:
        versions = ", ".join(f"{engine.title} {version(engine.package)}" for engine in engines)
    except PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed: `make iree` installs it")
    print(f"Median milliseconds in f32 on {processor_name()}.\n{versions}.\n")
    titles = [engine.title for engine in engines]
    print_row(["model", "input", "threads", *titles, "Oarlock / best peer", "Oarlock's error"])
    print_row(["---", "---", *["---:"] * (len(titles) + 3)])
    ratios = [ratio for case in _cases(options) if (ratio := _measure(*case, options))]
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *MODULES])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=DEFAULT_ENGINES)
    parser.add_argument("--batch", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument("--sequence", nargs="+", type=int, default=[128], metavar="N")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--rounds", type=int, default=8, metavar="N", help="turns for each engine")
    parser.add_argument(
        "--cliffs",
        action="store_true",
        help="the six models at batch 8, at other lengths and on one thread, and five other models",
    )
    return parser.parse_args()


def _cases(options: argparse.Namespace) -> Iterator[Case]:
    for model in options.models or ([*MODELS, *MODULES] if options.cliffs else HEADLINE_MODELS):
        shapes = [(batch, length) for batch in options.batch for length in options.sequence]
        cases = [(Workload(model, *shape), options.threads) for shape in shapes]
        if options.cliffs and model in HEADLINE_MODELS:
            shapes = [(1, 7), (1, 100), (1, 500)] * Workload(model).takes_text + [(8, 128)]
            cases = [(Workload(model, *shape), options.threads) for shape in shapes]
            cases.append((Workload(model), 1))
        # An image model is the same at every length.
        yield from {(case[0].size, case[1]): case for case in cases}.values()


def _measure(workload: Workload, threads: int, options: argparse.Namespace) -> float | None:
    """Prints a row, and returns Oarlock's time over the best peer's."""
    reference = Reference(workload)
    with torch.no_grad():
        expected = [output.numpy() for output in reference(*reference.example)]
    runs: dict[str, Run] = {}
    errors: dict[str, float] = {}
    for name in options.engines:
        _report(f"{workload.model}: preparing {ENGINES[name].title}")
        runs[name] = ENGINES[name].prepare(workload, reference, threads)
        pairs = zip(runs[name](), expected, strict=True)
        errors[name] = float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
        if not errors[name] <= _TOLERANCE:
            sys.exit(f"{ENGINES[name].title} is off by {errors[name]:.1e} on {workload.model}")

    _report(f"{workload.model}: timing")
    medians = interleaved_medians(runs, options.rounds, _calls_in_a_turn(runs[options.engines[0]]))
    _report("")
    peers = [seconds for name, seconds in medians.items() if ENGINES[name].package != "oarlock"]
    ratio = medians["oarlock"] / min(peers) if peers and "oarlock" in medians else None
    cells = [workload.model, workload.size, str(threads)]
    cells += [f"{1000 * seconds:.1f}" for seconds in medians.values()]
    cells.append(f"{ratio:.2f}" if ratio else "")
    print_row([*cells, f"{errors['oarlock']:.0e}" if "oarlock" in errors else ""])
    return ratio


def _calls_in_a_turn(run: Run) -> int:
    start = time.perf_counter()
    run()
    fitting = round(_TURN_SECONDS / (time.perf_counter() - start))
    return max(_FEWEST_CALLS, min(fitting, _MOST_CALLS))


def silence_libraries() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def _report(status: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{status}", end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
