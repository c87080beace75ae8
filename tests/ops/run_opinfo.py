"""Runs PyTorch's OpInfo samples through Oarlock, and fails on a wrong result or a crash."""

import argparse
import dataclasses
import fnmatch
import functools
import gc
import json
import random
import sys
import warnings
from pathlib import Path

import torch
from opinfo import core, core_calls, report
from opinfo.batches import judge
from opinfo.isolation import ChildDiedError, in_child, judge_apart, judge_or_die
from opinfo.report import Row
from opinfo.samples import DIRECT, ENTRIES, groups_of, samples_of
from tqdm import tqdm

# Stands for the calls of core_calls.py among the names of the entries.
_CORE_CALLS = "core-calls"
_SAMPLES_IN_A_MODEL, _ENTRIES_IN_A_FORK = 160, 12


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="entries to run, as in 'nn.functional.conv*'")
    parser.add_argument("--seed", type=int, help="run only --count samples, chosen by this seed")
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--results", type=Path, help="a folder that gets a file for each entry")
    parser.add_argument("--resume", action="store_true", help="keep the entries in --results")
    parser.add_argument("--record", action="store_true", help="rewrite opinfo/record.json")
    options = parser.parse_args()
    names = [*ENTRIES, _CORE_CALLS]
    for pattern in options.patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no entry matches {pattern!r}")
    if options.record and options.seed is not None:
        parser.error("--record needs all the samples of an entry; leave out --seed")
    patterns = options.patterns or ["*"]
    options.names = [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns)]
    return options


def _tied_samples(name):
    """An entry's samples, each with the core operators that it counts for."""
    if name == _CORE_CALLS:
        return [(sample, [sample.entry]) for sample in core_calls.samples()]
    # Only the first dtype counts, which is f32 unless the op takes no floats.
    first, *others = [samples_of(name, group) for group in groups_of(name)] or [[]]
    owners, direct = core.tie(first)
    return [
        *zip(first, owners, strict=True),
        *((sample, [sample.entry]) for sample in direct),
        *((sample, []) for samples in others for sample in samples),
    ]


def _chosen_samples(names, seed, count):
    """One sample from each of some entries, and a fifth of the count from the core calls."""
    chooser = random.Random(seed)
    direct = chooser.sample(core_calls.samples(), count // 5) if _CORE_CALLS in names else []
    entries = [name for name in names if name in ENTRIES and groups_of(name)]
    chosen = []
    for name in chooser.sample(entries, min(count - len(direct), len(entries))):
        samples = samples_of(name, chooser.choice(groups_of(name)))
        chosen += chooser.sample(samples, min(len(samples), 1))
    return [
        (sample, [sample.entry] if sample.group == DIRECT else []) for sample in chosen + direct
    ]


def _rows(tied, target, judging=judge_apart):
    rows = []
    for start in range(0, len(tied), _SAMPLES_IN_A_MODEL):
        batch = tied[start : start + _SAMPLES_IN_A_MODEL]
        outcomes = judging([sample for sample, _ in batch], target)
        for (x, owners), outcome in zip(batch, outcomes, strict=True):
            rows.append(Row(x.entry, x.group, x.number, x.describe(), owners, *outcome))
    return rows


def _entry_rows(name, options, judging):
    path = options.results and options.results / f"{name}.json"
    if path and options.resume and path.exists():
        return [Row(*fields) for fields in json.loads(path.read_text())]
    rows = _rows(_tied_samples(name), options.target, judging)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(list(map(dataclasses.astuple, rows))))
        path.with_suffix(".partial").replace(path)
    return rows


def _all_rows(options):
    """A fork is slow to start, so each batch gets its own only after a process has died."""

    def run(names, judging):
        return [row for name in names for row in _entry_rows(name, options, judging)]

    for start in tqdm(range(0, len(options.names), _ENTRIES_IN_A_FORK), disable=None):
        names = options.names[start : start + _ENTRIES_IN_A_FORK]
        try:
            yield from in_child(functools.partial(run, names, judge_or_die))
        except ChildDiedError:
            yield from run(names, judge_apart)


def _warm_up(target):
    """What is imported or cached on first use would otherwise be so again in every fork."""
    names = ("matmul", "lerp", "nn.functional.batch_norm", "linalg.inv", "masked_select")
    judge([samples_of(name, "f32")[1] for name in names], target)
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def main():
    options = _options()
    warnings.simplefilter("ignore")
    # A fork has none of its parent's threads.
    torch.set_num_threads(1)
    _warm_up(options.target)
    if options.seed is None:
        rows = list(_all_rows(options))
    else:
        rows = _rows(_chosen_samples(options.names, options.seed, options.count), options.target)
    if options.record:
        report.write_record(rows)
    is_complete = options.seed is None and not options.patterns
    problems = list(report.problems(rows, options.seed is None, is_complete))
    print(*problems, *report.summary(rows, is_complete), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
