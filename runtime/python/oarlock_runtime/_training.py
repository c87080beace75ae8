"""What a training step has that other models lack: a learning rate, and a norm to report."""

from __future__ import annotations

import json
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_runtime._native import Error
from oarlock_runtime._state import State

if TYPE_CHECKING:
    from numpy.typing import NDArray

SECTION = "training"
NORM = "gradient_norm"
_VERSION = 1
_LEARNING_RATE = "#learning_rate"
_LOSS_SCALE = "#loss_scale"
_LARGEST_RATE = float(np.finfo(np.float32).max)


class Training:
    def __init__(self, section: bytes, state: State, outputs: Sequence[str]) -> None:
        try:
            self.description = json.loads(section)
            version = self.description["version"]
            if version > _VERSION:
                raise Error(
                    f"the artifact's training step has version {version}, but this runtime reads "
                    f"only up to {_VERSION}; upgrade Oarlock"
                )
            self.norm_output = outputs.index(NORM)
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise Error(f"the artifact's training step is damaged: {error!r}") from None
        self.gradient_norm: float | None = None
        self._state = state

    @property
    def learning_rate(self) -> float:
        # The shortest decimal that rounds to the f32, which is what its author wrote.
        return float(str(self._state[_LEARNING_RATE]))

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if isinstance(rate, np.ndarray) and rate.ndim == 0:
            rate = rate.item()
        is_number = isinstance(rate, numbers.Real) and not isinstance(rate, bool)
        if not (is_number and 0 <= rate <= _LARGEST_RATE):
            raise Error(f"the learning rate must be a finite number of 0 or more, not {rate!r:.80}")
        self._state[_LEARNING_RATE] = float(rate)

    def observe(self, outputs: Sequence[NDArray[Any]], stacklevel: int) -> None:
        """`stacklevel` leads from the caller to the user's line."""
        self.gradient_norm = norm = float(outputs[self.norm_output])
        if math.isfinite(norm):
            return
        # The number also keeps Python from showing only the first of these warnings.
        message = f"step {self._state.calls} was skipped, because its gradients are not finite"
        if _LOSS_SCALE in self._state:
            message += f"; the loss scale is now {float(self._state[_LOSS_SCALE]):g}"
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
