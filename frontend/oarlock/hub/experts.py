"""Has transformers write its mixtures of experts in the form that the compiler recognizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

# Each token gathers its experts' weights, which `recognize-experts` undoes.
GATHERING = "batched_mm"
# These compute the same. `eager` cannot be exported, and the others sort all tokens together,
# which hides that each can go to its experts on its own.
_EQUIVALENT = (None, "eager", "auto", "grouped_mm")


@contextlib.contextmanager
def gathering_experts() -> Iterator[None]:
    """Leaves the model's configuration, and any implementation of the user's own, as they are."""
    find = ALL_EXPERTS_FUNCTIONS.get_interface

    def choose(name: Any, default: Callable[..., Any]) -> Any:
        return find(GATHERING if name in _EQUIVALENT else name, default)

    with mock.patch.object(ALL_EXPERTS_FUNCTIONS, "get_interface", choose):
        yield
