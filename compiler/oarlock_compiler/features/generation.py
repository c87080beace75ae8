"""What a causal language model records for `generate`: its inputs' names, and its settings."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.artifact.words import WordWriter
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import STEP, Program

SECTION = "generation"
_SECTION_VERSION = 1
_ATTRIBUTE = "oar.generation"

# The dimension that counts the tokens in the cache.
PAST = "past"
# The inputs that the plain call lacks. The caches are `cache.0`, `cache.1` and so on.
POSITIONS = "position_ids"
PAST_MASK = "past_mask"
CACHE_PREFIX = "cache."


@dataclass(frozen=True)
class Generation:
    # The most tokens in a prompt and its continuation.
    max_length: int = 0
    end_tokens: Sequence[int] = ()
    # Negative if the model has none.
    pad_token: int = -1
    # Why the model cannot generate, if that is so.
    obstacle: str = ""

    @staticmethod
    def of(program: Program) -> Generation | None:
        """None unless the program is a causal language model."""
        if (text := program.get(_ATTRIBUTE)) is None:
            return None
        try:
            generation = Generation(**json.loads(text))
            generation.encode()
        except (AttributeError, TypeError, ValueError) as error:
            raise CompileError(f"the module's {_ATTRIBUTE} is not valid: {error}") from None
        return generation

    def record(self, program: Program) -> None:
        program.set(_ATTRIBUTE, json.dumps(vars(self), separators=(",", ":")))

    def encode(self) -> bytes:
        words = WordWriter()
        words.integer(_SECTION_VERSION)
        words.string(self.obstacle)
        words.integer(self.max_length)
        words.integer(self.pad_token)
        words.each(self.end_tokens, words.integer)
        return bytes(words.data)


def can_generate(program: Program) -> bool:
    generation = Generation.of(program)
    return generation is not None and not generation.obstacle


def drop_generation(program: Program) -> None:
    """Leaves only the plain call, once the step has been derived."""
    if can_generate(program):
        program.functions()[STEP].erase()
        del program.module.operation.attributes[_ATTRIBUTE]


def is_for_step_only(name: str) -> bool:
    """Of an input or a dimension of a program that can generate."""
    return name in (PAST, POSITIONS, PAST_MASK) or name.startswith(CACHE_PREFIX)


def limit_length(program: Program, max_length: int) -> None:
    generation = Generation.of(program)
    if generation is None or generation.obstacle:
        cause = generation.obstacle if generation else "it is no causal language model's checkpoint"
        raise CompileError(
            f"a maximum length bounds the cache, but the model cannot generate: {cause}"
        )
    if max_length > generation.max_length:
        raise CompileError(
            f"the maximum length {max_length} is more than the model's own, {generation.max_length}"
        )
    dataclasses.replace(generation, max_length=max_length).record(program)
