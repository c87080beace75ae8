"""Gives each call a context that no other thread is using."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from oarlock_runtime import _native

_Result = TypeVar("_Result")
_Method = Callable[[_native.Context, list[object]], _Result]


class ContextPool:
    """As many contexts as there have been calls at one time."""

    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self._idle: list[_native.Context] = []

    def call(self, method: _Method[_Result], inputs: list[object]) -> _Result:
        # pop and append are atomic, so there is no lock for a fork to inherit.
        try:
            context = self._idle.pop()
        except IndexError:
            context = _native.Context(self._model)
        try:
            return method(context, inputs)
        finally:
            self._idle.append(context)


class SharedContext:
    """The one context of a model with state. Calls take turns."""

    def __init__(self, model: _native.Model) -> None:
        self.context = _native.Context(model)
        # A signal's handler that saves the state may find its own thread holding this.
        self.lock = threading.RLock()
        with _registry_lock:
            _registry.add(self)

    def call(self, method: _Method[_Result], inputs: list[object]) -> _Result:
        with self.lock:
            return method(self.context, inputs)


_registry: weakref.WeakSet[SharedContext] = weakref.WeakSet()
_registry_lock = threading.Lock()
_held_for_fork: list[threading.RLock] = []


def _wait_for_calls() -> None:
    """A child must inherit neither a held lock nor state that is half updated."""
    _registry_lock.acquire()
    for shared in _registry:
        shared.lock.acquire()
        _held_for_fork.append(shared.lock)


def _resume_calls() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registry_lock.release()


os.register_at_fork(
    before=_wait_for_calls, after_in_parent=_resume_calls, after_in_child=_resume_calls
)
