"""Attention as people write it in PyTorch. Each way must be fused, or left, and be right."""

import math

import numpy as np
import pytest
import torch
from dense_attention import assert_close, compiled

B, H, N, D = 2, 2, 6, 6
LOWEST = torch.finfo(torch.float32).min


def soft(scores, axis=-1):
    return scores.softmax(axis)


def bmm(q, k, v, bias, mask):
    q, k, v = (x.reshape(B * H, N, D) for x in (q, k, v))
    scores = torch.baddbmm(bias.reshape(B * H, N, N), q, k.mT, beta=0.5, alpha=0.3)
    weights = soft(scores.view(B, H, N, N).masked_fill(~mask, LOWEST))
    return torch.bmm(weights.view(B * H, N, N), v)


def einsum_with_heads_inside(q, k, v, bias, mask):
    scores = torch.einsum("bqhd,bkhd->bqhk", *(x.transpose(1, 2) for x in (q, k)))
    return torch.einsum("bqhk,bhkd->bqhd", soft(scores + bias.transpose(1, 2)), v)


def grouped_einsum(q, k, v, bias, mask):
    scores = torch.einsum("bgqd,bkd->bgqk", q, k[:, 0]) + bias
    return torch.einsum("bgqk,bkd->bgqd", soft(scores), v[:, 0])


def upcast(q, k, v, bias, mask):
    q, k, v = (x.half() for x in (q, k, v))
    return torch.softmax(q @ k.mT / 4, -1, dtype=torch.float32).half() @ v


def two_masks(q, k, v, bias, mask):
    scores = torch.where(torch.ones(N, N, dtype=torch.bool).tril(), q @ k.mT, LOWEST)
    return soft(torch.max(scores + ~mask * LOWEST, torch.tensor(LOWEST))) @ v


# All sizes of the scores are equal, so that only the values can show a wrong axis.
FUSED = {
    "scale on the scores": lambda q, k, v, bias, mask: soft(q @ k.mT / math.sqrt(D)) @ v,
    "scale on both sides": lambda q, k, v, bias, mask: soft((q * 0.6) @ (k * 0.5).mT) @ v,
    "scale after the bias": lambda q, k, v, bias, mask: soft((q @ k.mT - bias) * -0.3) @ v,
    "scale for each head": lambda q, k, v, bias, mask: soft(q @ k.mT * bias[0, :, :1, :1]) @ v,
    "keys not transposed": lambda q, k, v, bias, mask: soft(q @ k + bias) @ v,
    "keys first": lambda q, k, v, bias, mask: v.mT @ soft(k @ q.mT + bias, -2),
    "scores transposed": lambda q, k, v, bias, mask: soft((k @ q.mT + bias).mT) @ v,
    "shared keys": lambda q, k, v, bias, mask: soft(q @ k[0, 0].T) @ v[0, 0],
    "soft cap": lambda q, k, v, bias, mask: soft((q @ k.mT / 3).tanh() * 3 + bias) @ v,
    "negative cap": lambda q, k, v, bias, mask: soft((q @ k.mT).tanh() * -2) @ v,
    "infinite fill": lambda q, k, v, bias, mask: soft((q @ k.mT).masked_fill(~mask, -math.inf)) @ v,
    "small fill": lambda q, k, v, bias, mask: soft(torch.where(mask, q @ k.mT, 1.0) * 2 + bias) @ v,
    "scaled weights": lambda q, k, v, bias, mask: (soft(q @ k.mT) * 3) @ v,
    "dropout": lambda q, k, v, bias, mask: v.mT @ torch.where(mask, soft(k @ q.mT, -2) * 1.5, 0),
    **{f.__name__: f for f in (bmm, einsum_with_heads_inside, grouped_einsum, upcast, two_masks)},
}
# With what the remark must say.
LEFT = {
    "batch axis": lambda q, k, v, bias, mask: soft(q @ k.mT, 1) @ v,
    "does not sum over the axis": lambda q, k, v, bias, mask: soft(q @ k.mT, -2) @ v,
    "weights have another use": lambda q, k, v, bias, mask: ((w := soft(q @ k.mT)) @ v) + w,
    "scores have another use": lambda q, k, v, bias, mask: (soft(s := q @ k.mT) @ v) + s,
    "weights pass through oar.mul": lambda q, k, v, bias, mask: (soft(q @ k.mT) * bias) @ v,
    "weights pass through oar.select": lambda q, k, v, bias, mask: (
        torch.where(mask, soft((q @ k.mT).masked_fill(~mask, -math.inf)), 0) @ v
    ),
    "scores pass through oar.mul": lambda q, k, v, bias, mask: soft(q @ k.mT * bias) @ v,
    "scores pass through oar.tanh": lambda q, k, v, bias, mask: soft((q @ k.mT + bias).tanh()) @ v,
    "through oar.concat": lambda q, k, v, bias, mask: (
        soft(torch.cat([q @ k.mT, bias], -1))[..., :N] @ v
    ),
    "are rounded": lambda q, k, v, bias, mask: soft((q @ k.mT).bfloat16().float()) @ v,
    "reshape mixes": lambda q, k, v, bias, mask: soft((q @ k.mT).flatten(2)).view(B, H, N, N) @ v,
}


class Written(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, bias, mask):
        return self.function(q, k, v, bias, mask)


def summary_if_right(function):
    torch.manual_seed(0)
    mask = torch.rand(B, 1, N, N) < 0.7
    mask[0, 0, 2] = False
    inputs = [*(torch.randn(B, H, N, D) for _ in range(4)), mask]
    model, summary = compiled(Written(function), inputs)
    assert_close(model(*inputs), function(*inputs).numpy().astype(np.float64))
    return summary


@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    summary = summary_if_right(FUSED[name])
    assert summary["ops"]["oar.attention"] == 1
    assert not {"oar.softmax", "oar.matmul"} & summary["ops"].keys()
    assert not summary["remarks"]


@pytest.mark.parametrize("reason", LEFT)
def test_left_with_a_remark(reason):
    summary = summary_if_right(LEFT[reason])
    (remark,) = summary["remarks"]
    assert "oar.attention" not in summary["ops"]
    assert reason in remark["message"]
    assert "test_recognition.py" in remark["where"]


def test_no_keys_give_zeros_and_not_nan():
    function, keys = FUSED["infinite fill"], torch.export.Dim("keys", min=0)

    def inputs(count):
        operands = [torch.ones(B, H, rows, D) for rows in (N, count, count, N)]
        return [*operands, torch.ones(B, H, N, count, dtype=torch.bool)]

    model, summary = compiled(
        Written(function), inputs(5), "cpu", [None, {2: keys}, {2: keys}, None, {3: keys}]
    )
    assert summary["ops"]["oar.attention"] == 1
    np.testing.assert_array_equal(model(*inputs(0)), function(*inputs(0)).numpy())
