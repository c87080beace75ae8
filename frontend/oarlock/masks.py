"""The usual masks, for `flashmask_attention(query, key, value, *mask)`.

Each is for as many queries as keys, and serves every batch and head.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock_runtime import Error

__all__ = [
    "Mask",
    "causal",
    "causal_blockwise",
    "causal_document",
    "document",
    "eviction",
    "global_window",
    "prefix_lm",
    "prefix_lm_document",
    "shared_question",
    "sliding_window",
    "sparse",
]

# By causality and number of columns: the columns that start and end each range of hidden queries.
# None is the first query, or the end.
HIDDEN_RANGES: dict[tuple[bool, int], list[tuple[int | None, int | None]]] = {
    (True, 1): [(0, None)],
    (True, 2): [(0, 1)],
    (False, 2): [(0, None), (None, 1)],
    (False, 4): [(0, 1), (2, 3)],
}


class Mask(NamedTuple):
    startend_row_indices: NDArray[np.int32]
    causal: bool


def _mask(is_causal: bool, length: int, *columns: ArrayLike) -> Mask:
    rows = np.stack([np.broadcast_to(column, length) for column in columns], -1)
    return Mask(rows.clip(0, length).astype(np.int32)[None, None], is_causal)


def _count(number: Any, name: str) -> int:
    try:
        if 0 <= operator.index(number) < 2**31:
            return int(number)
    except TypeError:
        pass
    raise Error(f"{name} must be a whole number from 0 to 2**31 - 1, not {number!r:.40}")


def _documents(lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each position, the start and the end of its document."""
    counts = np.array([_count(length, "a length") for length in lengths], np.int64)
    ends = counts.cumsum()
    return (ends - counts).repeat(counts), ends.repeat(counts)


def causal(length: int) -> Mask:
    return _mask(True, _count(length, "length"), length)


def sliding_window(length: int, window: int) -> Mask:
    """A query sees itself and the `window` keys before it."""
    return _mask(True, length, np.arange(_count(length, "length")) + _count(window, "window") + 1)


def causal_document(lengths: Sequence[int]) -> Mask:
    _, ends = _documents(lengths)
    return _mask(True, len(ends), ends)


def document(lengths: Sequence[int]) -> Mask:
    starts, ends = _documents(lengths)
    return _mask(False, len(ends), ends, starts)


def shared_question(groups: Sequence[Sequence[int]]) -> Mask:
    """Each group has the length of a question, and then those of its answers. All is causal."""
    starts, ends = _documents([length for group in groups for length in group])
    group_starts, group_ends = _documents([sum(group) for group in groups])
    questions = np.repeat([sum(group[:1]) for group in groups], [sum(group) for group in groups])
    is_question = np.arange(len(starts)) < group_starts + questions
    return _mask(True, len(ends), np.where(is_question, group_ends, ends))


def global_window(length: int, global_tokens: int, window: int) -> Mask:
    """The first tokens see all and are seen by all. Others see `window` keys on either side."""
    keys, first = np.arange(_count(length, "length")), _count(global_tokens, "global_tokens")
    below = np.where(keys < first, length, keys + _count(window, "window") + 1)
    return _mask(False, length, below, length, first, np.maximum(keys - window, first))


def causal_blockwise(lengths: Sequence[int]) -> Mask:
    """Each block sees itself, and the last sees them all."""
    _, ends = _documents(lengths)
    last = len(ends) - sum(lengths[-1:])
    return _mask(True, len(ends), ends, np.maximum(ends, last))


def prefix_lm(length: int, prefix: int) -> Mask:
    """Every query sees the prefix, and the rest causally."""
    return prefix_lm_document([length], [prefix])


def prefix_lm_document(lengths: Sequence[int], prefixes: Sequence[int]) -> Mask:
    if len(prefixes) != len(lengths):
        raise Error(f"got {len(prefixes)} prefixes for {len(lengths)} documents")
    starts, ends = _documents(lengths)
    keys = np.arange(len(ends))
    in_prefix = keys < starts + np.repeat([_count(n, "a prefix") for n in prefixes], lengths)
    return _mask(False, len(ends), ends, np.where(in_prefix, starts, keys))


def sparse(length: int, queries: tuple[int, int], keys: tuple[int, int]) -> Mask:
    """Causal, but one half-open range of queries sees nothing, and one of keys is never seen."""
    position = np.arange(_count(length, "length"))
    first, stop, first_key, stop_key = (_count(end, "a position") for end in (*queries, *keys))
    is_dropped = (first_key <= position) & (position < stop_key)
    return _mask(True, length, np.where(is_dropped, 0, first), np.where(is_dropped, length, stop))


def eviction(rows: Sequence[int]) -> Mask:
    """Causal, and key `j` is hidden from query `rows[j]` on."""
    return _mask(True, len(rows), [_count(row, "a row") for row in rows])


def __dir__() -> list[str]:
    return __all__
