"""Times decoding against transformers, and against the limit that memory's bandwidth sets."""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import interleaved_medians, print_row, processor_name
from workloads import TEXT_MODELS, Workload

import oarlock

_LANGUAGE_MODELS = ("gpt2", "smollm2")
# Processors differ in how many runs of memory they best read at once. The fastest is the limit.
_STREAMS = (1, 2, 3, 4, 6, 8)
_READS_IN_A_CALL = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_LANGUAGE_MODELS, default=["smollm2"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(
        f"Greedy decoding in f32 on {processor_name()}, with {options.threads} threads: "
        f"{options.new_tokens} tokens after {options.prompt_tokens}, less the prompt's time.\n"
    )
    speeds = ["limit tokens/s", "Oarlock tokens/s", "of the limit", "transformers tokens/s"]
    print_row(["model", "weights MB", "read GB/s", *speeds])
    print_row(["---", *["---:"] * 6])
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            print_row([name, *_measure(name, Path(folder), options)])


def _measure(name: str, folder: Path, options: argparse.Namespace) -> list[str]:
    artifact = oarlock.compile(TEXT_MODELS[name])
    artifact.save(folder / "model.oar")
    weight_bytes = artifact.summary()["weight_bytes"]
    model = oarlock.load(folder / "model.oar", threads=options.threads)
    peer = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODELS[name], dtype=torch.float32)
    prompt = Workload(name, sequence=options.prompt_tokens).inputs()["input_ids"]

    def ours(count: int) -> np.ndarray:
        return model.generate(prompt, count)

    def theirs(count: int) -> np.ndarray:
        tokens = torch.from_numpy(prompt)
        return peer.generate(tokens, max_new_tokens=count, do_sample=False).numpy()

    if not np.array_equal(tokens := ours(options.new_tokens), theirs(options.new_tokens)):
        sys.exit(f"{name}: Oarlock and transformers give different tokens")
    steps = tokens.shape[1] - prompt.shape[1] - 1
    read = _reader(folder, weight_bytes, options.threads)
    runs: dict[tuple[object, int], Callable[[], object]] = {
        (run, argument): functools.partial(run, argument)
        for run, arguments in ((ours, (1, steps + 1)), (read, _STREAMS), (theirs, (1, steps + 1)))
        for argument in arguments
    }
    seconds = interleaved_medians(runs, options.rounds, calls_in_a_turn=1)
    limit = _READS_IN_A_CALL / min(seconds[read, streams] for streams in _STREAMS)
    speed, peer_speed = (steps / (seconds[e, steps + 1] - seconds[e, 1]) for e in (ours, theirs))
    return [
        f"{weight_bytes / 1e6:.0f}",
        *(f"{figure:.1f}" for figure in (limit * weight_bytes / 1e9, limit, speed)),
        f"{speed / limit:.0%}",
        f"{peer_speed:.1f}",
    ]


def _reader(folder: Path, size: int, threads: int) -> Callable[[int], None]:
    source, library = Path(__file__).with_name("read_bandwidth.c"), folder / "read_bandwidth.so"
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    read_all = ctypes.CDLL(str(library)).read_all
    read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    data = np.ones(size, np.uint8)

    def read(streams: int) -> None:
        for _ in range(_READS_IN_A_CALL):
            read_all(data.ctypes.data, size, threads, streams)

    return read


if __name__ == "__main__":
    main()
