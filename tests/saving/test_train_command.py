"""`oarlock train`, and the other commands on a training step."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from mpi_jobs import PROGRAMS, wait_until
from small_step import RATE, is_being_saved, listing, save_small, train
from stepping import batches, whole_state
from tiny_models import SMALLEST_BERT, Tiny, save_tiny

from oarlock.cli.main import main
from oarlock_runtime import load

OARLOCK = PROGRAMS / "oarlock"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("step") / "step.oar")


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs in this process, in a folder that has data for 32 steps."""
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(batches(32), "data.safetensors")

    def run(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def train_command(command, step):
    return lambda *words: command("train", step, "--data=data.safetensors", *words)


def column(name, printed):
    return [float(number) for number in re.findall(rf"^step.* {name} (\S+)", printed, re.MULTILINE)]


def state_in(step, folder):
    model = load(step)
    return model.load_state(folder), whole_state(model)


def test_it_trains_as_python_does_and_exports(train_command, step):
    words = ["--steps=8", "--lr=0.05", "--warmup=3", "--decay=cosine", "--seed=5", "--export=out"]
    status, out, err = train_command(*words)
    assert (status, err) == (0, "")
    rates = [0.05 * n / 3 for n in (1, 2, 3)]
    rates += [0.05 * (1 + math.cos(math.pi * n / 5)) / 2 for n in range(5)]
    model, losses = load(step, seed=5), []
    for count, rate in enumerate(rates):
        model.learning_rate = rate
        losses += train(model, count, count + 1)
    np.testing.assert_allclose(column("loss", out), losses, rtol=1e-5)
    np.testing.assert_allclose(column("lr", out), rates, rtol=1e-3)
    assert out.endswith("Wrote the weights of step 8 to out\n")
    exported = safetensors.numpy.load_file("out/model.safetensors")
    np.testing.assert_equal(exported | model.state_dict(), exported)


def test_it_resumes_where_the_data_was(train_command, step):
    assert train_command("--steps=40", "--repeat", "--checkpoint=whole")[0] == 0
    words = ["--repeat", "--checkpoint=parts", "--save-every=10", "--keep=2", "--log-every=5"]
    assert train_command("--steps=13", *words)[0] == 0
    status, out, err = train_command("--steps=40", *words)
    assert (status, err) == (0, "") and out.startswith("Resumed from step 13, in parts\nstep 15 ")
    assert listing(Path("parts")) == ["checkpoint-000004-step-30", "checkpoint-000005-step-40"]
    assert state_in(step, "parts") == state_in(step, "whole")
    assert "Made no step\nWrote" in train_command("--steps=40", *words, "--export=out")[1]

    for path in Path("parts").glob("*/shard-*"):
        os.truncate(path, 100)
    status, out, err = train_command("--steps=50", *words)
    assert (status, out) == (1, "") and "holds no whole checkpoint" in err and "100 bytes" in err


def test_skipped_steps_and_unsaved_results_are_reported(train_command):
    data = batches(4)
    data["y"][2] = np.nan
    safetensors.numpy.save_file(data, "data.safetensors")
    status, out, err = train_command("--steps=4")
    assert status == 0 and out.endswith("; 1 skipped, as their gradients were not finite\n")
    assert err.splitlines() == [
        "warning: the trained weights will not be saved; pass --export DIR or --checkpoint DIR",
        "warning: step 3 was skipped, because its gradients are not finite",
    ]


def test_wrong_data_and_destinations_are_refused_before_training(train_command, command, step):
    x, y = batches(4).values()
    for data, message in [
        ({"x": x}, "it lacks y (float32 [steps, 8, 3])"),
        ({"x": x, "y": y, "z": y}, "it has 'z', but the model's inputs are: x, y"),
        ({"x": x.astype(float), "y": y}, "x is float64 [4, 8, 6], not float32 [steps, 8, 6]"),
        ({"x": x[0], "y": y}, "x is float32 [8, 6], not float32 [steps, 8, 6]"),
        ({"x": x, "y": y[:3]}, "equally many steps, but x has 4, y has 3"),
        ({"x": x[:0], "y": y[:0]}, "holds no batches"),
        ({"x": x[:2], "y": y[:2]}, "holds batches for 2 steps, not for 3\nLower --steps"),
    ]:
        safetensors.numpy.save_file(data, "data.safetensors")
        status, out, err = train_command("--steps=3", "--checkpoint=run")
        assert (status, out) == (1, "") and message in err
    assert not os.path.exists("run")
    for words, expected, message in [
        (["--data=none"], 1, "cannot read none: No such file"),
        ([f"--data={__file__}"], 1, "not a valid safetensors file"),
        (["--export=data.safetensors"], 1, "it is also the input"),
        (["--export=data.safetensors/out"], 1, "is not a folder"),
        (["--checkpoint=data.safetensors"], 1, "cannot create the folder"),
        (["--lr=nan"], 2, "not a finite number"),
        (["--keep=2"], 2, "--keep needs --checkpoint"),
        (["--warmup=3"], 2, "is more than --steps"),
    ]:
        status, out, err = train_command("--steps=2", *words)
        assert (status, out) == (expected, "") and message in err
    assert "give --data FILE" in command("train", step, "--steps=1")[2]


def test_the_other_commands_take_a_training_step(command, step):
    np.savez("in.npz", **{name: data[0] for name, data in batches(32).items()})
    (loss,) = train(load(step), 0, 1)
    status, out, err = command("run", step, "--inputs=in.npz", "--outputs=out.npz")
    assert (status, np.load("out.npz")["loss"]) == (0, loss) and "is not kept" in err
    assert "gradient_norm" in out and "median" in command("bench", step, "--runs=2")[1]
    assert re.search(rf"training +adamw.*lr={RATE}", command("inspect", step)[1])
    printed = subprocess.check_output([PROGRAMS / "oar-run", step, "--inputs", "in.npz"], text=True)
    assert f"{loss:g}" in printed and "gradient_norm" in printed


@pytest.mark.slow
def test_a_hub_folder_is_compiled_and_a_bad_token_loses_no_step(command):
    save_tiny(Tiny("BertForSequenceClassification", SMALLEST_BERT), Path("bert"))
    words = ["--optimizer=sgd", "--lr=0.5", "--momentum=0.9", "--freeze=bert", "--no-dropout"]
    assert command("compile", "bert", "-o", "bert.oar", *words)[0] == 0
    training = json.loads(command("inspect", "bert.oar", "--json")[1])["training"]
    assert sorted(training["parameters"]) == ["classifier.bias", "classifier.weight"]
    assert [training["optimizer"][key] for key in ("name", "lr", "momentum")] == ["sgd", 0.5, 0.9]

    ids = np.arange(30).reshape(3, 2, 5)
    ids[2, 0, 0] = 5000
    safetensors.numpy.save_file(
        {"input_ids": ids, "labels": np.ones((3, 2), int)}, "ids.safetensors"
    )
    status, out, err = command(
        "train", "bert.oar", "--data=ids.safetensors", "--steps=3", "--export=out"
    )
    assert status == 1 and err.startswith("error: step 3: index 5000 is out of range")
    assert out.endswith("Wrote the weights of step 2 to out\n")
    model = load("bert.oar")
    for batch in ids[:2]:
        model(input_ids=batch, labels=np.ones(2, int))
    exported = safetensors.numpy.load_file("out/model.safetensors")
    np.testing.assert_equal(exported | model.state_dict(), exported)

    for words in (["--lr=1"], ["--optimizer=adamw", "--momentum=1"], ["--no-dropout"]):
        status, _, err = command("compile", "bert", "-o", "bert.oar", *words)
        assert status == 2 and "needs --optimizer" in err


@contextlib.contextmanager
def training(step, *words):
    """A process that has printed its first loss."""
    words = [OARLOCK, "train", step, "--data=data.safetensors", "--repeat", "--threads=1", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes, start_new_session=True) as process:
        try:
            assert any(line.startswith("step") for line in process.stdout), process.stderr.read()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def children(process):
    return [int(n) for n in Path(f"/proc/{process}/task/{process}/children").read_text().split()]


def assert_undisturbed(train_command, step, folder):
    position, state = state_in(step, folder)
    assert train_command(f"--steps={position}", "--repeat", "--checkpoint=undisturbed")[0] == 0
    assert state_in(step, "undisturbed") == (position, state)
    return position


def test_sigterm_saves(train_command, step):
    with training(step, "--steps=100000000", "--log-every=7", "--checkpoint=run") as process:
        process.terminate()
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (128 + signal.SIGTERM, "")
    assert f"Stopped after step {assert_undisturbed(train_command, step, 'run')} of" in out


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_change_nothing(train_command, step, kills):
    generator, folder, during_saves = np.random.default_rng(0), Path("run"), 0
    words = ["--steps=100000000", "--log-every=20", "--checkpoint=run", "--save-every=3"]
    for count in range(kills):
        with training(step, *words) as process:
            time.sleep(generator.uniform(0, 0.05))
            process.send_signal(signal.SIGSTOP)
            # Every other kill waits for a save.
            while count % 2 == 0 and not is_being_saved(folder):
                process.send_signal(signal.SIGCONT)
                time.sleep(generator.uniform(0, 0.002))
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
        during_saves += is_being_saved(folder)
    assert during_saves >= kills // 3
    steps = state_in(step, folder)[0] + 5
    status, _, err = train_command(f"--steps={steps}", "--repeat", "--checkpoint=run")
    assert (status, err) == (0, "") and not any(folder.glob(".*/*"))
    assert assert_undisturbed(train_command, step, folder) == steps


@pytest.mark.slow
def test_a_crash_and_a_hang_are_restarted(train_command, step):
    words = ["--steps=100000000", "--log-every=100", "--checkpoint=run", "--save-every=30"]
    with training(step, *words, "--restarts=2", "--timeout=5") as process:
        for number in (signal.SIGSEGV, signal.SIGSTOP, signal.SIGKILL):
            (child,) = wait_until(lambda: children(process.pid))
            os.kill(child, number)
            if number != signal.SIGKILL:
                assert any(line.startswith("Resumed") for line in process.stdout)
                assert next(process.stdout).startswith("step")
        _, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert err.splitlines() == [
        "warning: training was ended by the signal 11 (Segmentation fault); restart 1 of 2",
        "warning: training has made no step for 5 s; restart 2 of 2",
        "error: training was ended by the signal 9 (Killed), and no restart is left",
    ]
    assert assert_undisturbed(train_command, step, "run") >= 60
