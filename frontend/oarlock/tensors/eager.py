"""Computes at once, and notes what it did for each derivative that is being taken."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from oarlock.tensors.routines import NUMBER, TENSOR, Builder, Form, Routine, routine_for
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import F64, I64, Array

_IS_DIFFERENTIATING = ContextVar("is_differentiating", default=False)


class Held:
    """An eager tensor's elements, which never change: a write gives the tensor others."""

    __slots__ = ("data", "quantized_from", "tapes")

    def __init__(self, data: Array, tapes: Sequence[Tape] = ()) -> None:
        self.data = data
        # Of the derivatives on whose variables it depends.
        self.tapes = tapes
        # Of codes: where the gradient of their dequantized values goes.
        self.quantized_from: Held | None = None

    @property
    def is_differentiated(self) -> bool:
        return any(tape.entries is not None for tape in self.tapes)


class Entry(NamedTuple):
    name: str
    routine: Routine
    operands: Sequence[Held]
    results: Sequence[Held | None]


class Tape:
    """It has entries only while its function runs, so a result that is kept keeps no others."""

    def __init__(self) -> None:
        self.entries: list[Entry] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[list[Entry]]:
        self.entries = []
        token = _IS_DIFFERENTIATING.set(True)
        try:
            yield self.entries
        finally:
            _IS_DIFFERENTIATING.reset(token)
            self.entries = None


def is_differentiating() -> bool:
    return _IS_DIFFERENTIATING.get()


class _Operands:
    """The data among a builder's arguments."""

    __slots__ = ("all", "borrowed")

    def __init__(self) -> None:
        self.all: list[Held] = []
        # Those whose arrays are the user's, who may write to them later.
        self.borrowed: list[Held] = []

    def form(self, item: Any, may_be_data: bool = False) -> Form:
        kind = type(item)
        if kind is Held:
            self.all.append(item)
            return TENSOR, item.data.shape, item.data.dtype
        if kind is list:
            return list, *map(self.form, item)
        if may_be_data and (kind is float or (kind is int and -(2**63) <= item < 2**63)):
            self.all.append(Held(np.asarray(item, F64 if kind is float else I64)))
            return NUMBER, (), self.all[-1].data.dtype
        if kind is float:
            return float, item.hex()
        if kind is slice:
            return slice, *map(self.form, (item.start, item.stop, item.step))
        if isinstance(item, np.ndarray):
            self.borrowed.append(Held(np.asarray(item)))
            return self.form(self.borrowed[-1])
        return kind, item


def call(
    name: str, build: Builder, arguments: Sequence[Any], numbers_as_data: bool = False
) -> list[Any]:
    """A `Held` for each of a builder's results. The arguments hold those, arrays and settings.

    With `numbers_as_data`, one routine serves for every value of the numbers among them.
    """
    found = _Operands()
    forms = [found.form(item, numbers_as_data) for item in arguments]
    routine, operands, borrowed = routine_for(build, (list, *forms)), found.all, found.borrowed
    tapes = {
        tape: tape.entries for held in operands for tape in held.tapes if tape.entries is not None
    }
    results: list[Held | None] = []
    for data in routine.run([held.data for held in operands]):
        if data is None:
            results.append(None)
            continue
        if borrowed and any(np.may_share_memory(data, held.data) for held in borrowed):
            data = data.copy()
        results.append(Held(data, tuple(tapes) if tapes and dtypes.is_inexact(data.dtype) else ()))
    if tapes and any(held and held.tapes for held in results):
        for held in borrowed:
            held.data = held.data.copy()
        for entries in tapes.values():
            entries.append(Entry(name, routine, operands, results))
    return results
