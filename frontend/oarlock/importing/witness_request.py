"""Lets `oarlock verify` ask the PyTorch importer for its witness, without importing torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.torch_import.witness import Witness

WITNESSES: ContextVar[list[Witness] | None] = ContextVar("witnesses", default=None)


@contextlib.contextmanager
def witnessing() -> Iterator[list[Witness]]:
    """Each import inside adds one."""
    found: list[Witness] = []
    token = WITNESSES.set(found)
    try:
        yield found
    finally:
        WITNESSES.reset(token)
