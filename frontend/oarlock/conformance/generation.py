"""A tiny language model that generates: a second entry point, and a cache that grows in place."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mlir import ir

from oarlock.conformance.batches import compile_copy, fallbacks_of, judge
from oarlock.conformance.outcomes import FailureError, Outcome, Subject
from oarlock.conformance.workers import doing
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.features.generation import (
    CACHE_PREFIX,
    PAST,
    PAST_MASK,
    POSITIONS,
    Generation,
)
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F32, I64, Array
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, ProgramBuilder
from oarlock_dialects.tensors import shape
from oarlock_runtime import load

NAME = "models/generation"
_WIDTH, _VOCABULARY, _LONGEST = 16, 40, 64
_ROWS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 5, 20
# Of the largest logit. Within this of the best, either token is right.
_TIE = 1e-4


def build_decoder() -> Program:
    random = np.random.default_rng(0)
    with ProgramBuilder() as builder, Source(NAME).location():

        def weight(name: str, rows: int, columns: int = _WIDTH) -> ir.Value:
            return builder.weight(name, random.uniform(-1, 1, (rows, columns)).astype(F32))

        def embed(name: str, rows: int, indices: ir.Value) -> ir.Value:
            spread = ops.broadcast(indices, [*shape(indices), _WIDTH], [0, 1])
            return ops.gather(weight(name, rows), [spread, 2])

        batch = builder.dimension("batch", 1, _ROWS, 1)
        sequence = builder.dimension("sequence", 1, _LONGEST, 8)
        past = builder.dimension(PAST, 0, _LONGEST, 8)
        tokens, _, positions = (
            builder.input(name, [batch, sequence], I64)
            for name in ("input_ids", "attention_mask", POSITIONS)
        )
        builder.input(PAST_MASK, [batch, past], I64)
        caches = [builder.input(f"{CACHE_PREFIX}{n}", [batch, past, _WIDTH], F32) for n in (0, 1)]
        x = ops.elementwise(
            "add", embed("tokens", _VOCABULARY, tokens), embed("positions", _LONGEST, positions)
        )
        key, value = (
            ops.concat([cache, ops.matmul(x, weight(name, _WIDTH))], 1)
            for name, cache in zip(("key", "value"), caches, strict=True)
        )
        scores = [batch, sequence, past + sequence]
        mask = ops.compare("le", ops.iota(scores, 2), ops.broadcast(positions, scores, [0, 1]))
        x = ops.elementwise("add", x, ops.attention(x, key, value, 0.1, mask=mask))
        program = builder.finish({"logits": ops.matmul(x, weight("head", _WIDTH, _VOCABULARY))})
    Generation(_LONGEST).record(program)
    return program


def run_generation(subject: Subject) -> Iterator[Outcome]:
    start, program = time.monotonic(), build_decoder()
    contents = compile_copy(program, subject)
    with tempfile.TemporaryDirectory() as folder:
        write_artifact(contents, path := Path(folder, "decoder.oar"))
        doing("loading the artifact")
        model = load(path, subject.device)
    prompt = np.random.default_rng(0).integers(0, _VOCABULARY, (_ROWS, _PROMPT_TOKENS))
    doing("generating")
    tokens = model.generate(prompt, _NEW_TOKENS)
    doing("freeing the model")
    del model
    _require_likeliest(program, tokens)
    yield judge(NAME, None, fallbacks_of(contents), time.monotonic() - start)


def _require_likeliest(program: Program, tokens: Array) -> None:
    """The interpreter sees the whole text at once, with no cache."""
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    no_past = [np.zeros((_ROWS, 0), I64), *[np.zeros((_ROWS, 0, _WIDTH), F32)] * 2]
    (logits,) = Interpreter(program)(tokens, np.ones_like(tokens), positions, *no_past)
    for column in range(_PROMPT_TOKENS, _PROMPT_TOKENS + _NEW_TOKENS):
        for row, scores in enumerate(logits[:, column - 1]):
            if scores[tokens[row, column]] < scores.max() - _TIE * np.abs(scores).max():
                raise FailureError(
                    f"after a prompt of {_PROMPT_TOKENS} tokens, at [{row}, {column}] `generate` "
                    f"chose the token {tokens[row, column]}, expected {scores.argmax()}"
                )
