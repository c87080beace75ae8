"""`mesh`, `sharding` and `oarlock.shard`, as a user meets them."""

import numpy as np
import pytest
import torch
from mpi_jobs import shared_job

import oarlock

X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


class Mlp(torch.nn.Module):
    def __init__(self, hidden=None):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 7), torch.nn.Linear(7, 8)
        self.again = self.up
        self.hidden = hidden

    def forward(self, x):
        x = self.up(x).relu()
        return self.down(oarlock.shard(x, self.hidden) if self.hidden else x)


def kinds(artifact):
    return [each["kind"] for each in artifact.summary()["collectives"]]


def test_a_constraint_in_a_module_splits_the_weights_around_it(tmp_path):
    module = Mlp((None, "tp"))
    artifact = oarlock.compile(module, (X,), mesh={"tp": 2})
    assert kinds(artifact) == ["all_reduce"]
    split = {each["name"]: each["axes"] for each in artifact.summary()["shardings"]}
    assert split == {"up.weight": [["tp"], []], "up.bias": [["tp"]], "down.weight": [[], ["tp"]]}
    artifact.save(path := tmp_path / "model.oar")
    np.testing.assert_allclose(shared_job(2).run(path, X.numpy()), module(X).detach(), atol=1e-6)
    with pytest.raises(oarlock.Error, match="mpiexec"):
        oarlock.load(path)


@pytest.mark.parametrize("mesh", [None, {"tp": 1}], ids=["none", "one"])
def test_a_constraint_does_nothing_on_one_device(mesh, tmp_path):
    module = Mlp((None, "tp"))
    oarlock.compile(module, (X,), mesh=mesh).save(path := tmp_path / "model.oar")
    np.testing.assert_allclose(oarlock.load(path)(X), module(X).detach(), atol=1e-6)


def test_a_mean_over_uneven_and_empty_shares(tmp_path):
    x = np.float32([1, 2, 6, 11])
    artifact = oarlock.compile(lambda x: oarlock.shard(x, ["p"]).mean() + 1, (x,), mesh={"p": 3})
    assert kinds(artifact) == ["all_reduce"]
    artifact.save(path := tmp_path / "model.oar")
    assert shared_job(3).run(path, x) == 6


def test_shares_that_cut_blocks_exchange_only_their_maxima():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 576), torch.nn.Linear(576, 8))
    artifact = oarlock.compile(layers, (X,), precision="fp8", mesh={"tp": 3}, sharding="tensor")
    assert kinds(artifact) == ["all_gather", "all_reduce"]


def test_a_bad_index_fails_on_every_rank_with_the_whole_size(tmp_path):
    table, ids = torch.nn.Embedding(7, 4), torch.tensor([0, 6])
    artifact = oarlock.compile(table, (ids,), mesh={"tp": 2}, sharding={"weight": ("tp", None)})
    artifact.save(path := tmp_path / "model.oar")
    with pytest.raises(oarlock.Error, match="index 7 is out of range for size 7"):
        shared_job(2).run(path, np.array([0, 7]))


TP = {"tp": 2}
REFUSALS = {
    "unknown axis": (TP, {"up.weight": ("pt", None)}, "unknown axis 'pt'; the mesh has tp"),
    "axis twice": (TP, {"up.weight": ("tp", "tp")}, "uses the axis tp twice"),
    "rank": (TP, {"up.*": ("tp", None)}, r"up\.bias .* is for rank 2, but the tensor has rank 1"),
    "conflict": (TP, {"*.weight": ("tp", None), "down.weight": (None, "tp")}, "conflict: down"),
    "tied": (TP, {"up.weight": ("tp", None), "again.weight": (None, "tp")}, "conflict.* tied to"),
    "no match": (TP, {"up.wieght": ("tp", None)}, "matches no input or weight.* up.weight"),
    "no tuple": (TP, {"up.bias": "tp"}, "must be a tuple"),
    "no mesh": (None, {"up.weight": ("tp", None)}, "needs a mesh"),
    "size": ({"tp": 0}, None, "needs a positive size"),
    "name": ({"t p": 2}, None, "needs a letter"),
    "strategy": (TP, "tensr", "unknown strategy 'tensr'"),
    "strategies": ({"dp": 2, "tp": 2}, "tensor", "a strategy for each of the axes dp, tp"),
    "nothing to split": (TP, "ulysses", "finds nothing to split"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_wrong_sharding_is_refused(case):
    mesh, sharding, message = REFUSALS[case]
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(Mlp(), (X,), mesh=mesh, sharding=sharding)


@pytest.mark.parametrize(
    ("hidden", "message"),
    [(("tp",), "is for rank 1"), ((None, "pt"), "unknown axis 'pt'"), (("tp", "tp"), "twice")],
    ids=["rank", "unknown", "twice"],
)
def test_a_wrong_constraint_is_refused_at_its_line(hidden, message):
    with pytest.raises(oarlock.Error, match=message) as refusal:
        oarlock.compile(Mlp(hidden), (X,), mesh=TP)
    assert "test_sharding_api.py" in str(refusal.value)
