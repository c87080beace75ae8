"""The tensors that last from one call of a model to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._contexts import SharedContext
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import Entry, dtype_named

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def is_models_own(name: str) -> bool:
    """Whether the source model has this state. The compiler makes the others."""
    return "#" not in name


class State:
    """Copies each state out and in by name. Hold `lock` to keep calls from coming in between."""

    def __init__(self, model: _native.Model, shared: SharedContext) -> None:
        self.lock = shared.lock
        self.shapes = {name: shape for name, *_, shape in model.states}
        self.entries = {
            name: Entry(name, dtype_named(dtype), shape) for name, dtype, *_, shape in model.states
        }
        self._indices = {name: index for index, name in enumerate(self.shapes)}
        self._context = shared.context

    def __contains__(self, name: str) -> bool:
        return name in self._indices

    def __getitem__(self, name: str) -> NDArray[Any]:
        with self.lock:
            return self._context.read_state(self._index(name))

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        index = self._index(name)
        data = np.require(value, self.entries[name].dtype, ["C_CONTIGUOUS", "ALIGNED"])
        with self.lock:
            self._context.write_state(index, data)

    @property
    def calls(self) -> int:
        """How many calls have led to this state."""
        return self._context.calls

    @property
    def is_doubtful(self) -> bool:
        """Whether a call has failed in a way that may have left the state half updated."""
        return self._context.is_doubtful

    def note_restored(self, calls: int) -> None:
        self._context.calls, self._context.is_doubtful = calls, False

    def _index(self, name: str) -> int:
        if name not in self._indices:
            raise Error(f"the model has no state {name!r}")
        return self._indices[name]
