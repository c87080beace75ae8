"""Times a GPT-2 training step in half of its arena, against the step that keeps everything."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from timing import print_row, processor_name, rotations
from workloads import Arrays, Workload

import oarlock

# So large that nothing is recomputed. The arena is still laid out as under any limit.
_AMPLE = "1TB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4, metavar="N")
    parser.add_argument("--sequence", type=int, default=512, metavar="N")
    parser.add_argument("--share", type=float, default=0.5, help="of the arena")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="timed steps of each")
    options = parser.parse_args()
    workload = Workload("gpt2", batch=options.batch, sequence=options.sequence)
    inputs = workload.inputs() | {"labels": workload.inputs()["input_ids"]}

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{n}.oar") for n, name in enumerate(("keeps all", "limited"))}
        whole = _compile(workload, inputs, _AMPLE, paths["keeps all"])
        limit = whole["bytes"] - whole["arena_bytes"] + int(options.share * whole["arena_bytes"])
        plans = {"keeps all": whole, "limited": _compile(workload, inputs, limit, paths["limited"])}
        steps = {name: oarlock.load(path, threads=options.threads) for name, path in paths.items()}

    losses: dict[str, list[float]] = {}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    grown = {}
    for name, step in steps.items():
        before = _resident_bytes()
        losses[name] = [float(step(**inputs))]
        grown[name] = _resident_bytes() - before
    for name in rotations(list(steps), options.rounds):
        start = time.perf_counter()
        losses[name].append(float(steps[name](**inputs)))
        seconds[name].append(time.perf_counter() - start)
    if any(step.variant for step in steps.values()):
        sys.exit("There is not enough free memory for the two steps")

    print(f"GPT-2 at {options.batch}x{options.sequence} with dropout and AdamW, in f32,", end=" ")
    print(f"on {options.threads} threads of {processor_name()}.\n")
    columns = ["holds MB", "arena MB", "first step takes MB", "median s", "time", "predicted"]
    print_row(["step", *columns])
    print_row(["---", *["---:"] * len(columns)])
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    for name, plan in plans.items():
        counts = (plan["bytes"], plan["arena_bytes"], grown[name])
        ratios = (medians[name] / medians["keeps all"], plan["relative_time"])
        cells = [
            *(f"{n / 1e6:.0f}" for n in counts),
            *(f"{x:.2f}" for x in (medians[name], *ratios)),
        ]
        print_row([name, *cells])
    if losses["limited"] != losses["keeps all"]:
        sys.exit(f"The losses differ: {losses}")
    print(f"\nAll {len(losses['limited'])} losses are the same, bit for bit.")


def _compile(workload: Workload, inputs: Arrays, limit: int | str, path: Path) -> dict[str, Any]:
    """Returns what the summary says of the first variant."""
    optimizer = oarlock.optim.AdamW(lr=1e-5)
    artifact = oarlock.compile(
        workload.hub_id, kwargs=inputs, optimizer=optimizer, memory_limit=limit, inspection=False
    )
    artifact.save(path)
    variant: dict[str, Any] = artifact.summary()["memory"]["variants"][0]
    return variant


def _resident_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon:"))


if __name__ == "__main__":
    main()
