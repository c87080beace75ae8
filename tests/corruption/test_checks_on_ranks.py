"""The checksums of collectives and the comparison of replicas, on real ranks."""

import dataclasses
import re
import subprocess
from pathlib import Path

import collective_cases
import flipping
import ml_dtypes
import numpy as np
import on_rank
import pytest
import safetensors.numpy
import sharded_plans
import stand_in
from flipping_pass import compile_faulty, small_loss
from mpi_jobs import Job, shared_job, use_model
from stepping import batches
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
import oarlock_runtime
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.features import corruption

RANKS = 3
DATA = batches(12)
BATCH = {name: data[0] for name, data in DATA.items()}


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    library = tmp_path_factory.mktemp("device") / "flipping.so"
    source, prefix = Path(__file__).with_name("flipping_device.c"), oarlock_runtime.get_prefix()
    flags = ["-shared", "-fPIC", f"-I{prefix}/include"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


@pytest.fixture
def save(tmp_path):
    def write(contents):
        sections = {corruption.SECTION: corruption.encode_section(1)}
        write_artifact(dataclasses.replace(contents, sections=sections), tmp_path / "plan.oar")
        return tmp_path / "plan.oar"

    return write


def compile_step(folder, sharding):
    options = {"optimizer": oarlock.optim.AdamW(1e-2), "mesh": {"dp": RANKS}, "sharding": sharding}
    artifact = compile_faulty(small_loss, kwargs=BATCH, detect_corruption=1, **options)
    artifact.save(folder / "step.oar")
    return folder / "step.oar", artifact.summary()


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return compile_step(tmp_path_factory.mktemp("step"), "data")[0]


def hard_cases(members):
    """Random bits have subnormals, overflows, NaNs and infinities."""
    every_kind = collective_cases.of_every_kind((members,), [0, 1, 20011])
    return every_kind + collective_cases.of_every_reduction(members, 300)


@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
def test_clean_collectives_raise_no_alarm(save, overlapped):
    job, cases = shared_job(RANKS), hard_cases(RANKS)
    path = save(sharded_plans.collectives((RANKS,), cases, overlapped))
    outputs = job.call(use_model, path, "__call__", [data for _, data in cases], {})
    collective_cases.check((RANKS,), cases, outputs)
    inputs, path = collective_cases.dispatch_inputs(RANKS), save(sharded_plans.dispatch(RANKS))
    collective_cases.check_dispatch(*inputs, job.call(use_model, path, "__call__", inputs, {}))


@pytest.mark.slow
@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
def test_clean_collectives_of_a_device_raise_no_alarm(save, tmp_path, overlapped):
    libraries, cases = stand_in.build_with_nccl(tmp_path), hard_cases(2)
    plan = sharded_plans.on_device(sharded_plans.collectives((2,), cases, overlapped), "cuda")
    with Job(2, {"NCCL_STAND_IN_FOLDER": str(libraries[1].parent)}) as job:
        job.call(on_rank.use_stand_ins, *libraries, gpus=2)
        job.call(on_rank.load, save(plan))
        collective_cases.check((2,), cases, job.call(on_rank.call, *(data for _, data in cases)))
        for violations, leaks, _ in job.call(on_rank.report_of_stand_ins, *libraries):
            assert not violations and not leaks


@pytest.mark.parametrize(
    "kinds, dtype, bit",
    [
        (["all_gather", "all_to_all", "permute"], np.float32, 0),
        (["all_reduce", "reduce_scatter"], np.float32, 32 * 700 + 16),
        (["all_reduce", "reduce_scatter"], ml_dtypes.bfloat16, 16 * 700 + 8),
    ],
)
def test_a_flip_in_what_arrives_is_caught(save, device, kinds, dtype, bit):
    data = np.random.default_rng(0).uniform(1, 2, (RANKS, 9000)).astype(dtype)
    ring = {"pairs": ((0, 1), (1, 2), (2, 0))}
    cases = [({"kind": k, "axes": (0,), **(ring if k == "permute" else {})}, data) for k in kinds]
    path, inputs = save(sharded_plans.collectives((RANKS,), cases)), [data] * len(kinds)
    found = shared_job(RANKS).call(
        flipping.flip_each_arrival, path, device, inputs, 1, bit, len(kinds)
    )
    assert found == [found[0]] * RANKS
    for number, ((name, message), _) in enumerate(found[0]):
        assert name == "CorruptResultError"
        assert message.startswith(
            f"silent data corruption on rank 1 at step 2: the checksum of the {kinds[number]} for "
            f"case {number} does not match"
        )


def test_a_wrong_sum_on_one_rank_fails_all_and_changes_none(step):
    found = shared_job(RANKS).call(flipping.flip_each_matmul, step, BATCH, 1, 8)
    assert found == [found[0]] * RANKS and found[0][1]
    for name, message in found[0][0]:
        assert name == "CorruptResultError"
        assert re.match(r"silent data corruption on rank 1 at step 2: the kernel \w+, for", message)


def test_a_collective_after_the_update_is_told_from_one_before(tmp_path, device):
    path, summary = compile_step(tmp_path, "zero1")
    found = shared_job(RANKS).call(
        flipping.flip_each_arrival,
        path,
        device,
        [*BATCH.values()],
        2,
        30,
        len(summary["collectives"]),
    )
    outcomes = [(name, is_kept) for each in found for (name, _), is_kept in each]
    assert {name for name, _ in outcomes} == {"CorruptResultError", "CorruptStateError"}
    assert all(is_kept for name, is_kept in outcomes if name == "CorruptResultError")


def test_replicas_that_differ_are_neither_saved_nor_trained(step, tmp_path):
    message = "silent data corruption on rank 2 by step 0: the replicas of 'WEIGHTS.second' differ"
    found = shared_job(RANKS).call(flipping.outcomes_after_spoiling, step, tmp_path / "run", 2)
    assert found == [(("CorruptStateError", message),) * 2] * RANKS
    assert not (tmp_path / "run").exists()


def test_train_goes_back_to_a_checkpoint(step, tmp_path):
    safetensors.numpy.save_file(DATA, tmp_path / "data.safetensors")

    def train(name, **faults):
        words = [step, "--data", tmp_path / "data.safetensors", "--steps=12", "--save-every=4"]
        words += ["--checkpoint", tmp_path / name, "--export", tmp_path / f"{name}.safetensors"]
        words += ["--rollbacks=4"]
        found = shared_job(RANKS).call(flipping.train_with_faults, words, faulty_rank=1, **faults)
        assert [status for status, _ in found] == [0] * RANKS, found
        return found[0][1], (tmp_path / f"{name}.safetensors").read_bytes()

    # Before any checkpoint, as one is due, and in the last step.
    errors, weights = train("faulty", weights=[1, 9, 18], sums=[12])
    assert weights == train("clean")[1]
    assert re.findall(r"; (.*) \(rollback", errors) == [
        "starting over, since there is no checkpoint",
        "going back to the checkpoint of step 4",
        "making the step again",
        "going back to the checkpoint of step 8",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mesh": {"tp": 2}, "sharding": "tensor"},
        {"mesh": {"pp": 2}, "schedule": "zero-bubble", "micro_batches": 2},
        {"mesh": {"dp": 2}, "sharding": "zero3", "precision": "bf16"},
    ],
    ids=["tensor", "pipeline", "zero3"],
)
def test_every_matmul_of_a_sharded_llama_is_checked(tmp_path, options):
    save_tiny(Tiny("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}), tmp_path / "llama")
    options |= {"optimizer": oarlock.optim.AdamW(), "detect_corruption": 1}
    compile_faulty(tmp_path / "llama", **options).save(path := tmp_path / "step.oar")
    tokens = np.random.default_rng(0).integers(101, size=(4, 9))
    # Three products for each of a layer's seven weights, and for the head.
    count = 3 * (7 * DECODER["num_hidden_layers"] + 1)
    inputs = {"input_ids": tokens, "labels": tokens}
    for errors, is_kept in shared_job(2).call(flipping.flip_each_matmul, path, inputs, None, count):
        assert is_kept
        assert [error and error[0] for error in errors] == ["CorruptResultError"] * count
