"""Tiny models under each strategy: their collectives, and their results on real ranks."""

from collections import Counter

import numpy as np
import pytest
import torch
from mpi_jobs import PROGRAMS, run_on_two_hosts, shared_job, use_model
from sharded_models import assert_ranks_match, assert_simulation_matches, build, graph_of, tokens
from tiny_models import DECODER, SMALLEST_BERT, Tiny

from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.contents import summary

MODELS = {
    "llama": Tiny("LlamaForCausalLM", DECODER),
    "qwen2": Tiny("Qwen2ForCausalLM", DECODER),
    "gpt2": Tiny("GPT2LMHeadModel", {**DECODER, "num_key_value_heads": 4}),
    "bert": Tiny("BertModel", SMALLEST_BERT),
    "resnet": Tiny(
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
}
BY_COLUMN = {f"*.{name}_proj.weight": ("tp", None) for name in ("q", "k", "v", "gate", "up")}
LAYERS = DECODER["num_hidden_layers"]
# The bytes of one activation at the example sizes, and of the keys, which have half the heads.
A = 4 * DECODER["max_position_embeddings"] * DECODER["hidden_size"]
KEYS = A // 2
# For each plan, its mesh and sharding, and the hand-written count and bytes of each collective.
PLANS = {
    "columns": ({"tp": 2}, BY_COLUMN, {"all_reduce": (2 * LAYERS, 2 * LAYERS * A)}),
    "data": ({"dp": 2}, "data", {}),
    "tensor": ({"tp": 3}, "tensor", {"all_reduce": (2 * LAYERS, 2 * LAYERS * A)}),
    "vocabulary": (
        {"tp": 2},
        "tensor+vocabulary",
        {"all_reduce": (2 * LAYERS + 1, (2 * LAYERS + 1) * A)},
    ),
    "sequence": (
        {"tp": 2},
        "tensor+sequence",
        dict.fromkeys(["reduce_scatter", "all_gather"], (2 * LAYERS, 2 * LAYERS * A)),
    ),
    "ulysses": ({"sp": 2}, "ulysses", {"all_to_all": (4 * LAYERS, LAYERS * (A + KEYS))}),
    "ring": ({"cp": 3}, "ring", {"permute": (2 * LAYERS, 2 * LAYERS * 2 * KEYS // 3)}),
    "data-tensor": (
        {"dp": 2, "tp": 2},
        "data,tensor",
        {"all_reduce": (2 * LAYERS, 2 * LAYERS * A)},
    ),
}
RANDOM = np.random.default_rng(0)


def totals(collectives):
    counts = Counter(each["kind"] for each in collectives)
    return {
        k: (n, sum(c["bytes"] for c in collectives if c["kind"] == k)) for k, n in counts.items()
    }


@pytest.mark.parametrize("plan", PLANS)
def test_a_strategy_costs_no_more_than_by_hand(imported, plan):
    mesh, sharding, by_hand = PLANS[plan]
    calls = [list(tokens(*size).values()) for size in ((3, 11), (1, 1))]
    found = assert_simulation_matches(imported("llama")[1], mesh, sharding, calls)
    assert totals(found["collectives"]).keys() == by_hand.keys()
    for kind, (count, size) in totals(found["collectives"]).items():
        assert count <= by_hand[kind][0]
        assert size <= by_hand[kind][1]


def test_columns_alone_give_the_hand_written_plan(imported):
    found = summary.summarize(graph_of(imported("llama")[1], {"tp": 2}, BY_COLUMN))
    assert [(c["kind"], c["axes"], c["bytes"]) for c in found["collectives"]] == [
        ("all_reduce", ["tp"], A)
    ] * (2 * LAYERS)
    assert found["deliveries"] == []
    inferred = {s["name"].split(".", 3)[3]: s for s in found["shardings"] if s["origin"]}
    assert inferred.keys() == {"self_attn.o_proj.weight", "mlp.down_proj.weight"}
    assert all(list(map(list, s["axes"])) == [[], ["tp"]] for s in inferred.values())
    assert "mlp.gate_proj.weight" in inferred["mlp.down_proj.weight"]["origin"]


def test_a_fused_qkv_is_split_by_heads_under_every_strategy_at_once(imported):
    mesh, sharding = {"dp": 2, "cp": 2, "tp": 2}, "data,ring,tensor+vocabulary"
    calls = [list(tokens(3, 11).values())]
    found = assert_simulation_matches(imported("gpt2")[1], mesh, sharding, calls)
    reduces = 2 * LAYERS + 1
    assert totals(found["collectives"]) == {
        "all_reduce": (reduces, reduces * A // 2),
        "permute": (LAYERS, LAYERS * A // 2),
    }


@pytest.mark.parametrize("precision", ["fp8", "int8", "nvfp4", "nvfp4-weights"])
def test_shares_that_cut_blocks_keep_the_codes(imported, precision):
    calls = [list(tokens(2, 5).values())]
    assert_simulation_matches(
        imported("llama")[1], {"tp": 3}, "tensor+vocabulary", calls, precision
    )


def test_an_image_takes_one_exchange_for_each_window(imported):
    image = RANDOM.standard_normal((1, 3, 224, 224), np.float32)
    found = assert_simulation_matches(imported("resnet")[1], {"x": 3}, "spatial", [[image]])
    counts = Counter(each["kind"] for each in found["collectives"])
    # The stem, the pooling and two convolutions, each with both neighbours; then the mean.
    assert counts.keys() == {"permute", "all_reduce"}
    assert counts["permute"] <= 2 * 4
    assert counts["all_reduce"] == 1


def check_on_ranks(imported, name, plan, folder, target="cpu"):
    (model, source, _), (mesh, sharding, _) = imported(name), PLANS[plan]
    build(source, mesh, sharding, path := folder / "model.oar", target)
    assert_ranks_match(model, mesh, path)


IN_CI = [("llama", "data-tensor"), ("llama", "ring")]


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        pytest.param(name, plan, marks=() if (name, plan) in IN_CI else pytest.mark.slow)
        for name in ("llama", "qwen2")
        for plan in PLANS
    ],
)
def test_ranks_match_pytorch(imported, name, plan, tmp_path):
    check_on_ranks(imported, name, plan, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["vocabulary", "ring"])
def test_ranks_match_pytorch_on_simt(imported, plan, tmp_path):
    check_on_ranks(imported, "llama", plan, tmp_path, "simt")


def test_ranks_on_two_hosts(imported, tmp_path):
    model, source, _ = imported("bert")
    found = build(source, {"tp": 2}, "tensor", path := tmp_path / "model.oar")
    ids = tokens(1, DECODER["max_position_embeddings"])["input_ids"]
    np.savez(given := tmp_path / "in.npz", input_ids=ids)
    files = ["--inputs", given, "--outputs", tmp_path / "out.npz"]
    received = run_on_two_hosts(PROGRAMS / "oar-run", path, *files)
    assert received >= sum(each["bytes"] for each in found["collectives"]) / 2 > 0
    with torch.no_grad():
        expected = model(torch.from_numpy(ids)).last_hidden_state
    actual = np.load(tmp_path / "out.npz")["last_hidden_state"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_each_rank_binds_its_share_of_a_checkpoint(imported, tmp_path):
    model, source, folder = imported("bert")
    whole = summary.summarize(source.program)["weight_bytes"]
    empty = import_model(folder, Examples(), Trust(), weights=False)
    # Wider vectors would pad so small a model's weights by more.
    path, target = tmp_path / "model.oar", "cpu:x86-64-v3"
    found = build(empty, {"tp": 2}, "tensor+vocabulary", path, target)
    assert found["weight_bytes"] < 0.75 * whole
    ids = tokens(2, 9)["input_ids"]
    with torch.no_grad():
        expected = model(torch.from_numpy(ids)).last_hidden_state
    for outputs in shared_job(2).call(use_model, path, "__call__", [ids], {}, weights=folder):
        np.testing.assert_allclose(outputs["last_hidden_state"], expected, atol=1e-4)
