"""Measures each recipe's perplexity on English prose, beside a PyTorch simulation of the recipe."""

from __future__ import annotations

import argparse
import math
import platform
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from compiling import ImportedModel
from prose import prose
from simulation import RECIPES, simulate
from timing import print_row

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
_WINDOW = 512
_WINDOWS = 8


class Figures(NamedTuple):
    perplexity: float
    simulated: float
    weight_bytes: int


class Subject:
    def __init__(self, hub_id: str, windows: int = _WINDOWS) -> None:
        self._imported = ImportedModel(hub_id)
        self._reference = transformers.AutoModelForCausalLM.from_pretrained(
            hub_id, dtype=torch.float32
        )
        tokens = transformers.AutoTokenizer.from_pretrained(hub_id)(prose(), verbose=False)
        every = torch.tensor(tokens["input_ids"]).unfold(0, _WINDOW, _WINDOW)
        if windows > len(every):
            raise SystemExit(f"the text has only {len(every)} windows")
        self._windows = every[:windows, None]

    def measure(self, precision: str) -> Figures:
        model, weight_bytes = self._imported.load(precision)
        peer = self._reference if precision == "f32" else simulate(self._reference, precision)
        return Figures(
            self._perplexity(lambda ids: torch.from_numpy(model(input_ids=ids)["logits"])),
            self._perplexity(lambda ids: peer(ids, use_cache=False).logits),
            weight_bytes,
        )

    @torch.no_grad()
    def _perplexity(self, logits_of: Callable[[torch.Tensor], torch.Tensor]) -> float:
        losses = [
            torch.nn.functional.cross_entropy(logits_of(ids)[0, :-1], ids[0, 1:]).item()
            for ids in self._windows
        ]
        return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--windows", type=int, default=_WINDOWS, help=f"of {_WINDOW} tokens each")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(
        f"Perplexity on {options.windows} windows of {_WINDOW} tokens from the prose in "
        f"Python {platform.python_version()}'s pydoc_data.\n"
    )
    ratios = ["over the simulation", "over f32", "weight bytes / f32's"]
    print_row(["model", "precision", "Oarlock", "PyTorch simulation", *ratios])
    print_row(["---", "---", *["---:"] * 5])
    for name in options.models:
        subject = Subject(MODELS[name], options.windows)
        wide = subject.measure("f32")
        for precision in ("f32", *options.recipes):
            figures = wide if precision == "f32" else subject.measure(precision)
            print_row([MODELS[name].partition("/")[2], precision, *_cells(figures, wide)])


def _cells(figures: Figures, wide: Figures) -> list[str]:
    return [
        f"{figures.perplexity:.2f}",
        f"{figures.simulated:.2f}",
        f"{figures.perplexity / figures.simulated - 1:+z.2%}",
        f"{figures.perplexity / wide.perplexity - 1:+z.2%}",
        f"{figures.weight_bytes / wide.weight_bytes:.3f}",
    ]


if __name__ == "__main__":
    main()
