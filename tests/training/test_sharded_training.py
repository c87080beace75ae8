"""Training on a mesh, against training on one device. Dropout is on."""

import functools
from collections import Counter

import numpy as np
import on_ranks
import pytest
from mpi_jobs import shared_job
from sharded_models import build, graph_of
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.ranks import simulate

LLAMA = Tiny("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True, "attention_dropout": 0.1})
GPT2 = Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 32, "n_layer": 1, "n_head": 4})
MODELS = {"llama": LLAMA, "gpt2": GPT2}
OPTIMIZER = oarlock.optim.AdamW(3e-3, max_grad_norm=1.0)


def batch(generator, rows, length):
    tokens = generator.integers(101, size=(rows, length))
    mask = np.ones_like(tokens)
    mask[0, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": np.where(mask, tokens, -100)}


# Some do not divide among the ranks.
BATCHES = [
    batch(np.random.default_rng(number), *size)
    for number, size in enumerate([(4, 12), (3, 9), (1, 16), (8, 5), (4, 12)] * 2)
]


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @functools.cache
    def imported(name):
        save_tiny(MODELS[name], folder := tmp_path_factory.mktemp(name))
        return import_model(folder, Examples(), Trust(), training=Training(OPTIMIZER))

    return imported


def simulated(program):
    state = {}
    calls = (simulate(program, *each.values(), state=state) for each in BATCHES[:3])
    return np.float32([(loss.parts[0], norm.parts[-1]) for loss, norm in calls])


@pytest.fixture(scope="module")
def simulated_alone(source_of):
    return functools.cache(lambda name, how: simulated(graph_of(source_of(name), precision=how)))


def traffic(program):
    found = Counter()
    for each in summary.summarize(program)["collectives"]:
        found[each["kind"]] += each["bytes"]
    return found


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "mesh", "sharding", "precision"),
    [
        ("llama", {"tp": 3}, "tensor+vocabulary", None),
        ("llama", {"dp": 2, "tp": 2}, "zero3,tensor+sequence", None),
        ("llama", {"cp": 2}, "ring", None),
        ("llama", {"dp": 2, "tp": 2}, "auto", None),
        slow("llama", {"sp": 2}, "ulysses", None),
        slow(
            "llama", {"dp": 2}, {"input_ids": ("dp", None), "*.q_proj.weight": ("dp", None)}, None
        ),
        slow("llama", {"dp": 2, "tp": 2}, "zero3,tensor", "fp8"),
        slow("llama", {"dp": 2, "tp": 2}, "zero2,tensor", "fp8-delayed"),
        slow("llama", {"tp": 2}, "tensor", "nvfp4"),
        slow("gpt2", {"dp": 3, "tp": 2}, "zero3,tensor", None),
    ],
)
def test_simulated_ranks_match_one_device(
    source_of, simulated_alone, model, mesh, sharding, precision
):
    split = graph_of(source_of(model), mesh, sharding, precision)
    np.testing.assert_allclose(simulated(split), simulated_alone(model, precision), atol=1e-4)


def test_the_traffic_is_that_of_a_plan_by_hand(source_of):
    source = source_of("llama")
    parameters = sum(x.nbytes for n, x in source.program.weights.items() if n.endswith(".weight"))
    # Besides the gradients, the loss and perhaps the norm travel. Every rank counts the labels.
    assert traffic(graph_of(source, {"dp": 2}, "data")) == {"all_reduce": parameters + 4}
    zero = traffic(graph_of(source, {"dp": 2}, "zero2"))
    assert zero == {"reduce_scatter": parameters, "all_gather": parameters, "all_reduce": 8}
    activation = 72 * 32 * 4
    assert traffic(graph_of(source, {"tp": 2}, "tensor")) == {"all_reduce": 8 * activation + 4}


def test_gradients_travel_in_buckets_during_the_backward_pass(source_of):
    program = source_of("llama").program.copy()
    ShardingRequest.checked({"dp": 2}, "data").record(program)
    lines = pipeline.emit(program, "cpu", "plan").split("func.func @forward")[1].splitlines()
    buckets = [n for n, line in enumerate(lines) if "oar.all_reduce" in line]
    products = [n for n, line in enumerate(lines) if "oar.launch @matmul" in line]
    assert len(buckets) <= 4 < len(Training.of(program).parameters)
    assert any("overlapped" in lines[n] and products[0] < n < products[-1] for n in buckets)


def test_a_memory_limit_changes_the_plan(source_of):
    def memory(limit):
        program = source_of("llama").program.copy()
        ShardingRequest.checked({"x": 2}, "auto", limit, {"sequence": 2}).record(program)
        pipeline.emit(program, "cpu", "graph")
        return summary.summarize(program)["state_bytes"]

    assert memory("300kB") < 0.8 * memory(None)


def test_zero_needs_an_optimizer():
    with pytest.raises(oarlock.Error, match="zero3 needs an optimizer"):
        oarlock.compile(
            lambda x: x * 2, (np.ones(4, np.float32),), mesh={"dp": 2}, sharding="zero3"
        )


@pytest.fixture(scope="module")
def alone(source_of, tmp_path_factory):
    @functools.cache
    def trained(precision):
        build(
            source_of("llama"),
            None,
            None,
            path := tmp_path_factory.mktemp("a") / "step.oar",
            precision=precision,
        )
        return on_ranks.train(path, BATCHES)

    return trained


def on_real_ranks(source, mesh, sharding, path, precision=None):
    build(source, mesh, sharding, path, precision=precision)
    return shared_job(np.prod(list(mesh.values()))).call(on_ranks.train, path, BATCHES)


@pytest.mark.parametrize(
    ("mesh", "sharding", "most_state"),
    [
        ({"dp": 4}, "zero3", 0.3),
        slow({"dp": 2}, "data", 1),
        slow({"tp": 2}, "tensor", 0.6),
        slow({"dp": 4}, "zero1", 0.51),
        slow({"dp": 4}, "zero2", 0.51),
        slow({"cp": 2}, "ring", 1),
        slow({"dp": 2, "tp": 2}, "zero3,tensor+vocabulary", 0.3),
    ],
)
def test_ten_steps_on_real_ranks_match_one_device(
    source_of, alone, mesh, sharding, most_state, tmp_path
):
    expected, whole = alone(None)
    path = tmp_path / "step.oar"
    for figures, held in on_real_ranks(source_of("llama"), mesh, sharding, path):
        np.testing.assert_allclose(figures, expected, rtol=0, atol=1e-4)
        assert held <= most_state * whole
    print(
        f"{sharding}: {np.abs(figures - expected)[:, 0].max():.1e}, {held / whole:.3f} of the state"
    )

    # Only the last rank sees it.
    bad = BATCHES[0] | {"labels": BATCHES[0]["labels"].copy()}
    bad["labels"][-1, -1] = 101
    job = shared_job(np.prod(list(mesh.values())))
    for report, is_unchanged in job.call(on_ranks.is_unchanged_by, path, BATCHES[0], bad):
        assert "101" in report
        assert is_unchanged


@pytest.mark.slow
def test_fp8_on_real_ranks_matches_one_device(source_of, alone, tmp_path):
    """A sum in another order can tip a code, so the bound is a tenth of what FP8 itself changes."""
    (expected, _), (wide, _) = alone("fp8"), alone(None)
    mesh, path = {"dp": 2, "tp": 2}, tmp_path / "step.oar"
    figures = on_real_ranks(source_of("llama"), mesh, "data,tensor", path, "fp8")[0][0]
    error, rounding = (np.abs(each - expected)[:, 0].max() for each in (figures, wide))
    print(f"fp8: {error:.1e}, where f32 differs by {rounding:.1e}")
    assert error <= rounding / 10
