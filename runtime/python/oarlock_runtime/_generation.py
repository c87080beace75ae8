"""Checks the arguments of `generate` for what only Python can get wrong."""

from __future__ import annotations

import numbers
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_runtime._native import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LARGEST = 2**63 - 1


class Sampling(NamedTuple):
    """As in `oar_generation`: a temperature of 0 is greedy, and a limit of 0 is none."""

    temperature: float
    top_k: int
    top_p: float
    seed: int

    @staticmethod
    def checked(temperature: object, top_k: object, top_p: object, seed: object) -> Sampling:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if top_p is not None and not 0 < _real("top_p", top_p) <= 1:
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        return Sampling(
            _real("temperature", temperature),
            0 if top_k is None else checked_count("top_k", top_k),
            0 if top_p is None else _real("top_p", top_p),
            int.from_bytes(os.urandom(8))
            if seed is None
            else checked_count("seed", seed, 2**64 - 1),
        )


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise Error(f"{name} must be a number, not {value!r:.80}")
    try:
        return float(value)
    except OverflowError:
        raise Error(f"{name} is too large") from None


def checked_count(name: str, value: object, largest: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise Error(f"{name} must be an integer of 0 or more, not {value!r:.80}")
    if value > largest:
        raise Error(f"{name} must be at most {largest}")
    return int(value)


def checked_prompt(
    input_ids: object, attention_mask: object
) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
    prompt = _on_host("input_ids", input_ids)
    mask = None if attention_mask is None else _on_host("attention_mask", attention_mask)
    if mask is not None and mask.shape != prompt.shape:
        raise Error(
            f"input 'attention_mask' has the shape {list(mask.shape)}, "
            f"but must have that of 'input_ids', {list(prompt.shape)}"
        )
    return prompt, mask


def _on_host(name: str, value: Any) -> NDArray[np.int64]:
    """A copy, which no other thread can change while tokens are generated."""
    if not hasattr(value, "__dlpack__"):
        raise Error(
            f"input '{name}' must be a NumPy array or a DLPack tensor, not {type(value).__name__}"
        )
    try:
        array = value if isinstance(value, np.ndarray) else np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input '{name}' cannot be read on the host through DLPack: {error}") from None
    if array.dtype != np.int64:
        raise Error(f"input '{name}' has dtype {array.dtype}, but must have dtype int64")
    if array.ndim != 2:
        raise Error(f"input '{name}' has rank {array.ndim}, but must have rank 2")
    return np.array(array, order="C")
