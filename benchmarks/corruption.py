"""Times GPT-2's training step with and without the checks for silent data corruption.

The two take turns, step by step. Each step checks other matmuls, so the figure is a mean.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import training_steps
from timing import print_row, processor_name, rotations

import oarlock
from oarlock.in_process.scratch import load_contents

_TITLES = {"plain": "without", "checked": "with"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--steps", type=int, default=32, metavar="N", help="timed ones, of each")
    options = parser.parse_args()
    inputs = training_steps.make_inputs("gpt2")
    steps = {name: _step(name == "checked", options.threads) for name in _TITLES}
    losses = {name: [float(step(**inputs))] for name, step in steps.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for name in rotations(list(steps), options.steps):
        start = time.perf_counter()
        losses[name].append(float(steps[name](**inputs)))
        seconds[name].append(time.perf_counter() - start)

    print(f"GPT-2's AdamW step in f32, on {options.threads} threads of {processor_name()}.\n")
    print_row(["checks", "mean ms", "median ms"])
    print_row(["---", "---:", "---:"])
    for name, title in _TITLES.items():
        figures = statistics.mean(seconds[name]), statistics.median(seconds[name])
        print_row([title, *(f"{1000 * figure:.1f}" for figure in figures)])
    plain = statistics.mean(seconds["plain"])
    costs = [(b - a) / plain for a, b in zip(seconds["plain"], seconds["checked"], strict=True)]
    error = statistics.stdev(costs) / len(costs) ** 0.5 if len(costs) > 1 else float("nan")
    print(f"\nThe checks cost {statistics.mean(costs):.1%}, with a standard error of {error:.1%}.")
    if losses["plain"] != losses["checked"]:
        sys.exit("The checks have changed the losses")


def _step(detects: bool, threads: int) -> oarlock.Model:
    artifact = oarlock.compile(
        training_steps.GPT2.hub_id,
        kwargs=training_steps.make_inputs("gpt2"),
        optimizer=oarlock.optim.AdamW(lr=1e-5),
        dropout=False,
        detect_corruption=detects,
        inspection=False,
    )
    return load_contents(artifact._contents, threads)


if __name__ == "__main__":
    main()
