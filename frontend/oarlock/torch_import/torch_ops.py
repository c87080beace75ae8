"""Oarlock's ops as PyTorch's, so that a module that uses them runs eagerly and exports.

It is imported while a module is being traced, so it must not import the compiler.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from oarlock.masks import HIDDEN_RANGES
from oarlock_runtime import Error


@torch.library.custom_op("oarlock::flashmask_attention", mutates_args=())
def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor | None,
    causal: bool,
    scale: float | None,
    wants_log_sum: bool,
) -> list[Tensor]:
    """Eagerly it stores every score."""
    wide, heads = torch.promote_types(query.dtype, torch.float32), query.shape[2]
    q, k, v = (_for_each_head(x.transpose(1, 2).to(wide), heads) for x in (query, key, value))
    rows, columns = (
        torch.arange(q.shape[2], device=q.device)[:, None],
        torch.arange(k.shape[2], device=q.device),
    )
    hidden = (rows < columns - (len(columns) - len(rows))) & causal
    if ranges is not None:
        if ranges.ndim != 4 or (causal, ranges.shape[3]) not in HIDDEN_RANGES:
            raise Error(
                f"with causal={causal}, startend_row_indices cannot be {list(ranges.shape)}"
            )
        limits = _for_each_head(ranges, heads)[:, :, None].unbind(-1)
        for start, end in HIDDEN_RANGES[causal, len(limits)]:
            after = rows >= (0 if start is None else limits[start])
            hidden = hidden | after & (rows < (len(rows) if end is None else limits[end]))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(hidden, -math.inf)
    result = scores.softmax(-1).masked_fill(hidden, 0) @ v
    return [
        result.transpose(1, 2).to(query.dtype).contiguous(),
        *[scores.logsumexp(-1)] * wants_log_sum,
    ]


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


@flashmask_attention.register_fake
def _result_shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor | None,
    causal: bool,
    scale: float | None,
    wants_log_sum: bool,
) -> list[Tensor]:
    batch, queries, heads, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    log_sum = query.new_empty((batch, heads, queries), dtype=wide)
    return [query.new_empty((batch, queries, heads, value.shape[3])), *[log_sum] * wants_log_sum]


def call_flashmask_attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: object, *settings: object
) -> list[Tensor]:
    """The ranges may be a NumPy array."""
    ranges = None if ranges is None else torch.as_tensor(ranges, device=query.device)
    results: list[Tensor] = flashmask_attention(query, key, value, ranges, *settings)
    return results


@torch.library.custom_op("oarlock::shard", mutates_args=())
def shard(x: Tensor, sharding: str) -> Tensor:
    """The sharding is in JSON."""
    return x.clone()


@shard.register_fake
def _shard_like(x: Tensor, sharding: str) -> Tensor:
    return torch.empty_like(x)
