"""Plans for Llamas of full size, from their configs alone. `make bench-planning` times these."""

from collections import Counter

import pytest
from planning import import_config

from oarlock.api import compile_source
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.sharding.request import ShardingRequest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llama_7b():
    return import_config("llama2_7b").program


def summary_of(program, mesh, sharding, batch=1, memory_limit=None, target="cpu"):
    program = program.copy()
    ShardingRequest.checked(mesh, sharding, memory_limit, {"batch": batch}).record(program)
    pipeline.emit(program, target, "graph", precision=None if target == "cpu" else "bf16")
    return summary.summarize(program)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize(
    ("mesh", "by_hand", "batch"),
    [({"tp": 8}, "tensor", 1), ({"dp": 2, "tp": 4}, "data,tensor", 8)],
    ids=["8", "2x4"],
)
def test_auto_costs_no_more_than_by_hand(llama_7b, mesh, by_hand, batch, target):
    found, written = (
        summary_of(llama_7b, mesh, sharding, batch, target=target)["prediction"]
        for sharding in ("auto", by_hand)
    )
    for figure in ("seconds", "token_seconds", "memory_bytes"):
        assert found[figure] <= written[figure]


def test_a_tighter_limit_splits_the_embedding(llama_7b):
    free, tight = (
        summary_of(llama_7b, {"tp": 8}, "auto", memory_limit=limit) for limit in ("16GiB", "4.2GB")
    )
    assert tight["prediction"]["memory_bytes"] <= 4.2e9 < free["prediction"]["memory_bytes"]
    assert "tp" not in free["plan"]["shardings"]["model.embed_tokens.weight"]
    assert "tp" in tight["plan"]["shardings"]["model.embed_tokens.weight"]


def test_70b_compiles_for_512_devices():
    request = ShardingRequest.checked({"dp": 64, "tp": 8}, "data,tensor+vocabulary")
    found = compile_source(import_config("llama2_70b"), "cpu", None, request=request).summary()
    assert Counter(each["kind"] for each in found["collectives"]) == {"all_reduce": 2 * 80 + 1}
    assert found["weight_bytes"] == pytest.approx(4 * 68.98e9 / 8, rel=1e-3)
    assert found["prediction"]["weight_bytes"] == pytest.approx(found["weight_bytes"], rel=1e-3)
