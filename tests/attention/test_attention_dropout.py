"""Dropout inside the kernels. The backward pass must draw the mask that the forward pass drew."""

import numpy as np
import pytest
import torch
from autograd_attention import assert_all_close, expected_of, scores_of, weighted
from dense_attention import compiled
from torch.nn import functional

import oarlock

KEYS, DEPTH, DROPPED = 100, 16, 0.25


def built_in(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=DROPPED, is_causal=True)


def written_out(q, k, v):
    hidden = torch.ones(q.shape[2], KEYS, dtype=torch.bool).triu(1)
    scores = (q @ k.mT / DEPTH**0.5).masked_fill(hidden, -torch.inf)
    return functional.dropout(scores.softmax(-1), DROPPED) @ v


class Attending(torch.nn.Module):
    """The values have a column for each key, in which the result shows that key's weight."""

    def __init__(self, attend, queries):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v = (
            torch.nn.Parameter(torch.randn(2, 2, count, DEPTH)) for count in (queries, KEYS, KEYS)
        )
        self.register_buffer("result", torch.zeros(2, 2, queries, DEPTH + KEYS))

    def forward(self, cotangent):
        values = torch.cat([self.v, torch.eye(KEYS).expand(2, 2, -1, -1)], -1)
        result = self.attend(self.q, self.k, values)
        self.result.copy_(result.detach())
        return (result[..., :DEPTH] * cotangent).sum()


@pytest.mark.parametrize(
    ("attend", "queries", "target", "precision"),
    [
        (built_in, 90, "cpu", None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (written_out, 90, "cpu", None),
                (built_in, 3, "cpu", None),
                (built_in, 3, "simt", None),
                (built_in, 90, "simt:warp64", None),
                (written_out, 90, "simt", "bf16"),
            ]
        ),
    ],
)
def test_a_step_follows_the_mask_that_it_drew(attend, queries, target, precision):
    torch.manual_seed(0)
    module, cotangent = Attending(attend, queries), torch.randn(2, 2, queries, DEPTH)
    optimizer = oarlock.optim.SGD(lr=1.0)
    step, summary = compiled(module, [cotangent], target, optimizer=optimizer, precision=precision)
    assert summary["ops"]["oar.attention_gradient"] == 3 and not summary["remarks"]
    before = [getattr(module, name).detach().numpy() for name in "qkv"]
    step(cotangent)
    state, visible = step.state_dict(), np.tri(queries, KEYS, dtype=bool)
    keep = state["result"][..., DEPTH:] != 0

    def dense(q, k, v):
        return weighted(scores_of(q, k), v, visible, torch.tensor(keep).double() / (1 - DROPPED))

    gradients = [old - state[name] for name, old in zip("qkv", before, strict=True)]
    expected = expected_of(dense, cotangent.numpy(), *before)
    assert_all_close(
        [state["result"][..., :DEPTH], *gradients], expected, 4e-2 if precision else 1e-5
    )

    kept = keep[..., visible]
    assert abs(kept.mean() - (1 - DROPPED)) < 4 * (DROPPED * (1 - DROPPED) / kept.size) ** 0.5
    assert (keep[0] != keep[1]).any()
    step(cotangent)
    assert (keep != (step.state_dict()["result"][..., DEPTH:] != 0)).any()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_the_mask_is_never_stored(target):
    length = 4096

    class Long(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Parameter(torch.randn(1, 16, length, 2))

        def forward(self, scale):
            return (built_in(self.x, self.x, self.x) * scale).sum()

    optimizer = oarlock.optim.SGD(lr=1.0)
    artifact = oarlock.compile(Long(), (torch.ones(2),), target=target, optimizer=optimizer)
    assert artifact.summary()["arena_bytes"] < length**2 / 2
