"""Hub models on real ranks, against the same model on one device."""

import functools
from collections import Counter

import numpy as np
import pytest
import safetensors
import torch
import transformers
from mpi_jobs import shared_job
from perplexity import prose
from sharded_models import build

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model

pytestmark = pytest.mark.all_models
RANDOM = np.random.default_rng(0)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.lru_cache(maxsize=1)
def imported(name):
    return import_model(name, Examples(), Trust())


def both(name, mesh, sharding, folder, precision=None):
    """The model on one device, the path of the sharded one, and their summaries."""
    paths = folder / "whole.oar", folder / "split.oar"
    summaries = [
        build(imported(name), *how, path, precision=precision)
        for how, path in zip([(None, None), (mesh, sharding)], paths, strict=True)
    ]
    return oarlock.load(paths[0]), paths[1], summaries


def check_close(actual, expected, record_property):
    error = float(abs(actual - expected).max() / abs(expected).max())
    record_property("relative_error", error)
    assert error < 1e-4


@pytest.mark.parametrize(
    ("name", "ranks", "layers"),
    [("openai-community/gpt2", 2, 12), (SMOLLM2, 3, 30)],
    ids=["gpt2", "smollm2"],
)
def test_tensor_parallel(name, ranks, layers, tmp_path, record_property):
    whole, path, (one, each) = both(name, {"tp": ranks}, "tensor+vocabulary", tmp_path)
    assert [c["kind"] for c in each["collectives"]] == ["all_reduce"] * (2 * layers + 1)
    assert each["weight_bytes"] < 1.02 * one["weight_bytes"] / ranks
    ids, job = RANDOM.integers(1000, 30000, (2, 37)), shared_job(ranks)
    check_close(job.run(path, ids)["logits"], whole(ids)["logits"], record_property)
    expected = whole.generate(ids[:, :9], max_new_tokens=16)
    np.testing.assert_array_equal(job.generate(path, ids[:, :9], max_new_tokens=16), expected)


def stored_codes(path):
    """By source weight, each shard's panels of E4M3 codes, as bytes."""
    found = {}
    with safetensors.safe_open(path, "pt") as file:
        for name in sorted(file.keys()):
            if (tensor := file.get_tensor(name)).dtype == torch.float8_e4m3fn:
                found.setdefault(name.partition("#")[0], []).append(
                    tensor.view(torch.uint8).numpy()
                )
    return found


def perplexity(logits_of, windows):
    losses = [
        torch.nn.functional.cross_entropy(
            torch.from_numpy(logits_of(ids[None])[0, :-1]), torch.from_numpy(ids[1:])
        )
        for ids in windows
    ]
    return float(torch.stack(losses).mean().exp())


def test_fp8_keeps_its_codes_and_its_perplexity(tmp_path):
    whole, path, _ = both(SMOLLM2, {"tp": 3}, "tensor", tmp_path, "fp8")
    expected, shards = stored_codes(tmp_path / "whole.oar"), stored_codes(path)
    assert len(expected) == 7 * 30
    for name, (panels,) in expected.items():
        is_by_rows = name.endswith(("o_proj.weight", "down_proj.weight"))
        np.testing.assert_array_equal(np.concatenate(shards[name], int(is_by_rows)), panels)

    text = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(prose(), verbose=False)
    windows, job = np.reshape(text["input_ids"][:4096], (8, 512)), shared_job(3)
    split = perplexity(lambda ids: job.run(path, ids)["logits"], windows)
    ratio = split / perplexity(lambda ids: whole(ids)["logits"], windows)
    print(f"perplexity {split:.3f}, {ratio - 1:+.2%} against one device")
    assert abs(ratio - 1) < 0.005


def test_resnet_split_in_space(tmp_path, record_property):
    whole, path, (_, each) = both("microsoft/resnet-50", {"x": 2}, "spatial", tmp_path)
    counts = Counter(c["kind"] for c in each["collectives"])
    # The stem, the pooling and 16 convolutions have windows, and each may reach both ways.
    assert (counts.keys(), counts["all_reduce"]) == ({"permute", "all_reduce"}, 1)
    assert counts["permute"] <= 2 * 18
    images = RANDOM.standard_normal((2, 3, 224, 224), np.float32)
    check_close(shared_job(2).run(path, images)["logits"], whole(images)["logits"], record_property)
