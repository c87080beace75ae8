"""Trains a small Llama on bytes of English under each recipe, and compares the losses with bf16's.

Artifacts and finished runs stay in a folder, so that the script goes on where it was stopped.
"""

from __future__ import annotations

import argparse
import json
import platform
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from curves import draw_curves
from numpy.typing import NDArray
from prose import more_prose
from safetensors.numpy import save_file
from timing import print_row, processor_name

import oarlock_runtime

BASELINE = "bf16"
# How far each mean validation loss may be above the baseline's.
GOALS = {"fp8-tensor": 0.01, "fp8-delayed": 0.01, "fp8": 0.01, "mxfp8": 0.01, "nvfp4": 0.04}
SEEDS = (0, 1, 2)

_STEPS, _WARM_UP, _PEAK_RATE = 500, 50, 1e-3
_BATCH, _WINDOW = 4, 128
_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "use_cache": False,
}
_INITIAL_DEVIATION = 0.02
# One in so many windows is held out.
_HELD_OUT = 10

Tokens = NDArray[np.int64]
Run = dict[str, Any]


def compile_steps(precisions: Sequence[str], folder: Path) -> None:
    import torch
    import transformers
    from compiling import ImportedModel

    import oarlock
    from oarlock.importing.request import Examples

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for seed in SEEDS:
        save_file(_initial_weights(shapes, seed), _weights_path(folder, seed))
    ids = torch.zeros(_BATCH, _WINDOW, dtype=torch.int64)
    optimizer = oarlock.optim.AdamW(
        _PEAK_RATE, (0.9, 0.95), weight_decay=0.1, max_grad_norm=1.0, no_decay=["*norm.weight"]
    )
    examples = Examples(kwargs={"input_ids": ids, "labels": ids.clone()})
    imported = ImportedModel(model, examples, optimizer)
    for name in precisions:
        imported.compile(oarlock.Recipe(name, wide=BASELINE)).save(folder / f"{name}.oar")


def _weights_path(folder: Path, seed: int) -> Path:
    return folder / f"seed{seed}.safetensors"


def _initial_weights(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng([seed, 0])
    return {
        name: random.standard_normal(shape, np.float32) * _INITIAL_DEVIATION
        if len(shape) > 1
        else np.ones(shape, np.float32)
        for name, shape in shapes.items()
    }


def _windows() -> tuple[Tokens, Tokens]:
    """To train on, and to validate on."""
    text = np.frombuffer(more_prose().encode(), np.uint8).astype(np.int64)
    windows = text[: len(text) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    is_held_out = np.arange(len(windows)) % _HELD_OUT == 0
    return windows[~is_held_out], windows[is_held_out]


def _batches(windows: Tokens) -> Tokens:
    return windows[: len(windows) // _BATCH * _BATCH].reshape(-1, _BATCH, _WINDOW)


def _shuffled_batches(windows: Tokens, seed: int) -> Iterator[Tokens]:
    random = np.random.default_rng([seed, 1])
    while True:
        yield from _batches(random.permutation(windows))


def train(precision: str, seed: int, folder: Path, threads: int | None) -> Run:
    """A seed gives every precision the same first weights and the same batches."""
    model = oarlock_runtime.load(
        folder / f"{precision}.oar", threads=threads, weights=_weights_path(folder, seed), seed=seed
    )
    training, held_out = _windows()
    losses, skipped, start = [], 0, time.process_time()
    for step, ids in zip(range(_STEPS), _shuffled_batches(training, seed), strict=False):
        share = min((step + 1) / _WARM_UP, (_STEPS - step) / (_STEPS - _WARM_UP))
        model.learning_rate = _PEAK_RATE * share
        losses.append(float(model(input_ids=ids, labels=ids)))
        skipped += not np.isfinite(model.gradient_norm)
    seconds = (time.process_time() - start) / _STEPS
    # A step that changes no weight gives the loss under the recipe's own forward pass.
    model.learning_rate = 0
    validation = [float(model(input_ids=ids, labels=ids)) for ids in _batches(held_out)]
    return {
        "validation": statistics.fmean(validation),
        "skipped": skipped,
        "seconds": seconds,
        "losses": losses,
    }


def _finished_run(precision: str, seed: int, folder: Path, threads: int | None) -> Run:
    path = folder / f"{precision}-seed{seed}.json"
    if not path.exists():
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(train(precision, seed, folder, threads)))
        partial.replace(path)
    run: Run = json.loads(path.read_text())
    return run


def _print_rows(runs: Mapping[str, Sequence[Run]], name: str) -> None:
    own, baseline = ([run["validation"] for run in runs[key]] for key in (name, BASELINE))
    excess = statistics.fmean(own) / statistics.fmean(baseline) - 1
    by_seed = [mine / theirs - 1 for mine, theirs in zip(own, baseline, strict=True)]
    comparison = ["", "", ""]
    if name != BASELINE:
        verdict = f"{GOALS[name]:.0%}: {'met' if abs(excess) <= GOALS[name] else 'missed'}"
        comparison = [f"{excess:+.2%}", ", ".join(f"{each:+.2%}" for each in by_seed), verdict]
    print_row(
        [
            f"`{name}`",
            f"{statistics.fmean(own):.4f}",
            f"{min(own):.4f} to {max(own):.4f}",
            *comparison,
            str(sum(run["skipped"] for run in runs[name])),
            f"{1000 * statistics.median(run['seconds'] for run in runs[name]):.0f}",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--folder", type=Path, default=Path("build/convergence"))
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    options = parser.parse_args()
    folder, precisions = options.folder, [BASELINE, *options.recipes]
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in precisions if not (folder / f"{name}.oar").exists()]:
        compile_steps(missing, folder)

    print(
        f"{_STEPS} steps of {_BATCH}x{_WINDOW} bytes from Python {platform.python_version()}'s "
        f"pydoc_data, for {len(SEEDS)} seeds, on {processor_name()}.\n"
    )
    comparison = [f"Over {BASELINE}", "By seed", "Goal"]
    print_row(["Precision", "Validation loss", "Range", *comparison, "Skipped", "CPU ms a step"])
    print_row(["---", *["---:"] * 7])
    runs: dict[str, list[Run]] = {}
    for name in precisions:
        runs[name] = [_finished_run(name, seed, folder, options.threads) for seed in SEEDS]
        _print_rows(runs, name)
    picture = folder / "convergence.svg"
    losses = {name: np.array([run["losses"] for run in each]) for name, each in runs.items()}
    picture.write_text(draw_curves(losses, BASELINE))
    print(f"\nThe curves are in {picture}.")


if __name__ == "__main__":
    main()
