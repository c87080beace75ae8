"""`torch.library` ops, and how custom kernels are sharded."""

import dataclasses

import numpy as np
import pytest
import torch
from compiled import assert_close, loaded
from custom_declarations import SGEMM, bias_relu, calls, extremes, kernel, normal, root
from mpi_jobs import shared_job
from torch import Tensor

import oarlock
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.ranks import simulate


@torch.library.custom_op("tests::affine", mutates_args=())
def affine(
    x: Tensor, scale: float, offset: Tensor | None, shift: int, negate: bool = False
) -> Tensor:
    return (-x if negate else x) * scale + shift + (0 if offset is None else offset)


@torch.library.custom_op("tests::extremes", mutates_args=())
def row_extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(x.max(1))


@torch.library.custom_op("tests::clear", mutates_args=["x"])
def clear(x: Tensor) -> None:
    x.zero_()


affine.register_fake(lambda x, *_, **__: x.new_empty(x.shape))
row_extremes.register_fake(
    lambda x: (x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.int64))
)


def affine_kernel():
    return kernel(
        affine,
        "void affine(const float *, const float *, float *, int64_t, double, bool, float)",
        lambda x, offset, y, *, scale, shift, negate: [x, offset, y, x.size, scale, negate, shift],
    )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.from_numpy(normal(6, seed=1)))

    def forward(self, x):
        y = affine(x, 0.5, x.cos(), x.shape[0], negate=True) + affine(self.weight, 2.0, None, 1)
        return *row_extremes(y), row_extremes(x.T)[1]


def test_custom_ops_take_scalars_and_give_several_results_at_any_size():
    rows = torch.export.Dim("rows", min=1, max=100)
    kernels = [affine_kernel(), extremes(torch.ops.tests.extremes)]
    artifact = oarlock.compile(Model(), (torch.zeros(4, 6),), None, ({0: rows},), kernels=kernels)
    model, before = loaded(artifact), calls()
    for x in (normal(1, 6), normal(19, 6)):
        for actual, wanted in zip(model(x), Model()(torch.from_numpy(x)), strict=True):
            assert_close(actual, wanted.detach().numpy())
    assert calls() == before + 4


def test_a_custom_op_with_no_kernel_is_refused_with_the_remedy():
    with pytest.raises(oarlock.Error) as refusal:
        oarlock.compile(Model(), (torch.zeros(4, 6),), kernels=[affine_kernel()])
    refusal.match(r"test_custom_ops.py:\d+\)?: no kernel takes the custom op tests::extremes")
    refusal.match("Bind it with an oarlock.Kernel")


def test_a_custom_op_that_writes_is_refused():
    class Clears(torch.nn.Module):
        def forward(self, x):
            y = x + 1
            clear(y)
            return y

    with pytest.raises(oarlock.Error, match="tests::clear must write to none of its arguments"):
        oarlock.compile(Clears(), (torch.zeros(2),))


def test_a_custom_op_keeps_its_dtypes_in_another_precision():
    class Half(torch.nn.Module):
        def forward(self, x):
            return affine(x + 1, 2.0, None, 0) * 2

    copy = kernel(
        affine,
        "void memcpy(void *, const void *, size_t)",
        lambda x, _, y: [y, x, x.size * x.dtype.itemsize],
        when=lambda x, _, y: x.dtype == y.dtype == np.float16,
        library="c",
    )
    x = torch.arange(5, dtype=torch.float16)
    model = loaded(oarlock.compile(Half(), (x,), precision="f32", kernels=[copy]))
    assert model(x).tolist() == [2, 4, 6, 8, 10]


UP, BIAS, DOWN = normal(6, 11, seed=1), normal(11, seed=2), normal(11, 5, seed=3)
COLUMNS_THEN_ROWS = {"UP": (None, "tp"), "DOWN": ("tp", None)}


def mlp(x):
    return oarlock.relu(x @ UP + BIAS) @ DOWN


@pytest.mark.parametrize("has_rules", [True, False])
def test_a_rule_splits_a_kernel_and_without_one_its_operands_are_whole(has_rules):
    kernels = (SGEMM, bias_relu(sharding="mn,n->mn"))
    if not has_rules:
        kernels = tuple(dataclasses.replace(each, sharding=None) for each in kernels)
    x = normal(4, 6)
    program = trace(mlp, (x,), None, None)
    ShardingRequest.checked({"tp": 3}, COLUMNS_THEN_ROWS, None, None).record(program)
    text = pipeline.emit(program, "cpu", "graph", kernels=kernels)
    # Three shares of 4 columns hold the 11.
    assert ("-> tensor<4x4xf32>" in text, "oar.all_reduce" in text) == (has_rules, has_rules)
    for part in simulate(program, x)[0].parts:
        assert_close(part, np.maximum(x @ UP + BIAS, 0) @ DOWN)


def test_a_condition_must_hold_of_the_shares():
    picky = dataclasses.replace(SGEMM, when=lambda a, b, c: 11 in b.shape)
    with pytest.raises(oarlock.Error, match="does not take one device's share"):
        oarlock.compile(
            mlp, (normal(4, 6),), mesh={"tp": 2}, sharding=COLUMNS_THEN_ROWS, kernels=[picky]
        )


def test_sharded_kernels_run_on_real_ranks(tmp_path):
    class Sharded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(6, 11), torch.nn.Linear(11, 5, bias=False)

        def forward(self, x):
            y = affine(self.down(self.up(x).relu()), 2.0, None, 1)
            return row_extremes(oarlock.shard(y, ("tp", None)))

    model, x = Sharded(), normal(7, 6)
    artifact = oarlock.compile(
        model,
        (torch.from_numpy(x),),
        mesh={"tp": 2},
        sharding={"up.weight": ("tp", None), "down.weight": (None, "tp")},
        kernels=[SGEMM, affine_kernel(), extremes("tests::extremes", sharding="m_->m,m")],
    )
    summary = artifact.summary()
    assert [entry["kind"] for entry in summary["collectives"]] == ["all_reduce"]
    assert len(summary["deliveries"]) == 2
    artifact.save(tmp_path / "model.oar")
    results = shared_job(2).run(tmp_path / "model.oar", x)
    for actual, wanted in zip(results, model(torch.from_numpy(x)), strict=True):
        assert_close(actual, wanted.detach().numpy())


def test_the_padding_of_an_uneven_share_is_zeros(tmp_path):
    x, kernels = np.arange(1, 6, dtype=np.float32), [root(sharding="n->n")]
    artifact = oarlock.compile(
        lambda x: oarlock.sqrt(x - 1),
        (x,),
        mesh={"tp": 2},
        sharding={"x": ("tp",)},
        kernels=kernels,
    )
    assert len(artifact.summary()["deliveries"]) == 1
    artifact.save(tmp_path / "model.oar")
    assert_close(shared_job(2).run(tmp_path / "model.oar", x), np.sqrt(x - 1))
