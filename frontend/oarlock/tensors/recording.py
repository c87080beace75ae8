"""The trace in progress: the user's line for each op, and the arrays that became weights."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import NoReturn, cast

import numpy as np
from mlir import ir

from oarlock.op_builders import scope
from oarlock_compiler.features.parameters import Naming
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_runtime import Error

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CURRENT: ContextVar[Recording] = ContextVar("recording")


class Recording:
    def __init__(self, named_arrays: Mapping[str, Array]) -> None:
        self._names = {id(array): name for name, array in reversed(list(named_arrays.items()))}
        # By identity: the array, which keeps that identity its own, its data then, and its value.
        self._captured: dict[int, tuple[Array, Array, ir.Value]] = {}
        self._has_unnamed_arrays = False
        self.variable_numbers = itertools.count()
        # Stands for the branch or the loop that is being traced, if any.
        self.region: object = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
            # A tensor that outlives the trace must not keep these.
            self._captured.clear()

    def capture(self, array: Array) -> ir.Value:
        """A named array is not copied. Any other is, because the function may still change it."""
        dtypes.to_mlir(array.dtype)
        name = self._names.get(id(array))
        if not name and self.is_named_transpose(array):
            return ops.transpose(self.capture(cast(Array, array.base)), range(array.ndim)[::-1])
        self._has_unnamed_arrays |= not name
        if known := self._captured.get(id(array)):
            _, data, value = known
            if name or data.tobytes() == array.tobytes():
                return value
        data = np.asarray(array) if name else np.array(array)
        value = self._store(name, data, id(array))
        self._captured[id(array)] = array, data, value
        return value

    def is_named_transpose(self, array: Array) -> bool:
        return id(array.base) in self._names and _is_transposed_base(array)

    def _store(self, name: str | None, data: Array, identity: int) -> ir.Value:
        return scope.builder().weight(name, data) if name else scope.builder().constant(data)

    def notice(self, outsider: object) -> None:
        """The function computes with an eager tensor, an array or a scalar of NumPy's."""

    def notice_reading(self, tensor: object) -> None:
        """The function looks at an eager tensor's data."""

    def random_key(self) -> ir.Value | None:
        """The key of the next draw, unless the program has a generator of its own."""
        return None

    def naming(self) -> Naming:
        """What NumPy computed from a named array would go stale if a checkpoint changed that."""
        if not (self._names and self._has_unnamed_arrays):
            return Naming()
        return Naming(
            obstacle="the function uses an array that has no name, and NumPy may have computed it "
            "from the weights. Name it, or compute it with Oarlock's functions."
        )


def _is_transposed_base(array: Array) -> bool:
    base = array.base
    return isinstance(base, np.ndarray) and array.__array_interface__ == base.T.__array_interface__


def is_active() -> bool:
    return _CURRENT.get(None) is not None


def active() -> Recording | None:
    return _CURRENT.get(None)


def current() -> Recording:
    return _CURRENT.get()


def _calling_line(name: str) -> Source:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame = frame.f_back
    return Source(frame.f_code.co_name, name, frame.f_code.co_filename, frame.f_lineno)


def refusal(name: str, problem: object) -> Exception:
    """It names the user's line. Outside a trace, nothing else would make it a public error."""
    return (CompileError if is_active() else Error)(f"{_calling_line(name)}: {problem}")


def refuse(name: str, problem: str) -> NoReturn:
    raise refusal(name, problem)


@contextlib.contextmanager
def operation(name: str) -> Iterator[None]:
    """Gives the ops that are built, or the refusal, the line of the user's that called."""
    try:
        with _calling_line(name).location() if is_active() else contextlib.nullcontext():
            yield
    except CompileError as error:
        raise refusal(name, error) from None
