"""Each setting of a training step, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from stepping import whole_state
from steps import assert_same_state, compiled, pytorch_step
from torch import nn

import oarlock
from oarlock.optim import SGD, AdamW


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 1)

    def forward(self, x):
        return ((self.last(self.first(x).tanh()) - x[:, :1]) ** 2).mean()


class Awkward(nn.Module):
    """Tied, frozen and unused weights, batch norm, and each way to stop a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.twin, self.norm = nn.Linear(5, 5), nn.Linear(5, 5), nn.BatchNorm1d(5)
        self.twin.weight = self.first.weight
        self.frozen, self.teacher = nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5)
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.rand(5))

    def forward(self, x):
        hidden = self.frozen(self.norm(self.first(x).tanh())) + self.offset
        with torch.no_grad():
            target = self.teacher(hidden)
        rounded = hidden + (hidden.round() - hidden).detach()
        return ((self.twin(rounded) - target) ** 2).mean() + (hidden * hidden.detach()).mean()


BATCHES = torch.randn(8, 6, 5, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 1e-2, "weight_decay": 0.5}),
    ],
)
def test_an_optimizer_takes_pytorchs_steps(name, settings):
    model = Regression()
    step = compiled(model, (BATCHES[0],), optimizer=getattr(oarlock.optim, name)(**settings))
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    for number, batch in enumerate(BATCHES):
        if number == 4:
            step.learning_rate = optimizer.param_groups[0]["lr"] = 0.02
        loss = step(batch)
        assert (loss.shape, loss.dtype) == ((), np.float32)
        assert loss == pytest.approx(pytorch_step(model, optimizer, batch), rel=1e-5)
        assert_same_state(step, model, 1e-6)


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_only_what_pytorch_trains_is_trained(target):
    model = Awkward()
    step = compiled(model, (BATCHES[0],), target=target, optimizer=AdamW(0.01, weight_decay=0.5))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    for batch in BATCHES:
        assert step(batch) == pytest.approx(pytorch_step(model, optimizer, batch), rel=1e-5)
    assert_same_state(step, model)
    assert {"norm.running_var", "norm.num_batches_tracked"} < step.state_dict().keys()


def test_accumulation_clipping_and_patterns():
    model = Regression()
    settings = {"max_grad_norm": 0.3, "accumulation_steps": 2}
    ours = SGD(0.1, 0.9, weight_decay=0.2, frozen=["last.bias"], no_decay="first", **settings)
    dynamic = {"x": {0: oarlock.Dim("batch")}}
    step = compiled(model, (BATCHES[0],), dynamic_shapes=dynamic, optimizer=ours)
    model.last.bias.requires_grad_(False)
    groups = [
        {"params": model.first.parameters(), "weight_decay": 0},
        {"params": model.last.weight},
    ]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9, weight_decay=0.2)
    for first, second in zip(BATCHES[::2], BATCHES[1::2], strict=True):
        optimizer.zero_grad()
        for batch in (first, second[:1]):
            loss = model(batch)
            (loss / 2).backward()
            assert step(batch) == pytest.approx(loss.item(), rel=1e-5)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        assert norm > 0.3
        assert step.gradient_norm == pytest.approx(norm.item(), rel=1e-5)
        optimizer.step()
        assert_same_state(step, model)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_gradients_that_are_not_finite_change_nothing(accumulation_steps):
    model = nn.Sequential(nn.Dropout(0.2), Awkward())
    step = compiled(model, (BATCHES[0],), optimizer=AdamW(accumulation_steps=accumulation_steps))
    for batch, bad in zip(BATCHES, (np.nan, np.inf, -np.inf), strict=False):
        before = whole_state(step)
        with pytest.warns(RuntimeWarning, match="skipped"):
            step(torch.full_like(batch, bad))
        assert whole_state(step) == before
        step(batch)
        assert whole_state(step) != before


def test_f16_scales_its_loss():
    class Faint(Regression):
        def forward(self, x):
            return super().forward(x) * 1e-8

    model = Faint()
    step = compiled(model, (BATCHES[0],), precision="f16", optimizer=SGD(1e6))
    optimizer = torch.optim.SGD(model.parameters(), 1e6)
    for batch in BATCHES:
        step(batch), pytorch_step(model, optimizer, batch)
    # Unscaled, every gradient would have rounded to 0.
    assert_same_state(step, model, 2e-4)
    assert not torch.allclose(model.first.weight, Faint().first.weight, atol=2e-3)

    step._state["#loss_scale"] = np.float32(2.0**60)
    before = whole_state(step)
    with pytest.warns(RuntimeWarning, match="skipped"):
        step(BATCHES[0])
    changed = {name for name, data in whole_state(step).items() if data != before[name]}
    assert changed == {"#loss_scale", "#clean_steps"}
    assert step._state["#loss_scale"] == 2.0**59

    step._state["#loss_scale"], step._state["#clean_steps"] = np.float32(8), np.int64(1998)
    scales = [(step(batch), step._state["#loss_scale"])[1] for batch in BATCHES[:3]]
    assert scales == [8, 16, 16]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-4), (torch.float64, 1e-9)])
def test_master_weights_are_at_least_f32(dtype, tolerance):
    model = Regression().to(dtype)
    step = compiled(model, (BATCHES[0].to(dtype),), optimizer=SGD(2.0**-10))
    wide = copy.deepcopy(model).to(torch.promote_types(dtype, torch.float32))
    optimizer = torch.optim.SGD(wide.parameters(), 2.0**-10)
    for batch in BATCHES.to(dtype):
        step(batch), pytorch_step(wide, optimizer, batch.to(wide.last.bias.dtype))
    assert_same_state(step, wide, tolerance)


def test_a_function_trains_the_arrays_that_it_names():
    weights = {"slope": np.zeros(3, np.float32)}
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)

    def loss(x):
        return ((x @ weights["slope"] - x[:, 0] * 2) ** 2).mean()

    step = compiled(loss, (x,), optimizer=SGD(0.2))
    for _ in range(100):
        step(x)
    np.testing.assert_allclose(step.state_dict()["weights.slope"], [2, 0, 0], atol=1e-4)
    assert not weights["slope"].any()
