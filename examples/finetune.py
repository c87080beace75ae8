"""Fine-tunes a language model on a little text, saves it, and generates from the result.

    python examples/finetune.py [--model distilbert/distilgpt2] [--text notes.txt]

The folder that it writes also loads with transformers' `from_pretrained`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import oarlock

TEXT = """\
An oarlock is the pivot that holds an oar to the side of a boat. The rower pulls on the handle, \
the blade grips the water, and the oarlock passes the force on to the hull. Without one, an oar \
is only a long paddle. Keep it greased, and tie it to the boat, because a lost oarlock sinks at \
once. A careful rower carries a spare under the seat.
"""
BATCH, LENGTH, NEW_TOKENS = 4, 32, 24


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub id or a folder")
    parser.add_argument("--text", type=Path, help="a file to learn (default: a paragraph on oars)")
    parser.add_argument("--prompt", default="An oarlock is")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--precision", help="such as bf16 or fp8 (default: f32)")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    return parser.parse_args()


def train(step: oarlock.Model, tokens: np.ndarray, steps: int, peak_rate: float) -> None:
    generator = np.random.default_rng(0)
    for done in range(steps):
        # Runs of the text, which is taken to be a ring.
        starts = generator.integers(len(tokens), size=(BATCH, 1))
        batch = tokens.take(starts + np.arange(LENGTH), mode="wrap")
        step.learning_rate = peak_rate * (1 - done / steps)
        # The model shifts the labels itself.
        loss = step(input_ids=batch, labels=batch)
        if (done + 1) % max(1, steps // 10) == 0:
            print(f"step {done + 1}: loss {loss:.3f}", flush=True)


def main() -> None:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def encode(text: str) -> np.ndarray:
        return np.array(tokenizer.encode(text, add_special_tokens=False), np.int64)

    with tempfile.TemporaryDirectory() as folder:
        step, inference = Path(folder, "step.oar"), Path(folder, "inference.oar")
        optimizer = oarlock.optim.AdamW(lr=options.lr, max_grad_norm=1.0)
        oarlock.compile(options.model, optimizer=optimizer, precision=options.precision).save(step)
        model = oarlock.load(step)
        tokens = encode(options.text.read_text() if options.text else TEXT)
        train(model, tokens, options.steps, options.lr)
        model.save_weights(options.output)
        print(f"saved {options.output}")

        # One inference artifact serves the model and every fine-tuned version of it.
        oarlock.compile(options.model).save(inference)
        for label, weights in (("before", None), ("after", options.output)):
            model = oarlock.load(inference, weights=weights)
            (row,) = model.generate(encode(options.prompt)[None], NEW_TOKENS)
            print(f"{label}: {' '.join(tokenizer.decode(row).split())}")


if __name__ == "__main__":
    main()
