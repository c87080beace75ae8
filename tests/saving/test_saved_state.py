"""What a loaded training step offers: its rate, its norm, its weights and its checkpoints."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from small_step import RATE, Small, listing, save_small, train
from stepping import batches, whole_state

import oarlock
import oarlock_runtime
from oarlock_runtime import Error, _checkpoint_series, load

SHARD = "shard-00000.safetensors"
EXAMPLES = Path(__file__).parents[2] / "examples" / "c"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("step") / "step.oar")


@contextlib.contextmanager
def files_of_at_most(size):
    """Writing more fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_learning_rate_changes_between_calls(step):
    model = load(step)
    assert (model.learning_rate, model.gradient_norm) == (RATE, None)
    before = model.state_dict()
    model.learning_rate = 0
    train(model, 0, 1)
    after = model.state_dict()
    assert model.gradient_norm > 0
    np.testing.assert_array_equal(after["head.weight"], before["head.weight"])
    assert not np.array_equal(after["norm.running_mean"], before["norm.running_mean"])
    for wrong in (-1, np.nan, np.inf, 1e39, "0.1", None, True, np.ones(2)):
        with pytest.raises(Error, match="learning rate must be a finite number"):
            model.learning_rate = wrong
    assert model.learning_rate == 0


def test_the_seed_chooses_the_dropout(step):
    losses = [train(load(step, seed=seed), 0, 2) for seed in (None, 0, 1, 2**64 - 1)]
    assert losses[0] == losses[1] and len({tuple(each) for each in losses}) == 3
    with pytest.raises(Error, match="seed must be an integer of 0 or more"):
        load(step, seed=-1)


def test_each_skipped_step_is_warned_of_at_the_callers_line(step):
    model, (x, y) = load(step), batches(1).values()
    with pytest.warns(RuntimeWarning) as caught:
        for _ in range(2):
            model(x[0], y[0] * np.inf)
    assert [(str(each.message), each.filename) for each in caught] == [
        (f"step {count} was skipped, because its gradients are not finite", __file__)
        for count in (1, 2)
    ]
    assert not np.isfinite(model.gradient_norm)


def test_a_model_without_an_optimizer_says_so(tmp_path):
    oarlock.compile(lambda x: -x, (np.zeros(1, np.float32),)).save(tmp_path / "plain.oar")
    model = load(tmp_path / "plain.oar", seed=1)
    assert model.state_dict() == {}
    for action, message in [
        (lambda: model.learning_rate, "without an optimizer"),
        (lambda: model.save_weights(tmp_path), "without an optimizer"),
        (lambda: model.save_state(tmp_path), "has no state"),
        (lambda: model.load_state(tmp_path), "has no state"),
    ]:
        with pytest.raises(Error, match=message):
            action()


def test_saved_weights_are_a_whole_state_dict(step, tmp_path):
    model, module = load(step), Small()
    train(model, 0, 3)
    model.save_weights(tmp_path / "weights.safetensors")
    saved = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    expected = {n: t.numpy() for n, t in module.state_dict().items()} | model.state_dict()
    np.testing.assert_equal(saved, expected)
    assert saved["norm.num_batches_tracked"] == 3
    module.load_state_dict({name: torch.tensor(data) for name, data in saved.items()})


def test_frozen_weights_come_from_the_checkpoint_that_was_bound(step, tmp_path):
    given = {name: tensor.numpy() + 1 for name, tensor in Small().state_dict().items()}
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({name: np.asarray(data) for name, data in given.items()}, path)
    (tmp_path / "notes.txt").touch()
    model = load(step, weights=tmp_path)
    for count in (1, 2):
        train(model, count, count + 1)
        model.save_weights(tmp_path)
        np.testing.assert_equal(safetensors.numpy.load_file(path), given | model.state_dict())
    assert listing(tmp_path) == ["model.safetensors", "notes.txt"]

    model = load(step, weights=path)
    os.utime(path, (0, 0))
    with pytest.raises(Error, match=r"frozen\.\w+ has been written to since"):
        model.save_weights(tmp_path / "other")


def test_a_failure_leaves_the_weights_as_they_were(step, tmp_path):
    model = load(step)
    model.save_weights(tmp_path / "old")
    before = (tmp_path / "old" / "model.safetensors").read_bytes()
    train(model, 0, 1)
    for name in ("old", "new"):
        with files_of_at_most(800), pytest.raises(Error, match=f"cannot write .*{name}: File too"):
            model.save_weights(tmp_path / name)
    assert listing(tmp_path) == ["old"] and listing(tmp_path / "old") == ["model.safetensors"]
    assert (tmp_path / "old" / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_a_resumed_run_is_the_undisturbed_one(step, tmp_path, target):
    if target != "cpu":
        optimizer = oarlock.optim.SGD(RATE, 0.9, accumulation_steps=2)
        step = save_small(tmp_path / "step.oar", optimizer, target=target, precision="f16")
    first, second = load(step, seed=7), load(step)
    if target != "cpu":
        # The first steps overflow, and lower it.
        first._state["#loss_scale"] = 2.0**22
    with (
        contextlib.nullcontext() if target == "cpu" else pytest.warns(RuntimeWarning, match="scale")
    ):
        first.learning_rate = 0.02
        train(first, 0, 5)
        first.save_state(tmp_path / "run")
        assert second.load_state(tmp_path / "run") == 5
        assert train(second, 5, 10) == train(first, 5, 10)
    assert whole_state(second) == whole_state(first)


def test_the_format_is_as_documented(step, tmp_path):
    model = load(step)
    train(model, 0, 2)
    model.save_state(tmp_path)
    (folder,) = tmp_path.iterdir()
    assert (folder.name, listing(folder)) == ("checkpoint-000001-step-2", ["index.json", SHARD])
    text, data = (folder / "index.json").read_bytes(), (folder / SHARD).read_bytes()
    index = json.loads(text)
    blank = text.replace(index["checksum"].encode(), b"0" * 16, 1)
    assert (index["version"], index["position"]) == (1, 2)
    assert index["checksum"] == xxhash.xxh64_hexdigest(blank)
    (shard,) = index["shards"]
    assert shard["header_checksum"] == xxhash.xxh64_hexdigest(data[: shard["header_bytes"]])
    stored = safetensors.numpy.load_file(folder / SHARD)
    assert {name: array.tobytes() for name, array in stored.items()} == whole_state(model)
    for piece in shard["pieces"]:
        array = stored[piece["name"]]
        assert index["tensors"][piece["name"]] == {"dtype": array.dtype, "shape": piece["shape"]}
        assert data[piece["start"] :].startswith(array.tobytes())
        assert piece["checksums"] == [xxhash.xxh64_hexdigest(array.tobytes())]

    newer = blank.replace(b'"version": 1', b'"version": 2')
    newer = newer.replace(b"0" * 16, xxhash.xxh64_hexdigest(newer).encode(), 1)
    (folder / "index.json").write_bytes(newer)
    with pytest.raises(Error, match=r"version 2.*upgrade Oarlock"):
        model.load_state(tmp_path)


def test_the_newest_few_are_kept_whatever_their_steps(step, tmp_path):
    model = load(step)
    (tmp_path / "notes").mkdir()
    for count in range(3):
        train(model, count, count + 1)
        model.save_state(tmp_path, keep=2)
    assert listing(tmp_path) == ["checkpoint-000002-step-2", "checkpoint-000003-step-3", "notes"]
    assert model.load_state(tmp_path / "checkpoint-000002-step-2") == 2
    model.save_state(tmp_path, keep=2)
    assert load(step).load_state(tmp_path) == 2
    with pytest.raises(Error, match="holds no checkpoint"):
        model.load_state(tmp_path / "notes")
    with pytest.raises(Error, match="keep must be"):
        model.save_state(tmp_path, keep=0)


def damaged_versions(data):
    yield from (None, b"", data[:-1], data + b" ")
    for at in np.random.default_rng(0).permutation(len(data))[:150]:
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


@pytest.mark.parametrize("file", ["index.json", SHARD])
def test_any_damage_is_reported_and_loses_no_earlier_checkpoint(step, tmp_path, file):
    model = load(step)
    train(model, 0, 1)
    model.save_state(tmp_path)
    earlier = whole_state(model)
    train(model, 1, 2)
    model.save_state(tmp_path)
    path = tmp_path / "checkpoint-000002-step-2" / file
    for data in damaged_versions(path.read_bytes()):
        path.unlink(missing_ok=True)
        if data is not None:
            path.write_bytes(data)
        with pytest.warns(RuntimeWarning, match=f"step-2 is damaged: .*{file}.*; taking .*step-1"):
            assert model.load_state(tmp_path) == 1
        assert whole_state(model) == earlier

    # The damaged one does not push out the whole one.
    model.save_state(tmp_path, keep=2)
    assert len(listing(tmp_path)) == 3
    train(model, 1, 4)
    latest = whole_state(model)
    with pytest.raises(Error, match="holds no whole checkpoint"):
        model.load_state(path.parent)
    assert whole_state(model) == latest


def test_a_full_disk_loses_no_earlier_checkpoint(step, tmp_path):
    model = load(step)
    model.save_state(tmp_path, keep=1)
    train(model, 0, 1)
    with files_of_at_most(1000):
        with pytest.raises(Error, match=f"cannot write {tmp_path}: File too large"):
            model.save_state(tmp_path, keep=1)
        with pytest.warns(RuntimeWarning, match="saving the checkpoint of step 1 failed"):
            model.save_state(tmp_path, keep=1, wait=False)
            assert model.load_state(tmp_path) == 0
    assert listing(tmp_path) == ["checkpoint-000001-step-0"]


def test_training_goes_on_while_a_checkpoint_is_written(step, tmp_path, monkeypatch):
    trained, write = threading.Event(), _checkpoint_series.write_shard
    monkeypatch.setattr(
        _checkpoint_series, "write_shard", lambda *given: trained.wait(60) and write(*given)
    )
    model = load(step)
    train(model, 0, 2)
    saved = whole_state(model)
    model.save_state(tmp_path, wait=False)
    train(model, 2, 6)
    assert not any(tmp_path.glob("checkpoint-*"))
    trained.set()
    assert model.load_state(tmp_path) == 2 and whole_state(model) == saved


def test_a_signals_handler_can_save_during_a_call(step, tmp_path):
    model = load(step)
    previous = signal.signal(signal.SIGUSR1, lambda *_: model.save_state(tmp_path))
    try:
        model._contexts.call(lambda *_: signal.raise_signal(signal.SIGUSR1), [])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert listing(tmp_path) == ["checkpoint-000001-step-0"]


def test_the_c_example_trains(step, tmp_path):
    prefix, program = oarlock_runtime.get_prefix(), tmp_path / "train"
    library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-loarlock"]
    subprocess.run(["cc", EXAMPLES / "train.c", "-o", program, *library], check=True)
    printed = subprocess.check_output([program, step, "4", "0.5"], text=True).splitlines()

    model, losses = load(step), []
    for count in range(4):
        model.learning_rate = 0.5 * (1 - count / 4)
        losses.append(model(np.ones((8, 6), np.float32), np.ones((8, 3), np.float32)))
    assert printed == [
        *(f"step {count + 1}: loss {loss:g}" for count, loss in enumerate(losses)),
        *(
            f"{name} starts with {data.flat[0]:g}"
            for name, data in model.state_dict().items()
            if data.dtype == np.float32
        ),
    ]
