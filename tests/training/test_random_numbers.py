import numpy as np
import pytest
import torch
from compiled import load, program_of
from steps import compiled
from torch import nn
from torch.nn import functional

from oarlock.importing import import_mode
from oarlock.optim import SGD
from oarlock.torch_import import import_module
from oarlock_dialects import ops
from oarlock_dialects.interpreter import Interpreter

# Key, counter and result, from the known answers that come with Random123.
KNOWN = np.uint64(
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ]
).T
COUNT = 200_000
# Five standard errors of a mean, for a variance of 1.
MARGIN = 5 / COUNT**0.5


@pytest.mark.parametrize("target", ["interpreter", "cpu", "simt"])
def test_threefry_gives_the_known_answers(target):
    program = program_of(lambda *x: [ops.elementwise("threefry", *x)], *KNOWN[:2])
    run = Interpreter(program) if target == "interpreter" else load(program, target)
    np.testing.assert_array_equal(run(*KNOWN[:2])[0], KNOWN[2])


class Draws(nn.Module):
    def forward(self, x):
        return (
            functional.dropout(x, 0.25),
            functional.dropout(x, 0.25),
            functional.dropout1d(x.view(100, 200, 10), 0.5),
            functional.alpha_dropout(torch.randn_like(x), 0.3, training=True),
            torch.randn_like(x),
            torch.empty_like(x).normal_(3, 2),
            torch.empty_like(x).uniform_(-1, 3),
            torch.randint(2, 7, x.shape),
            torch.bernoulli(x * 0.1),
        )


def test_the_distributions_on_every_target():
    ones = np.ones(COUNT, np.float32)
    with import_mode.importing(import_mode.Mode(trains=True)):
        program = import_module(Draws(), (torch.tensor(ones),), {}, None)
    on_gpu, model = load(program.copy(), "simt"), load(program)
    drawn = model(ones)
    for ours, theirs in zip(drawn, on_gpu(ones), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    first, second, channels, alpha, normal, shifted, uniform, integers, coins = drawn

    assert set(first) == {0, np.float32(4 / 3)}
    assert first.mean() == pytest.approx(1, abs=MARGIN)
    # Neither two tensors, two calls nor two neighbours have anything in common.
    for other in (second, model(ones)[0], np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < MARGIN
    assert (channels == channels[..., :1]).all()
    assert channels.mean() == pytest.approx(1, abs=4 * MARGIN)
    for standard in (alpha, normal, (shifted - 3) / 2):
        assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=MARGIN)
    grid = torch.linspace(-4, 4, 81)
    below = np.searchsorted(np.sort(normal), grid.numpy()) / COUNT
    np.testing.assert_allclose(below, torch.special.ndtr(grid), atol=MARGIN / 2)
    assert uniform.min() >= -1 and uniform.max() < 3
    np.testing.assert_allclose(np.histogram(uniform, 8)[0] / COUNT, 1 / 8, atol=MARGIN / 2)
    np.testing.assert_allclose(np.bincount(integers - 2) / COUNT, [0.2] * 5, atol=MARGIN / 2)
    assert coins.mean() == pytest.approx(0.1, abs=MARGIN / 2)


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1000))

    def forward(self, x):
        return functional.dropout(self.weight * x, 0.5).sum()


def test_the_backward_pass_drops_what_the_forward_one_did():
    x = torch.rand(1000) + 1
    losses = []
    for seed in (0, 1, 0):
        step = compiled(Dropped(), (x,), optimizer=SGD(1))
        step._state["#seed"] = np.int64(seed)
        losses.append(step(x))
        gradient = 1 - step.state_dict()["weight"]
        np.testing.assert_allclose(gradient, np.where(gradient, 2 * x, 0), rtol=1e-6)
        assert losses[-1] == pytest.approx(gradient.sum(), rel=1e-5)
    assert losses[0] == losses[2] != losses[1]
    plain = compiled(Dropped(), (x,), optimizer=SGD(), dropout=False)
    assert plain(x) == pytest.approx(x.sum().item(), rel=1e-5)
