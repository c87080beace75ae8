"""Times decoding in each precision, against peers and the limit that memory's bandwidth sets."""

from __future__ import annotations

import argparse
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from compiling import ImportedModel
from timing import interleaved_medians, print_row, processor_name
from workloads import TEXT_MODELS, Workload

_LANGUAGE_MODELS = ("gpt2", "smollm2")
_PRECISIONS = ("f32", "fp8-weights", "int8-weights", "nvfp4-weights")
_PEERS = ("llama.cpp", "transformers")
# Processors differ in how many runs of memory they best read at once. The fastest is the limit.
_STREAMS = (1, 2, 3, 4, 6, 8)
_READS_IN_A_CALL = 8
# The share of a quantized model's tokens that f32 must choose too. A broken one has next to none.
_LEAST_AGREEMENT = 0.5


class _Engine(NamedTuple):
    name: str
    precision: str
    weight_bytes: int
    # Takes a prompt and a number of tokens, and returns the prompt and its continuation.
    generate: Callable[[np.ndarray, int], np.ndarray]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_LANGUAGE_MODELS, default=["smollm2"])
    parser.add_argument("--precisions", nargs="+", default=list(_PRECISIONS), metavar="P")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "llama.cpp" in options.peers and not importlib.util.find_spec("llama_cpp"):
        print("llama.cpp is left out; `make llama-cpp` builds it.", file=sys.stderr)
        options.peers.remove("llama.cpp")

    print(
        f"Greedy decoding on {processor_name()}, with {options.threads} threads: "
        f"{options.new_tokens} tokens after {options.prompt_tokens}, less the prompt's time."
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            _measure(name, Path(folder), options)


def _engines(
    name: str, reference: Any, folder: Path, options: argparse.Namespace
) -> Iterator[_Engine]:
    imported = ImportedModel(TEXT_MODELS[name])
    for precision in options.precisions:
        model, weight_bytes = imported.load(precision, options.threads)
        yield _Engine("Oarlock", precision, weight_bytes, model.generate)

    if "llama.cpp" in options.peers and reference.config.model_type == "llama":
        from llama_cpp_peer import Decoder, write_gguf

        write_gguf(reference, path := folder / f"{name}.gguf")
        length = options.prompt_tokens + options.new_tokens
        for title, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True)):
            decoder = Decoder(path, options.threads, length, flash)
            yield _Engine(title, "Q8_0", decoder.weight_bytes, decoder.generate)

    def generate(prompt: np.ndarray, count: int) -> np.ndarray:
        tokens = torch.from_numpy(prompt)
        return reference.generate(tokens, max_new_tokens=count, do_sample=False).numpy()

    if "transformers" in options.peers:
        yield _Engine("transformers", "f32", 4 * reference.num_parameters(), generate)


def _measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        TEXT_MODELS[name], dtype=torch.float32
    )
    prompt = Workload(name, sequence=options.prompt_tokens).inputs()["input_ids"]
    engines = list(_engines(name, reference, folder, options))
    agreements, steps = {}, {}
    runs: dict[tuple[object, int], Callable[[], object]] = {}
    for engine in engines:
        tokens = engine.generate(prompt, options.new_tokens)
        agreements[engine] = _agreement(reference, tokens, options.prompt_tokens)
        if agreements[engine] < (1 if engine.precision == "f32" else _LEAST_AGREEMENT):
            sys.exit(f"{name}: {engine.name} in {engine.precision} gives wrong tokens")
        steps[engine] = tokens.shape[1] - options.prompt_tokens - 1
        for count in (1, steps[engine] + 1):
            runs[engine, count] = functools.partial(engine.generate, prompt, count)
    read_bytes = max(engine.weight_bytes for engine in engines)
    read = _reader(folder, read_bytes, options.threads)
    runs |= {(read, streams): functools.partial(read, streams) for streams in _STREAMS}

    seconds = interleaved_medians(runs, options.rounds, calls_in_a_turn=1)
    bandwidth = read_bytes * _READS_IN_A_CALL / min(seconds[read, n] for n in _STREAMS)
    speeds = {e: steps[e] / (seconds[e, steps[e] + 1] - seconds[e, 1]) for e in engines}
    bases = {
        "over Oarlock's f32": [e for e in engines if (e.name, e.precision) == ("Oarlock", "f32")],
        "over llama.cpp's best": [e for e in engines if e.precision == "Q8_0"],
    }
    best = {title: max(map(speeds.get, among)) for title, among in bases.items() if among}

    print(f"\n{name}, at a read bandwidth of {bandwidth / 1e9:.1f} GB/s:\n")
    figures = ["weights MB", "tokens/s", "of the limit", *best, "f32's choice"]
    print_row(["engine", "precision", *figures])
    print_row(["---", "---", *["---:"] * len(figures)])
    for engine, speed in speeds.items():
        cells = [
            f"{engine.weight_bytes / 1e6:.0f}",
            f"{speed:.1f}",
            f"{speed * engine.weight_bytes / bandwidth:.0%}",
            *(f"{speed / base:.2f}" for base in best.values()),
            f"{agreements[engine]:.0%}",
        ]
        print_row([engine.name, engine.precision, *cells])


@torch.no_grad()
def _agreement(reference: Any, tokens: np.ndarray, prompt_length: int) -> float:
    """The share of the new tokens that transformers in f32 chooses too, given those before."""
    chosen = reference(torch.from_numpy(tokens[:, :-1])).logits.argmax(-1).numpy()
    return float(np.mean((chosen == tokens[:, 1:])[:, prompt_length - 1 :]))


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
