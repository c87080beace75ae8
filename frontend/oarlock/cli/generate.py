"""`oarlock generate`."""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np

from oarlock.cli.call import load_model
from oarlock.files.assets import Assets
from oarlock.hub.chat import apply_chat_template, find_chat_template
from oarlock.hub.preprocessing import Tokenizer
from oarlock_runtime import Error
from oarlock_runtime._generation import Sampling

_DEFAULT_NEW_TOKENS = 128
# What a tokenizer makes of a character whose bytes have not all come yet.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def execute(options: argparse.Namespace) -> None:
    sampling = Sampling.checked(options.temperature, options.top_k, options.top_p, options.seed)
    model = load_model(options)
    # It says why a model cannot generate, which matters more than a missing tokenizer.
    model.generate(np.zeros((1, 1), np.int64), 0)
    assets = Assets(model._native.sections())
    tokenizer = Tokenizer(assets, "--prompt")
    template = None if options.raw else find_chat_template(assets)
    if template is None and options.system is not None:
        raise Error("--system needs a chat template, and the model has none or --raw leaves it out")
    if template is None:
        prompt = tokenizer.encode_one(options.prompt, add_special_tokens=True)
    else:
        chat = apply_chat_template(template, assets, options.system, options.prompt)
        prompt = tokenizer.encode_one(chat, add_special_tokens=False)

    room = model._native.max_length - len(prompt)
    count = options.max_new_tokens or max(1, min(_DEFAULT_NEW_TOKENS, room))
    stream = _Stream(tokenizer, prompt, "" if template else options.prompt)
    start = time.perf_counter()
    try:
        model._stream(np.array([prompt], np.int64), None, count, sampling, stream.receive)
    finally:
        stream.close()
    print(_describe_speed(len(prompt), start, stream.times), file=sys.stderr)


class _Stream:
    """Prints each token's text as soon as it is certain. That may depend on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], opening: str) -> None:
        self.times: list[float] = []
        self._tokenizer, self._opening = tokenizer, opening
        # The tokens last printed, and those that are waiting.
        self._context = prompt if opening else []
        self._waiting: list[int] = []

    def receive(self, tokens: list[int]) -> None:
        self.times.append(time.perf_counter())
        self._waiting += tokens
        text = self._waiting_text()
        is_certain = bool(text) and not text.endswith(_UNFINISHED)
        self._print(text if is_certain else "")
        if is_certain:
            self._context, self._waiting = self._waiting, []

    def close(self) -> None:
        if self.times:
            self._print(self._waiting_text() + "\n")

    def _waiting_text(self) -> str:
        before = self._tokenizer.decode(self._context, skip_special_tokens=True)
        whole = self._tokenizer.decode(self._context + self._waiting, skip_special_tokens=True)
        return whole[len(before) :]

    def _print(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        print(
            (self._opening + text).encode(encoding, "replace").decode(encoding), end="", flush=True
        )
        self._opening = ""


def _describe_speed(prompt_length: int, start: float, times: list[float]) -> str:
    """The first new token comes from reading the prompt, so it counts toward that."""
    reading = prompt_length / (times[0] - start)
    line = f"prompt: {prompt_length} tokens, {reading:.1f} tokens/s; new: {len(times)} tokens"
    if len(times) > 1:
        line += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    return line
