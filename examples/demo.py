"""Compiles a Hub model, runs it, and shows its error against PyTorch and its speed."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import oarlock

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "An oar needs a lock"
PATH = Path("minilm.oar")
TOLERANCE = 1e-4


def median_milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    print(f"Compiling {MODEL}", flush=True)
    start = time.perf_counter()
    oarlock.compile(MODEL).save(PATH)
    seconds = time.perf_counter() - start
    print(f"Wrote {PATH} ({PATH.stat().st_size / 1e6:.0f} MB) in {seconds:.0f} s")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    inputs = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    reference = transformers.AutoModel.from_pretrained(MODEL)
    model = oarlock.load(PATH)

    with torch.inference_mode():
        actual = model(**inputs)["last_hidden_state"]
        oarlock_time = median_milliseconds(lambda: model(**inputs))
        expected = reference(**inputs).last_hidden_state.numpy()
        pytorch_time = median_milliseconds(lambda: reference(**inputs))

    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"\n{TEXT!r} gives last_hidden_state {list(actual.shape)}")
    print(f"Error against PyTorch: {error:.1e} of the largest output")
    print(f"Oarlock {oarlock_time:.2f} ms, PyTorch {pytorch_time:.2f} ms")
    print(f'\nNext: .venv/bin/oarlock run {PATH} --text "{TEXT}"')
    if not error <= TOLERANCE:
        raise SystemExit(f"The error is above {TOLERANCE}")


if __name__ == "__main__":
    main()
