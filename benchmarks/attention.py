"""Times attention and its gradients under several masks, beside SDPA and FlexAttention."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import interleaved_medians, print_row, processor_name
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import oarlock

_HEADS, _DEPTH, _BLOCK = 8, 64, 128
_TOLERANCE = 1e-5
# From the positions of a query and a key, and each position's document.
Mask = Callable[[Any, Any, Any], Any]
Engines = dict[str, Callable[[], Any]]
MASKS: dict[str, Mask | None] = {
    "none": None,
    "causal": lambda i, j, ids: j <= i,
    "window of 512": lambda i, j, ids: (j <= i) & (i - j <= 512),
    "8 causal documents": lambda i, j, ids: (j <= i) & (ids[i] == ids[j]),
    "prefix of 1,024": lambda i, j, ids: (j <= i) | (j < 1024),
}


class Masked(torch.nn.Module):
    """As a model would write it: SDPA with a dense mask, and no word of its structure."""

    def __init__(self, mask: Mask | None) -> None:
        super().__init__()
        self._mask = mask

    def dense(self, ids: torch.Tensor) -> Any:
        position = torch.arange(len(ids))
        return self._mask and self._mask(position[:, None], position[None], ids)

    def forward(self, q: Any, k: Any, v: Any, ids: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, self.dense(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4, help="turns for each engine")
    parser.add_argument("--no-flex", action="store_true", help="spare its compile time")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    inputs = [torch.randn(1, _HEADS, options.length, _DEPTH) for _ in range(3)]
    inputs.append(torch.arange(options.length) * 8 // options.length)

    print(f"Median milliseconds in f32 on {options.threads} threads of {processor_name()}.")
    print(f"Attention over {options.length} tokens, with {_HEADS} heads of {_DEPTH}.\n")
    with torch.no_grad():
        _compare(_engines, ["SDPA", "FlexAttention"], inputs, options)
    # FlexAttention has no backward pass on the CPU.
    print("\nThe same, with the gradients by the queries, keys and values.\n")
    _compare(_training_engines, ["SDPA"], inputs, options)


def _compare(
    engines: Callable[..., Engines],
    names: list[str],
    inputs: list[Any],
    options: argparse.Namespace,
) -> None:
    runs = {
        (name, engine): run
        for name, mask in MASKS.items()
        for engine, run in engines(mask, inputs, options).items()
    }
    for (name, engine), run in runs.items():
        expected = np.asarray(runs[name, "SDPA"]())
        error = (np.abs(np.asarray(run()) - expected) / np.maximum(np.abs(expected), 1)).max()
        if not error <= _TOLERANCE:
            sys.exit(f"{engine} is off by {error:.1e} under the mask {name!r}")
    seconds = interleaved_medians(runs, options.rounds, calls_in_a_turn=2)

    print_row(["mask", "live tiles", "Oarlock", "over unmasked", *names, "best peer / Oarlock"])
    print_row(["---", *["---:"] * (4 + len(names))])
    for name, mask in MASKS.items():
        own, *peers = (seconds.get((name, engine), np.nan) for engine in ("Oarlock", *names))
        shares = [
            f"{share:.3f}"
            for share in (_live_share(mask, inputs[-1]), own / seconds["none", "Oarlock"])
        ]
        times = [f"{1000 * each:.1f}" for each in (own, *peers)]
        print_row(
            [name, shares[0], times[0], shares[1], *times[1:], f"{np.nanmin(peers) / own:.2f}"]
        )


def _loaded(source: Any, inputs: Sequence[Any], threads: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        oarlock.compile(source, tuple(inputs)).save(Path(folder, "attention.oar"))
        return oarlock.load(Path(folder, "attention.oar"), threads=threads)


def _engines(mask: Mask | None, inputs: list[Any], options: argparse.Namespace) -> Engines:
    """The peers' masks are built beforehand. Oarlock's time includes the analysis of its own."""
    module, (*operands, ids) = Masked(mask), inputs
    model, dense = _loaded(module, inputs, options.threads), module.dense(ids)
    engines = {
        "Oarlock": lambda: model(*inputs),
        "SDPA": lambda: scaled_dot_product_attention(*operands, dense),
    }
    if not options.no_flex:
        blocks = mask and create_block_mask(
            lambda batch, head, i, j: mask(i, j, ids), None, None, len(ids), len(ids), "cpu"
        )
        flex = torch.compile(flex_attention, dynamic=False)
        engines["FlexAttention"] = lambda: flex(*operands, block_mask=blocks)
    return engines


def _training_engines(mask: Mask | None, inputs: list[Any], options: argparse.Namespace) -> Engines:
    """SDPA is told of a causal mask, and then skips tiles too."""

    def gradients(cotangent: Any, q: Any, k: Any, v: Any, ids: Any) -> Any:
        position = oarlock.arange(options.length)
        visible = mask and mask(position[:, None], position[None], ids)
        return oarlock.vjp(lambda *xs: oarlock.attention(*xs, visible), q, k, v)[1](cotangent)

    cotangent = torch.randn_like(inputs[0])
    arrays = [x.numpy() for x in (cotangent, *inputs)]
    model = _loaded(gradients, arrays, options.threads)
    operands = [x.clone().requires_grad_() for x in inputs[:3]]
    is_causal = mask is MASKS["causal"]
    dense = None if is_causal else Masked(mask).dense(inputs[-1])

    def sdpa() -> Any:
        result = scaled_dot_product_attention(*operands, dense, is_causal=is_causal)
        return torch.autograd.grad(result, operands, cotangent)

    return {"Oarlock": lambda: model(*arrays), "SDPA": sdpa}


def _live_share(mask: Mask | None, ids: torch.Tensor) -> float:
    if mask is None:
        return 1.0
    tiles = Masked(mask).dense(ids).reshape(-1, _BLOCK, len(ids) // _BLOCK, _BLOCK)
    return float(tiles.any(3).any(1).float().mean())


if __name__ == "__main__":
    main()
