"""`torch.cond` and `torch.while_loop`, and the passes that must see inside them."""

import numpy as np
import pytest
import torch
from compiled import loaded

import oarlock
from oarlock.cli.main import main


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32)

    def forward(self, x):
        heads = self.project(self.norm(x)).unflatten(-1, (2, 16)).transpose(0, 1)
        weights = (heads @ heads.transpose(1, 2) / 4).softmax(-1)
        return x + (weights @ heads).transpose(0, 1).flatten(1)


class Adaptive(torch.nn.Module):
    """It runs one of two layers, and then another as often as it is told."""

    def __init__(self):
        super().__init__()
        self.block, self.cheap, self.again = (
            Block(),
            torch.nn.Linear(32, 32),
            torch.nn.Linear(32, 32),
        )

    def forward(self, x, times):
        x = torch.cond(times > 1, lambda x: self.block(x), lambda x: self.cheap(x), (x,))
        x = torch.cond(x.shape[0] > 4, lambda x: x * x.shape[0], lambda x: x + 1, (x,))
        count, x = torch.while_loop(
            lambda i, x: i < times, lambda i, x: (i + 1, self.again(x).tanh()), (0, x)
        )
        return x + count


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    module, rows = Adaptive().eval(), torch.export.Dim("rows", min=2, max=64)
    args = (torch.randn(5, 32), torch.tensor(2))
    # PyTorch carries a Python number only where it needs no derivative.
    with torch.no_grad():
        return torch.export.export(module, args, dynamic_shapes=({0: rows}, None))


def assert_like_pytorch(artifact, exported, tolerance):
    model = loaded(artifact)
    for rows, times in [(3, 0), (7, 1), (4, 2), (9, 3)]:
        args = (torch.randn(rows, 32), torch.tensor(times))
        with torch.no_grad():
            expected = exported.module()(*args).numpy()
        np.testing.assert_allclose(model(*args), expected, atol=tolerance * np.abs(expected).max())


def test_passes_see_inside(exported):
    artifact = oarlock.compile(exported)
    assert_like_pytorch(artifact, exported, 1e-5)
    summary = artifact.summary()
    assert {"oar.attention", "oar.layer_norm", "oar.merge", "oar.repeat"} <= summary["ops"].keys()
    assert sum(entry["count"] for entry in summary["matmuls"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision", "tolerance"), [("simt", "bf16", 0.03), ("cpu", "int8", 0.08)]
)
def test_precision_reaches_inside(exported, target, precision, tolerance):
    artifact = oarlock.compile(exported, target=target, precision=precision)
    assert_like_pytorch(artifact, exported, tolerance)
    if precision == "int8":
        assert [layer["recipe"] for layer in artifact.summary()["layers"]] == ["int8"] * 3


class Shrinking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: self.layer(x), torch.sqrt, (x,))
        return torch.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))[0]


@pytest.mark.slow
def test_a_module_compiles_and_verifies(tmp_path, capsys):
    module, x = Shrinking().eval(), torch.full((3, 4), 50.0)
    with torch.no_grad():
        expected = module(x)
        torch.export.save(torch.export.export(module, (x,)), tmp_path / "shrinking.pt2")
    np.testing.assert_allclose(loaded(oarlock.compile(module, (x,)))(x), expected, atol=1e-6)
    assert main(["verify", str(tmp_path / "shrinking.pt2")]) == 0
    assert "Nothing diverges" in capsys.readouterr().out
