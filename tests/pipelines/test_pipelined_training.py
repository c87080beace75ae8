"""Pipelined training steps on real ranks, against PyTorch and against one device."""

import json

import gpu_built
import numpy as np
import on_rank
import on_stage
import pytest
import stand_in
import torch
from mpi_jobs import Job, shared_job
from staged_models import (
    WIDTH,
    WORDS,
    Normalized,
    Words,
    as_tensors,
    assert_same_training,
    compile_imported,
    export,
    request_for,
    save_imported,
    word_batches,
)
from tiny_models import DECODER, Tiny, save_tiny

from oarlock.cli.main import main
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock.optim import SGD, AdamW
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.pipelining import SCHEDULES
from oarlock_compiler.features.training import Training

slow = pytest.mark.slow
OPTIMIZER = SGD(lr=0.1, momentum=0.9, max_grad_norm=2.0)
BATCHES = word_batches([8, 5, 3, 7, 2, 8])
# A step that must be skipped.
BATCHES[3]["importance"][-1] = np.inf


def imported(model, optimizer, **examples):
    return import_model(model, Examples(**examples), Trust(), training=Training(optimizer)).program


@pytest.fixture(scope="module")
def words():
    return imported(optimizer=OPTIMIZER, **export(Words(), BATCHES[0]))


@pytest.fixture(scope="module")
def pytorchs():
    model, history = Words(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in BATCHES:
        optimizer.zero_grad()
        loss = model(**as_tensors(batch))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        if norm.isfinite():
            optimizer.step()
        history.append([loss.item(), norm.item()])
    return np.array(history), {name: p.detach().numpy() for name, p in model.named_parameters()}


@pytest.fixture(scope="module")
def two_stages(words, tmp_path_factory):
    path = tmp_path_factory.mktemp("stages") / "step.oar"
    return save_imported(path, words, {"pp": 2}, micro_batches=3, stage_starts=["blocks.2"])


def test_two_stages_take_pytorchs_steps(two_stages, pytorchs):
    assert np.isnan(pytorchs[0][3]).all() and pytorchs[0][0, 1] > 2
    assert_same_training(shared_job(2).call(on_stage.train, two_stages, BATCHES), pytorchs)


@pytest.mark.parametrize(
    ("mesh", "sharding", "schedule", "count"),
    [
        ({"pp": 2}, None, "interleaved", 5),
        ({"pp": 2}, None, "zero-bubble", 4),
        pytest.param({"pp": 2}, None, "gpipe", 2, marks=slow),
        pytest.param({"pp": 2}, None, "zero-bubble", 1, marks=slow),
        pytest.param({"stages": 4}, "pipeline", "1f1b", 6, marks=slow),
        pytest.param({"pp": 2, "dp": 2}, "zero1", "1f1b", 2, marks=slow),
        pytest.param({"dp": 2, "pp": 2}, "zero2", "zero-bubble", 3, marks=slow),
        pytest.param({"dp": 2, "pp": 2}, "zero3", "interleaved", 2, marks=slow),
    ],
)
def test_a_schedule_takes_pytorchs_steps(
    words, pytorchs, tmp_path, mesh, sharding, schedule, count
):
    path = save_imported(tmp_path / "step.oar", words, mesh, sharding, schedule, count)
    job = shared_job(int(np.prod(list(mesh.values()))))
    assert_same_training(job.call(on_stage.train, path, BATCHES), pytorchs)


def test_a_tied_weight_crosses_once_each_way(two_stages, capsys):
    assert main(["inspect", str(two_stages), "--json"]) == 0
    sends = [c for c in json.loads(capsys.readouterr().out)["collectives"] if c["kind"] == "send"]
    assert [each["position"] for each in sends if each["bytes"] == WORDS * WIDTH * 4] == [0, 1]


def test_a_rank_holds_only_its_own_states(two_stages):
    first, last = shared_job(2).call(on_stage.held_states, two_stages)
    assert first & last == {"#learning_rate", "#step"}
    assert {"embedding.weight", "blocks.1.bias", "blocks.1.bias#momentum_buffer"} < first
    assert {"blocks.2.weight", "blocks.2.weight#momentum_buffer", "head.bias"} < last


@pytest.mark.parametrize(("name", "op"), [("ids", "embedding"), ("labels", "cross_entropy")])
def test_a_call_that_fails_on_one_stage_changes_no_state(two_stages, name, op):
    job, good = shared_job(2), BATCHES[0]
    bad = good | {name: good[name].copy()}
    bad[name][-1, 0] = WORDS
    history, expected = job.call(on_stage.train, two_stages, [good])[0]
    for message, loss, tensors in job.call(on_stage.fail_and_go_on, two_stages, bad, good):
        assert f"index {WORDS} is out of range for size {WORDS} in aten.{op}" in message
        assert loss == history[0, 0]
        np.testing.assert_equal(tensors, expected)


@slow
def test_a_checkpoint_resumes_on_one_device_and_back(words, two_stages, pytorchs, tmp_path):
    job, alone = shared_job(2), save_imported(tmp_path / "alone.oar", words)
    job.call(on_stage.train, two_stages, BATCHES[:2], checkpoint=tmp_path / "first")
    on_stage.train(alone, BATCHES[2:4], checkpoint=tmp_path / "second", resume=tmp_path / "first")
    outcomes = job.call(on_stage.train, two_stages, BATCHES[4:], resume=tmp_path / "second")
    assert_same_training(outcomes, (pytorchs[0][4:], pytorchs[1]))


def test_memory_follows_the_schedule():
    program = imported(optimizer=OPTIMIZER, **export(Words(), word_batches([64])[0]))
    arenas = {}
    for schedule in ("gpipe", "1f1b"):
        copy = program.copy()
        request_for({"pp": 2}, None, schedule, 16, ["blocks.2"]).record(copy)
        pipeline.emit(copy, "cpu", "plan")
        positions = summary.summarize(copy)["pipeline"]["positions"]
        arenas[schedule] = np.array([each["arena_bytes"] for each in positions])
        expected = [16, 16] if schedule == "gpipe" else [2, 1]
        assert [each["most_in_flight"] for each in positions] == expected
    assert (arenas["1f1b"] < 0.5 * arenas["gpipe"]).all()


@slow
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_messages_travel_through_nccl(words, pytorchs, tmp_path, schedule):
    libraries = stand_in.build_with_nccl(tmp_path)
    path = tmp_path / "step.oar"
    contents = compile_imported(words, {"pp": 2}, None, schedule, 3, target="simt")
    write_artifact(contents, path)
    assert_same_training(shared_job(2).call(on_stage.train, path, BATCHES), pytorchs)
    write_artifact(gpu_built.for_cuda(contents), path)
    with Job(2, {"NCCL_STAND_IN_FOLDER": str(libraries[1].parent)}) as job:
        job.call(on_rank.use_stand_ins, *libraries, gpus=2)
        assert_same_training(job.call(on_stage.train, path, BATCHES), pytorchs)
        for violations, leaks, calls in job.call(on_rank.report_of_stand_ins, *libraries):
            assert not violations and not leaks and not [c for c in calls if "violation" in c]
            assert any(call.startswith("ncclGroup") for call in calls)


@slow
def test_batch_norm_and_accumulation_train_in_one_micro_batch(tmp_path):
    torch.manual_seed(0)
    batches = [{"x": x} for x in torch.randn(6, 7, 64).numpy()]
    optimizer = SGD(lr=0.1, accumulation_steps=2)
    program = imported(Normalized(), optimizer, kwargs=as_tensors(batches[0]))
    expected = on_stage.train(save_imported(tmp_path / "alone.oar", program), batches)
    path = save_imported(tmp_path / "step.oar", program, {"pp": 2}, micro_batches=1)
    assert_same_training(shared_job(2).call(on_stage.train, path, batches), expected)


@slow
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("f16", 1e-2), ("bf16", 5e-2), ("fp8-delayed", 1e-4)]
)
def test_narrow_floats_match_one_device(words, tmp_path, precision, tolerance):
    """In 16 bits each micro-batch's gradient is rounded, and on one device only their sum."""
    alone = save_imported(tmp_path / "alone.oar", words, precision=precision)
    path = save_imported(tmp_path / "step.oar", words, {"pp": 2}, precision=precision)
    outcomes = shared_job(2).call(on_stage.train, path, BATCHES)
    assert_same_training(outcomes, on_stage.train(alone, BATCHES), tolerance)


def text_batches():
    """Ten, with padding, and mostly of sizes that do not divide."""
    generator = np.random.default_rng(0)
    for size in (8, 5, 3, 7, 1, 8, 6, 9, 2, 4):
        ids = generator.integers(101, size=(size, generator.integers(6, 14)))
        lengths = generator.integers(2, ids.shape[1] + 1, size=(size, 1))
        mask = (np.arange(ids.shape[1]) < lengths).astype(np.int64)
        yield {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}


LANGUAGE_MODELS = {
    "llama": Tiny("LlamaForCausalLM", DECODER | {"attention_dropout": 0.1}),
    "gpt2": Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4}),
}


@pytest.fixture(scope="module")
def language_model(request, tmp_path_factory):
    """Its step, and what that does on one device. Both models have dropout."""
    folder = tmp_path_factory.mktemp(request.param)
    save_tiny(LANGUAGE_MODELS[request.param], folder)
    program = imported(str(folder), AdamW(lr=1e-3, eps=1e-6, max_grad_norm=1.0))
    return program, on_stage.train(save_imported(folder / "alone.oar", program), text_batches())


@slow
@pytest.mark.parametrize(
    ("language_model", "mesh", "sharding", "schedule"),
    [
        *(("llama", {"pp": 2}, None, schedule) for schedule in SCHEDULES),
        ("llama", {"dp": 2, "tp": 2, "pp": 2}, "data,tensor", "1f1b"),
        ("llama", {"tp": 2, "pp": 2}, "tensor+sequence+vocabulary", "zero-bubble"),
        ("llama", {"dp": 2, "pp": 2}, None, "1f1b"),
        ("gpt2", {"pp": 4}, None, "1f1b"),
    ],
    indirect=["language_model"],
    scope="module",
)
def test_ten_steps_match_one_device(language_model, tmp_path, mesh, sharding, schedule):
    program, expected = language_model
    path = save_imported(tmp_path / "step.oar", program, mesh, sharding, schedule)
    job = shared_job(int(np.prod(list(mesh.values()))))
    assert_same_training(job.call(on_stage.train, path, list(text_batches())), expected)
