"""Times training steps against PyTorch, and measures their peak memory.

Each engine has a process of its own, and they take turns.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import training_steps
from timing import print_row, processor_name, rotations, timed_turn
from workloads import Arrays

_TITLES = {"oarlock": "Oarlock", "eager": "PyTorch", "compiled": "torch.compile"}
# For each model, the timed steps in a turn and the turns. Longer steps need fewer.
_TURNS = {"gpt2": (2, 4), "pinn": (40, 8)}
_COMPARED_LOSSES = 5
_TOLERANCE = 1e-3
_PROCESSES = multiprocessing.get_context("spawn")


@dataclass
class _Record:
    """All that an engine has measured so far."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    # What the process held once it had imported the engine's libraries.
    library_bytes: int = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_TURNS, default=list(_TURNS))
    parser.add_argument("--engines", nargs="+", choices=_TITLES, default=list(_TITLES))
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--rounds", type=int, metavar="N", help="turns for each engine")
    options = parser.parse_args()
    print(f"AdamW steps in f32 on {options.threads} threads of {processor_name()},", end=" ")
    print(f"with PyTorch {version('torch')}.\n")
    columns = ["median ms", "over Oarlock", "peak MB", "less libraries", "loss differs by"]
    print_row(["model", "engine", *columns])
    print_row(["---", "---", *["---:"] * len(columns)])
    for model in options.models:
        # torch.compile takes no derivative of a derivative.
        engines = [name for name in options.engines if (model, name) != ("pinn", "compiled")]
        _report(model, _measure(model, engines, options.threads, options.rounds))


def _measure(
    model: str, engines: list[str], threads: int, rounds: int | None
) -> dict[str, _Record]:
    inputs, records = training_steps.make_inputs(model), {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, "step.oar")
        pipes = {}
        # The peers get ready while Oarlock compiles.
        for name in sorted(engines, key=lambda name: name == "oarlock"):
            if name == "oarlock":
                with _process(_compile, model, inputs, path) as compiler:
                    _receive(compiler, name)
            pipes[name] = stack.enter_context(_process(_serve, name, model, inputs, path, threads))
        for name in engines:
            records[name] = _receive(pipes[name], name)
        for name in rotations(engines, rounds or _TURNS[model][1]):
            pipes[name].send(_TURNS[model][0])
            records[name] = _receive(pipes[name], name)
    return records


@contextmanager
def _process(function: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    except BaseException:
        process.terminate()
        raise
    finally:
        ours.close()
        process.join()


def _receive(pipe: Connection, engine: str) -> _Record:
    try:
        record: _Record = pipe.recv()
    except EOFError:
        sys.exit(f"{_TITLES[engine]} failed; --engines leaves it out")
    return record


def _compile(pipe: Connection, model: str, inputs: Arrays, path: Path) -> None:
    training_steps.compile_step(model, inputs, path)
    pipe.send(_Record())


def _serve(
    pipe: Connection, engine: str, model: str, inputs: Arrays, path: Path, threads: int
) -> None:
    """Takes a turn for each request, until the pipe is closed."""
    warnings.simplefilter("ignore")
    training_steps.import_libraries(model, is_pytorch=engine != "oarlock")
    record = _Record(library_bytes=_memory("VmRSS"))
    if engine == "oarlock":
        step = training_steps.oarlock_step(path, inputs, threads)
    else:
        step = training_steps.pytorch_step(model, inputs, threads, engine == "compiled")
    record.losses.append(step())
    # Resets the peak, so that loading and compiling do not count.
    Path("/proc/self/clear_refs").write_text("5")
    while True:
        pipe.send(record)
        try:
            count = pipe.recv()
        except EOFError:
            return
        record.seconds += timed_turn(lambda: record.losses.append(step()), count)
        record.peak_bytes = _memory("VmHWM")


def _memory(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


def _report(model: str, records: dict[str, _Record]) -> None:
    medians = {name: statistics.median(record.seconds) for name, record in records.items()}
    expected = np.array(records.get("eager", next(iter(records.values()))).losses)
    errors = {}
    for name, record in records.items():
        errors[name] = np.abs(record.losses / expected - 1)[:_COMPARED_LOSSES].max()
        cells = [
            f"{1000 * medians[name]:.1f}",
            f"{medians[name] / medians['oarlock']:.2f}" if "oarlock" in medians else "",
            f"{record.peak_bytes / 1e6:.0f}",
            f"{(record.peak_bytes - record.library_bytes) / 1e6:.0f}",
            f"{errors[name]:.0e}" if errors[name] else "",
        ]
        print_row([model, _TITLES[name], *cells])
    for name, error in errors.items():
        if not error <= _TOLERANCE:
            sys.exit(f"The losses of {_TITLES[name]} are off by {error:.1e} on {model}")


if __name__ == "__main__":
    main()
