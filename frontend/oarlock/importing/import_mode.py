"""Whether the model that is being imported is to be trained."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Mode(NamedTuple):
    # What stops a gradient is then kept, and random numbers may be drawn.
    trains: bool = False
    keeps_dropout: bool = True


_MODE = ContextVar("mode", default=Mode())  # noqa: B039


def current() -> Mode:
    return _MODE.get()


@contextlib.contextmanager
def importing(mode: Mode) -> Iterator[None]:
    token = _MODE.set(mode)
    try:
        yield
    finally:
        _MODE.reset(token)
