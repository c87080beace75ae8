"""`sharding="auto"`: its results, what it keeps, its predictions, and its plan files."""

import dataclasses
import json
import re

import numpy as np
import pytest
from compiled import assert_close
from random_programs import random_program
from random_shardings import MESHES, shard_at_random
from sharded_models import assert_ranks_match, tokens
from tiny_models import DECODER, Tiny

import oarlock
from oarlock.api import compile_source
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.sharding.auto import rates
from oarlock_compiler.passes.sharding.auto.costs import Costs
from oarlock_compiler.passes.sharding.auto.drafting import Drafter
from oarlock_compiler.passes.sharding.auto.plans import format_plan
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_compiler.passes.sharding.strategies import STRATEGIES
from oarlock_dialects.errors import CompileError
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ranks import simulate

# Wide enough that splitting its matrices pays.
WIDE = {**DECODER, "hidden_size": 256, "intermediate_size": 704, "vocab_size": 1024}
MODELS = {
    "llama": Tiny("LlamaForCausalLM", WIDE),
    "gpt2": Tiny("GPT2LMHeadModel", {**WIDE, "num_key_value_heads": 4}),
    "mixtral": Tiny("MixtralForCausalLM", {**WIDE, "num_local_experts": 4}),
    "resnet": Tiny(
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
}
TP, DP_TP = {"tp": 2}, {"dp": 2, "tp": 2}
QUERY = "model.layers.*.self_attn.q_proj.weight"
RANDOM = np.random.default_rng(0)


@pytest.fixture
def llama(imported):
    return imported("llama")[1]


def graph_of(source, *request, precision=None, stage="graph", **goal):
    program = source.program.copy()
    if request:
        ShardingRequest.checked(*request, **goal).record(program)
    pipeline.emit(program, "cpu:x86-64-v3", stage, precision=precision)
    return program


def summary_of(source, *request, **options):
    return summary.summarize(graph_of(source, *request, **options))


def total_seconds(found):
    return found["prediction"]["seconds"] + (found["prediction"]["token_seconds"] or 0)


def assert_matches(whole, split, inputs):
    for shards, expected in zip(simulate(split, *inputs), Interpreter(whole)(*inputs), strict=True):
        for actual in shards.parts:
            assert_close(actual, expected, 2e-5)


def assert_round_trip(source, program, path, **options):
    path.write_text(format_plan(summary.summarize(program)["plan"]))
    again = graph_of(source, None, path, **options)
    assert [str(f) for f in again.entry_points()] == [str(f) for f in program.entry_points()]
    assert summary.summarize(again) == summary.summarize(program)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "mesh", "batch", "precision"),
    [
        ("llama", "2x2", 4, None),
        slow("llama", "3", 1, "fp8"),
        slow("llama", "2x2x2", 2, None),
        slow("gpt2", "2", 1, None),
        slow("gpt2", "2x2", 4, None),
        slow("mixtral", "2x2", 2, None),
        slow("resnet", "2x2", 2, None),
    ],
)
def test_a_plan_matches_one_device_and_can_be_passed_back(
    imported, name, mesh, batch, precision, tmp_path
):
    source = imported(name)[1]
    split = graph_of(source, MESHES[mesh], None, precision=precision, plan_sizes={"batch": batch})
    assert summary.summarize(split)["shardings"]
    image = RANDOM.standard_normal((3, 3, 224, 224), np.float32)
    inputs = [image] if name == "resnet" else list(tokens(3, 11).values())
    assert_matches(graph_of(source, precision=precision), split, inputs)
    assert_round_trip(source, split, tmp_path / "plan.json", precision=precision)


@pytest.mark.parametrize("seeds", [range(8), slow(range(8, 200))], ids=["few", "many"])
def test_random_graphs_with_some_annotations(seeds, monkeypatch):
    """On devices that compute so slowly that nearly everything is split."""
    monkeypatch.setattr(rates, "_CPU", rates.Rates(1, 1, 1, 1e3, 0, None))
    for seed in seeds:
        (whole, calls), mesh = random_program(seed, steps=16), list(MESHES.values())[seed % 4]
        split = whole.copy()
        shard_at_random(split, mesh, seed, density=0.1)
        split.set(STRATEGIES, {axis: ["auto"] for axis in list(mesh)[seed % 3 == 0 :]})
        pipeline.emit(split, "cpu", "graph")
        pipeline.emit(whole, "cpu", "graph")
        for inputs in calls:
            assert_matches(whole, split, inputs)


def test_the_plan_beats_the_strategies_and_costs_what_the_solver_thought(llama, monkeypatch):
    estimates = []

    def draft(drafter, splits, base, original=Drafter.draft):
        costs: Costs = drafter._costs
        estimates.append((costs.total_seconds(splits), costs.total_bytes(splits)))
        return original(drafter, splits, base)

    monkeypatch.setattr(Drafter, "draft", draft)
    found = summary_of(llama, TP, "auto")
    assert found["plan"]["shardings"][QUERY] == ["tp", None]
    assert estimates == [
        pytest.approx((total_seconds(found), found["prediction"]["memory_bytes"]), rel=0.05)
    ]
    for strategy in ("data", "tensor", "ring"):
        assert total_seconds(found) <= total_seconds(summary_of(llama, TP, strategy))


def test_a_prediction_agrees_with_arithmetic_and_with_the_compiled_program(llama):
    found = summary_of(llama, TP, "tensor", stage="plan")
    predicted, length, hidden = found["prediction"], WIDE["max_position_embeddings"], 256
    layers, key_width = WIDE["num_hidden_layers"], hidden // 2
    assert predicted["cache_bytes"] == layers * 2 * length * key_width * 4 // 2
    assert predicted["weight_bytes"] == pytest.approx(found["weight_bytes"], rel=0.01)
    logits, inputs = length * 1024 * 4, 2 * length * 8
    assert predicted["activation_bytes"] == pytest.approx(
        found["arena_bytes"] + logits + inputs, rel=0.25
    )
    matrices = layers * hidden * (2 * hidden + 2 * key_width + 3 * 704) // 2 + hidden * 1024
    products = 2 * length * matrices / 50e9
    reduces = 2 * layers * (10e-6 + length * hidden * 4 / 4e9)
    assert products + reduces < predicted["seconds"] < 1.25 * (products + reduces)


def test_a_closed_weight_stays_whole_behind_its_transpose(llama):
    whole = {"*.o_proj.weight": (None, None), "input_ids": (None, "tp")}
    found = summary_of(llama, TP, {QUERY: ("tp", None), **whole})
    assert [each["kind"] for each in found["collectives"]] == ["all_gather", "all_to_all"] * 2


def test_annotations_and_strategies_are_kept(llama, tmp_path):
    by_rows = {"*.0.mlp.up_proj.weight": (None, "tp")}
    sharding = {**by_rows, "dp": "data", "tp": "auto"}
    split = graph_of(llama, DP_TP, sharding)
    found = summary.summarize(split)
    axes = {each["name"]: list(map(list, each["axes"])) for each in found["shardings"]}
    assert axes["model.layers.0.mlp.up_proj.weight"] == [[], ["tp"]]
    assert axes["model.layers.1.mlp.up_proj.weight"] == [["tp"], []]
    # At a batch of 1 the search would have found a better use for that axis.
    assert {name for name, spec in axes.items() if any("dp" in each for each in spec)} == {
        "input_ids",
        "attention_mask",
    }
    assert_matches(graph_of(llama), split, list(tokens(3, 5).values()))
    assert_round_trip(llama, split, tmp_path / "plan.json")


class Perceptron:
    """Two matrices of 1 MiB."""

    up, down = (RANDOM.standard_normal(shape, np.float32) for shape in ((256, 1024), (1024, 256)))

    def __init__(self, hidden=None):
        self._hidden = hidden

    def compile(self, rows=512, **options):
        def forward(x):
            y = oarlock.relu(x @ self.up)
            return (oarlock.shard(y, self._hidden) if self._hidden else y) @ self.down

        return oarlock.compile(forward, (np.zeros((rows, 256), np.float32),), **options)


def split_weights(artifact):
    shardings = artifact.summary()["shardings"]
    return [each["axes"] for each in shardings if each["name"].startswith("constant")]


def test_a_tighter_limit_splits_the_weights_and_an_impossible_one_says_the_least():
    model, by_hand = Perceptron(), [[[], ["tp"]], [["tp"], []]]
    free = model.compile(mesh=TP)
    assert split_weights(free) == []
    tight = model.compile(mesh=TP, memory_limit=free.summary()["prediction"]["memory_bytes"] - 1)
    assert split_weights(tight) == by_hand

    with pytest.raises(oarlock.Error, match="no plan fits in the memory limit of 1024") as error:
        model.compile(mesh=TP, memory_limit="1KiB")
    least = int(re.search(r"the smallest needs (\d+) bytes", str(error.value))[1])
    smallest = model.compile(mesh=TP, memory_limit=least)
    assert 1 << 20 < smallest.summary()["prediction"]["memory_bytes"] <= least


def test_an_output_that_would_not_fit_twice_is_left_whole():
    matrix, rows = np.ones((256, 512), np.float32), np.zeros((4096, 256), np.float32)
    free, tight = (
        oarlock.compile(lambda x: x @ matrix, (rows,), mesh=DP_TP, memory_limit=limit).summary()
        for limit in (None, "14MiB")
    )
    assert free["deliveries"]
    assert tight["deliveries"] == []
    assert tight["prediction"]["memory_bytes"] == (4096 * 768 + 256 * 512) * 4


def test_a_constraint_in_the_model_is_kept_and_turns_the_default_off():
    model = Perceptron(hidden=(None, "tp"))
    assert model.compile(mesh=TP).summary()["plan"] is None
    assert split_weights(model.compile(mesh=TP, sharding="auto")) == [[[], ["tp"]], [["tp"], []]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "data", "memory_limit": "2MiB"}, r"needs \d+ bytes .* limit of 2097152"),
        ({"mesh": {"tp": 1}, "memory_limit": 2e6}, r"2097152 of weights.* limit of 2000000"),
        ({"mesh": None, "memory_limit": 1}, "the model needs .* memory limit of 1 bytes"),
        *(
            ({"memory_limit": x}, "positive number of bytes")
            for x in (0, -1, True, "16 G", "1,5GB")
        ),
        ({"plan_sizes": {"batch": 8}}, "unknown dimension 'batch'; the model has only fixed"),
        ({"plan_sizes": {"batch": 1.5}}, "a size is an integer"),
        ({"sharding": "plan"}, "unknown strategy 'plan'.*such as ./plan.json"),
        ({"sharding": "absent.json"}, "cannot read the plan absent.json: No such file"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(oarlock.Error, match=message):
        Perceptron().compile(**{"mesh": TP} | options)


def plan_with(**entries):
    return json.dumps({"version": 1, "mesh": TP} | entries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is not JSON"),
        ('{"x": ["tp", null],}', "it is not JSON.*line 1"),
        ("[]", "must hold a JSON object"),
        ('{"x": ["tp", null], "x": [null, "tp"]}', "the key 'x' twice"),
        ('{"x": ["dp", null]}', "unknown axis 'dp'"),
        ('{"shardings": {}}', "version None, and this Oarlock reads 1"),
        (plan_with(version=2), "version 2, and this Oarlock reads 1"),
        ('{"version": 1}', "it needs a mesh"),
        (plan_with(mesh={"tp": 4}), "is for the mesh tp=4, not tp=2"),
        (plan_with(sharding={}), "unknown key 'sharding'"),
        (plan_with(shardings=[]), "its shardings must be a JSON object"),
        (plan_with(shardings={"x": ["tp", "tp"]}), "uses the axis tp twice"),
        (plan_with(shardings={"x": ["tp"]}), "is for rank 1"),
        (plan_with(shardings={"y": ["tp", None]}), "matches no input or weight"),
        (plan_with(strategies={"dp": "data"}), "strategies must be those of the mesh's axes"),
        (plan_with(constraints={":matmul": [None, "tp"]}), "go under forward or step"),
        (plan_with(constraints={"forward": {":conv": []}}), "matches no input or activation"),
        (plan_with(constraints={"step": {"x": [None, None]}}), "the model cannot generate"),
        (
            plan_with(shardings={"x": ["tp", None]}, constraints={"forward": {"x": [None, "tp"]}}),
            "conflicts with an annotation: x cannot be both",
        ),
    ],
)
def test_bad_plans(text, message, tmp_path):
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(oarlock.Error, match=message):
        Perceptron().compile(mesh=TP, sharding=path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_object_of_patterns_is_a_plan(encoding, tmp_path):
    (path := tmp_path / "plan.json").write_text('{"x": ["tp", null]}', encoding)
    (found,) = Perceptron().compile(mesh=TP, sharding=str(path)).summary()["shardings"]
    assert (found["name"], found["axes"]) == ("x", [["tp"], []])


def test_sizes_must_be_in_range(llama):
    with pytest.raises(CompileError, match="cannot plan for sequence=73: it runs from 1 to 72"):
        graph_of(llama, TP, "auto", plan_sizes={"sequence": 73})


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "batch"), [(TP, 1), (DP_TP, 4)])
def test_ranks_match_pytorch(imported, mesh, batch, tmp_path):
    model, source, _ = imported("llama")
    request = ShardingRequest.checked(mesh, "auto", plan_sizes={"batch": batch})
    copy = dataclasses.replace(source, program=source.program.copy())
    compile_source(copy, "cpu", None, request=request).save(path := tmp_path / "model.oar")
    assert_ranks_match(model, mesh, path)
