import numpy as np
import pytest
import torch
from stepping import whole_state
from steps import compiled
from torch import nn

import oarlock
from oarlock.optim import SGD, AdamW

X = torch.ones(2, 3)


class Model(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layer, self.finish = nn.Linear(3, 3), finish

    def forward(self, x, *rest):
        return self.finish(self.layer(x), *rest)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, cotangent):
        return -cotangent


def clamp_unseen(y):
    with torch.no_grad():
        y.clamp_(min=0)
    return y.sum()


@pytest.mark.parametrize(
    ("finish", "optimizer", "message"),
    [
        (lambda y: y, SGD(), r"must be a scalar, but .* has the shape \[2, 3\]; take its mean"),
        (lambda y: {"logits": y}, SGD(), "pass labels"),
        (lambda y: y.argmax(), SGD(), "must be a float"),
        (lambda y: y.detach().sum(), SGD(), "no gradient of the loss reaches a parameter"),
        (lambda y: y.to(torch.float8_e5m2).float().sum(), SGD(), "has no gradient"),
        (lambda y: Reversal.apply(y).sum(), SGD(), "Reversal has a backward of its own"),
        (clamp_unseen, SGD(), "under no_grad"),
        (torch.sum, SGD(frozen=["*"]), "nothing to train"),
        (torch.sum, SGD(frozen=["layr.bias"]), "of frozen matches no .* are layer.bias"),
        (torch.sum, SGD(no_decay=["norm"]), "of no_decay matches no"),
        (torch.sum, torch.optim.AdamW, "not the class torch.optim.adamw.AdamW"),
        (torch.sum, "adamw", "must be oarlock.optim.AdamW"),
        (torch.sum, AdamW(nn.Linear(1, 1).parameters()), "is not given the parameters"),
        (torch.sum, AdamW(lr=-1), "lr must be at least 0"),
        (torch.sum, AdamW(lr=float("nan")), "lr must be at least 0"),
        (torch.sum, AdamW(betas=(0.9, 1)), "below 1"),
        (torch.sum, AdamW(betas=0.9), "pair"),
        (torch.sum, AdamW(max_grad_norm=0), "above 0"),
        (torch.sum, AdamW(accumulation_steps=0), "positive integer"),
        (torch.sum, AdamW(frozen=[3]), "list of patterns"),
        (torch.sum, SGD(nesterov=True), "needs a momentum"),
    ],
)
def test_a_refusal_names_its_cause(finish, optimizer, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(Model(finish), (X,), optimizer=optimizer)


def test_the_arguments_of_a_function_are_not_its_parameters():
    with pytest.raises(oarlock.Error, match="not its arguments"):
        oarlock.compile(lambda w: w.sum(), (np.ones(3, np.float32),), optimizer=SGD())


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_a_bad_label_changes_nothing(target):
    model, labels = Model(nn.functional.cross_entropy), torch.tensor([0, 2])
    step = compiled(model, (X, labels), target=target, optimizer=AdamW())
    step(X, labels)
    before = whole_state(step)
    with pytest.raises(oarlock.Error, match="3"):
        step(X, torch.tensor([0, 3]))
    assert whole_state(step) == before
