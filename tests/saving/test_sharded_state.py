"""Checkpoints and weights of steps whose state is split over real MPI ranks."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import saving_on_rank
from mpi_jobs import PROGRAMS, shared_job, wait_until
from saving_on_rank import resume, train_and_save
from small_step import Small, is_being_saved, listing, save_small
from stepping import batches
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock.cli.main import main

SMALL_BATCHES = [{name: data[step] for name, data in batches(6).items()} for step in range(6)]
TOKENS = np.random.default_rng(0).integers(101, size=(8, 4, 12))
TEXT_BATCHES = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
GPT2 = Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4})
LLAMA = Tiny("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True, "attention_dropout": 0.1})


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "step.oar"
    return save_small(path, mesh={"dp": 2}, sharding="zero3")


def test_ranks_save_and_resume_together(split, tmp_path):
    job = shared_job(2)
    first, second = job.call(train_and_save, split, SMALL_BATCHES, tmp_path, wait=False)
    np.testing.assert_equal(first, second)
    losses, halfway, last = first
    untrained = {name: tensor.numpy() for name, tensor in Small().state_dict().items()}
    exported = safetensors.numpy.load_file(tmp_path / "weights" / "model.safetensors")
    np.testing.assert_equal(exported, untrained | last)
    (folder,) = (tmp_path / "run").iterdir()
    assert listing(folder) == ["index.json", "shard-00000.safetensors", "shard-00001.safetensors"]

    for rank in (0, 1):
        for errors in job.call(saving_on_rank.save_with_a_full_disk, split, folder.parent, rank):
            assert len(errors) == 2 - rank and all("File too large" in each for each in errors)
    assert listing(folder.parent) == [folder.name, "w"]

    # Only rank 1 reads what is damaged.
    job.call(train_and_save, split, SMALL_BATCHES[:2], tmp_path)
    with open(folder.parent / "checkpoint-000002-step-1/shard-00001.safetensors", "r+b") as shard:
        shard.seek(-4, os.SEEK_END)
        shard.write(b"oops")
    for resumed, weights, (warning,), _ in job.call(resume, split, SMALL_BATCHES, folder.parent):
        assert resumed == losses[3:] and "shard-00001.safetensors does not match" in warning
        np.testing.assert_equal(weights, halfway)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "meshes"),
    [
        (GPT2, [({"dp": 2, "tp": 2}, "zero3,tensor"), ({"tp": 3}, "tensor"), (None, None)]),
        (LLAMA, [({"pp": 2}, None), ({"dp": 3}, "zero1"), (None, None)]),
        (LLAMA, [(None, None), ({"dp": 2, "pp": 2}, "zero3")]),
    ],
    ids=["dp-tp", "from-pp", "to-pp"],
)
def test_a_checkpoint_resumes_under_any_mesh(tiny, meshes, tmp_path):
    source = save_tiny(tiny, tmp_path / "source")
    optimizer = oarlock.optim.AdamW(3e-3, frozen=["*.1.mlp"])

    def run(function, mesh, sharding, folder):
        path = tmp_path / "step.oar"
        options = {"optimizer": optimizer, "mesh": mesh, "sharding": sharding}
        oarlock.compile(tmp_path / "source", **options).save(path)
        if mesh is None:
            return [function(path, TEXT_BATCHES, folder)]
        return shared_job(int(np.prod([*mesh.values()]))).call(function, path, TEXT_BATCHES, folder)

    losses, halfway, last = run(train_and_save, *meshes[0], tmp_path)[0]
    saved = type(source).from_pretrained(tmp_path / "weights").state_dict()
    for name, tensor in source.named_parameters():
        np.testing.assert_array_equal(saved[name], last.get(name, tensor.detach()))
    for mesh, sharding in meshes[1:]:
        outcomes = run(resume, mesh, sharding, tmp_path / "run")
        print(mesh, np.abs(np.subtract(outcomes[0][0], losses[4:])).max(), [o[3] for o in outcomes])
        for resumed, weights, warnings, _ in outcomes:
            np.testing.assert_equal((weights, warnings), (halfway, []))
            np.testing.assert_allclose(resumed, losses[4:], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_each_rank_reads_only_its_own_shard(split, tmp_path):
    job = shared_job(2)
    job.call(train_and_save, split, SMALL_BATCHES, tmp_path)
    (shard,) = tmp_path.glob("run/*/shard-00000.safetensors")
    held = sum(data.nbytes for data in safetensors.numpy.load_file(shard).values())
    # Once to check, and once to load.
    assert job.call(resume, split, SMALL_BATCHES, tmp_path / "run")[0][3] == 2 * held


def ranks_of(data):
    """The ranks whose command names this file."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (folder / "cmdline").read_text(errors="replace")
            if str(data) in words and re.match(r"[^\0]*\0-P\0-m\0oarlock.cli.supervised", words):
                found.append(int(folder.name))
    return sorted(found)


@pytest.mark.slow
def test_twenty_kills_of_ranks_leave_the_same_bits(split, tmp_path, capfd):
    data, folder, generator = (
        tmp_path / "data.safetensors",
        tmp_path / "run",
        np.random.default_rng(0),
    )
    safetensors.numpy.save_file(batches(32), data)
    words = ["train", str(split), f"--data={data}", "--repeat", "--threads=1", "--seed=1"]
    faulty = ["--steps=100000000", f"--checkpoint={folder}", "--save-every=3", "--restarts=20"]
    command = [PROGRAMS / "oarlock", *words, *faulty, "--log-every=10"]
    during_saves = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for count in range(21):
                assert count == 0 or any(line.startswith("Resumed") for line in process.stdout)
                assert next(process.stdout).startswith("step")
                if count == 20:
                    break
                victim = generator.choice(ranks_of(data))
                time.sleep(generator.uniform(0, 0.05))
                while count % 2 == 0 and not is_being_saved(folder):
                    time.sleep(0.0002)
                during_saves += is_being_saved(folder)
                os.kill(victim, signal.SIGKILL)
        finally:
            process.terminate()
            out, _ = process.communicate(timeout=100)
    wait_until(lambda: not ranks_of(data))
    assert process.returncode == 128 + signal.SIGTERM and during_saves >= 5
    assert capfd.readouterr().err.count("; restart ") == 20
    steps = re.search(r"Saved the checkpoint of step (\d+)", out)[1]

    assert main([*words, f"--steps={steps}", f"--checkpoint={tmp_path / 'calm'}"]) == 0
    ours, theirs = max(folder.glob("checkpoint-*")), max(tmp_path.glob("calm/checkpoint-*"))
    print(f"{steps} steps, {during_saves} kills during a save")
    for path in theirs.iterdir():
        assert (ours / path.name).read_bytes() == path.read_bytes()
