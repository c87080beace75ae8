"""Experts that are split over a mesh: their collectives, and their results on real ranks."""

import numpy as np
import pytest
from compiled import assert_close, finish
from mpi_jobs import shared_job, use_model
from random_shardings import MESHES, assert_partition_matches
from sharded_models import assert_ranks_match, assert_simulation_matches, build, tokens
from tiny_models import DECODER, Tiny

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_dialects import dtypes, ops
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import shape

CHOSEN = 2
MIXTURE = {**DECODER, "num_hidden_layers": 1, "num_experts_per_tok": CHOSEN}
MODELS = {
    "mixtral": Tiny("MixtralForCausalLM", {**MIXTURE, "num_local_experts": 4}),
    "deep": Tiny("MixtralForCausalLM", {**MIXTURE, "num_local_experts": 4, "num_hidden_layers": 2}),
    # It has a shared expert too.
    "qwen2": Tiny(
        "Qwen2MoeForCausalLM",
        {**MIXTURE, "num_experts": 5, "moe_intermediate_size": 24}
        | {"shared_expert_intermediate_size": 40},
    ),
    # Its experts have biases, and interleave the halves of their first layer.
    "gpt-oss": Tiny("GptOssForCausalLM", {**MIXTURE, "num_local_experts": 4, "head_dim": 8}),
}
# The bytes of one activation at the example sizes. A batch of one is not split further.
A = 4 * DECODER["max_position_embeddings"] * DECODER["hidden_size"]
ROUTED, REDUCED = ("all_to_all", ["ep"], CHOSEN * A), ("all_reduce", ["tp"], A)
# For each plan, its mesh and sharding, and the hand-written collectives of a layer.
PLANS = {
    "annotated": ({"ep": 2}, {"*.experts.*_proj": ("ep", None, None)}, [ROUTED] * 2),
    # The third device has no experts.
    "empty": ({"ep": 3}, "expert", [ROUTED] * 2),
    "data": ({"dp": 2, "ep": 2}, "data,expert", [ROUTED] * 2),
    "tensor": ({"ep": 2, "tp": 2}, "expert,tensor", [REDUCED, ROUTED, ROUTED, REDUCED]),
    "uneven": (
        {"dp": 2, "ep": 3, "tp": 3},
        "data,expert,tensor",
        [REDUCED, ROUTED, ROUTED, REDUCED],
    ),
    "one axis": ({"tp": 2}, "expert+tensor", [REDUCED] * 2),
    "columns only": ({"tp": 2}, "tensor", [REDUCED] * 2),
}
RANDOM = np.random.default_rng(0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*dims):
    return RANDOM.standard_normal(dims, np.float32)


def listed(summary):
    return [(c["kind"], list(c["axes"]), c["bytes"]) for c in summary["collectives"]]


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        *(("mixtral", plan) for plan in PLANS),
        *(slow(name, "empty") for name in ("deep", "qwen2", "gpt-oss")),
        slow("deep", "uneven"),
    ],
)
def test_the_collectives_are_the_hand_written_ones(imported, name, plan):
    mesh, sharding, by_hand = PLANS[plan]
    calls = [list(tokens(*size).values()) for size in ((5, 7), (1, 1))]
    found = assert_simulation_matches(imported(name)[1], mesh, sharding, calls)
    assert listed(found) == by_hand * MODELS[name].config["num_hidden_layers"]


@pytest.mark.parametrize(
    ("name", "plan", "target"),
    [
        ("mixtral", "tensor", "cpu"),
        *(slow("deep", plan, "cpu") for plan in ("annotated", "empty", "data", "one axis")),
        slow("qwen2", "tensor", "cpu"),
        slow("gpt-oss", "empty", "cpu"),
        slow("mixtral", "annotated", "simt"),
    ],
)
def test_ranks_match_pytorch(imported, name, plan, target, tmp_path):
    (model, source, _), (mesh, sharding, _) = imported(name), PLANS[plan]
    build(source, mesh, sharding, path := tmp_path / "model.oar", target)
    assert_ranks_match(model, mesh, path)


@pytest.mark.slow
def test_each_rank_binds_only_its_experts(imported, tmp_path):
    folder, ids = imported("mixtral")[2], tokens(3, 9)["input_ids"]
    whole = oarlock.compile(folder)
    whole.save(tmp_path / "whole.oar")
    empty = import_model(folder, Examples(), Trust(), weights=False)
    found = build(empty, {"ep": 2}, "expert", path := tmp_path / "model.oar")
    assert found["weight_bytes"] < 0.7 * whole.summary()["weight_bytes"]
    expected = oarlock.load(tmp_path / "whole.oar")(ids)["logits"]
    for outputs in shared_job(2).call(use_model, path, "__call__", [ids], {}, weights=folder):
        np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)


def test_no_row_is_dropped_when_all_choose_one_expert(tmp_path):
    up, bias, down = normal(5, 8, 12), normal(5, 12), normal(5, 12, 6)

    def experts(x, chosen, take):
        hidden = x[:, None] @ take(up)[chosen] + take(bias)[chosen][:, None]
        return (hidden * hidden) @ take(down)[chosen]

    rows = oarlock.Dim("rows", min=0, max=512)
    artifact = oarlock.compile(
        lambda x, chosen: experts(x, chosen, oarlock.asarray),
        (normal(4, 8), np.zeros(4, np.int64)),
        dynamic_shapes=[{0: rows}, {0: rows}],
        mesh={"ep": 2},
        sharding="expert",
    )
    # Two rows of each device's go out, and come back narrower.
    assert listed(artifact.summary()) == [("all_to_all", ["ep"], 2 * 4 * n) for n in (8, 6)]
    artifact.save(path := tmp_path / "model.oar")
    for chosen in (
        np.full(301, 4),
        np.full(7, 0),
        RANDOM.integers(-5, 5, 33),
        np.arange(1),
        np.arange(0),
    ):
        x = normal(len(chosen), 8)
        assert_close(shared_job(2).run(path, x, chosen), experts(x, chosen, np.asarray))
    for outcome in shared_job(2).attempt(
        use_model, path, "__call__", [normal(2, 8), np.array([0, 5])], {}
    ):
        assert "index 5 is out of range" in str(outcome)


def test_the_strategy_needs_experts():
    with pytest.raises(oarlock.Error, match="the strategy expert finds nothing to split"):
        oarlock.compile(lambda x: x @ x, (normal(4, 4),), mesh={"ep": 2}, sharding="expert")


def gated_experts(experts):
    """Also the middle of the chain, which must then come back too."""
    with ProgramBuilder() as builder:
        count = builder.dimension("tokens", 0, 64, 4)
        x = builder.input("x", [count, 6], dtypes.F32)
        chosen = ops.reshape(builder.input("chosen", [count, 2], dtypes.I64), [2 * count])
        weights = builder.input("weights", [count, 2], dtypes.F32)
        rows = ops.reshape(ops.broadcast(x, [count, 2, 6], [0, 2]), [2 * count, 6])
        both = ops.routed_matmul(rows, builder.constant(normal(experts, 6, 10)), chosen)
        hidden = ops.elementwise("mul", *(ops.slice(both, [0, n], [2 * count, 5]) for n in (0, 5)))
        result = ops.routed_matmul(hidden, builder.constant(normal(experts, 5, 3)), chosen)
        result = ops.reshape(result, [count, 2, 3])
        weighted = ops.elementwise("mul", result, ops.broadcast(weights, shape(result), [0, 1]))
        return finish(builder, [ops.reduce("sum", weighted, [1]), hidden][: 1 + experts % 2])


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 150))], ids=["few", "many"])
def test_random_shardings(mesh, seeds):
    for seed in seeds:
        experts = (1, 2, 5, 8)[seed // 2 % 4]
        calls = [
            [normal(n, 6), RANDOM.integers(-1, experts + 2, (n, 2)), normal(n, 2)] for n in (1, 7)
        ]
        density = (0.15, 0.5)[seed % 2]
        assert_partition_matches(gated_experts(experts), calls, MESHES[mesh], seed, density)
