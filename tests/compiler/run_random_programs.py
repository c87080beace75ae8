"""Compares compiled random programs with the interpreter: `make test-random`.

Many programs share one artifact, since much of the cost of compiling is fixed. A seed gives the
same program in any batch, so `--first SEED --count 1 --print` shows one that failed.
"""

import argparse
import multiprocessing
import sys
import time
import traceback
from dataclasses import dataclass

import numpy as np
from compiled import finish, load
from mixed_programs import BINDINGS, MixedGenerator, declare_dimensions

from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda import host_compiler
from oarlock_dialects import dtypes
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program, ProgramBuilder

# Batches take turns.
_VARIANTS = {"simt": ("simt", "simt:sm_80", "simt:warp64")}


@dataclass
class Batch:
    program: Program
    calls: list
    # For each output: its seed and its tolerance.
    outputs: list


def make_batch(seeds):
    with ProgramBuilder() as builder:
        dimensions = declare_dimensions(builder)
        builder.input("sizes", dimensions, dtypes.BOOL)
        generators, values, outputs = [], [], []
        for seed in seeds:
            generators.append(generator := MixedGenerator(builder, seed, dimensions))
            values += (own := generator.outputs())
            outputs += [(seed, generator.tolerance(value)) for value in own]
        program = finish(builder, values)
    calls = [
        [np.zeros(list(sizes.values()), bool), *(x for g in generators for x in g.call(sizes))]
        for sizes in BINDINGS
    ]
    return Batch(program, calls, outputs)


def difference(actual, expected, tolerance):
    """In words, or None."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    agrees = actual == expected
    if dtypes.is_float(expected.dtype):
        found, wanted = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1.0)
        agrees = np.isclose(found, wanted, 0, tolerance * scale, equal_nan=True)
    if agrees.all():
        return None
    first = tuple(np.argwhere(~agrees)[0].tolist())
    return (
        f"{(~agrees).sum()} of {actual.dtype} {actual.shape} differ: "
        f"{actual[first]} at {first}, not {expected[first]}"
    )


def mismatches(seeds, targets):
    """A line for each program and target that differ."""
    batch, found = make_batch(seeds), {}
    interpreter = Interpreter(batch.program)
    expected = [interpreter(*inputs) for inputs in batch.calls]
    for target in targets:
        model = load(batch.program.copy(), target, threads=2)
        for inputs, wanted in zip(batch.calls, expected, strict=True):
            for *pair, (seed, tolerance) in zip(model(*inputs), wanted, batch.outputs, strict=True):
                if words := difference(*pair, tolerance):
                    found.setdefault((seed, target), f"seed {seed} on {target}: {words}")
    return list(found.values())


def _report(seeds, targets, pipe):
    try:
        pipe.send(mismatches(seeds, targets))
    except Exception:
        pipe.send(traceback.format_exc(limit=-3))


def _failures(seeds, targets):
    """In a process of its own, and in halves if the batch fails as a whole."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_report, args=(seeds, targets, writing)
    )
    child.start()
    writing.close()
    try:
        outcome = reading.recv()
    except EOFError:
        outcome = "the process died"
    child.join()
    if isinstance(outcome, list):
        return outcome
    halves = (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]) if len(seeds) > 1 else ()
    found = [line for half in halves for line in _failures(half, targets)]
    return found or [f"seeds {seeds[0]} to {seeds[-1]} on {' or '.join(targets)}: {outcome}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--batch", type=int, default=50, help="programs in an artifact")
    parser.add_argument("--targets", nargs="+", default=["cpu", "simt"])
    parser.add_argument("--print", action="store_true", help="print the programs, and run none")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    if arguments.print:
        print(make_batch(seeds).program.text(locations=False))
        return 0
    # The backends are imported, and the emulator is built, once for all the children.
    for target in arguments.targets:
        pipeline.check_target(target)
    if any(target.startswith("simt") for target in arguments.targets):
        host_compiler.compile_for_host("", [], 32)
    failed, start = 0, time.monotonic()
    for done in range(0, len(seeds), arguments.batch):
        batch = seeds[done : done + arguments.batch]
        choices = [_VARIANTS.get(target, [target]) for target in arguments.targets]
        found = _failures(
            batch, [each[batch[0] // arguments.batch % len(each)] for each in choices]
        )
        failed += len(found)
        seconds = time.monotonic() - start
        print(*found, f"{done + len(batch)} programs, {failed} failures, {seconds:.0f} s", sep="\n")
        sys.stdout.flush()
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
