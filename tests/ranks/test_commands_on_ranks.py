"""The commands on sharded artifacts: under their own supervisor, and under the user's launcher."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sharded_plans
from mpi_jobs import MPIEXEC, PROGRAMS, wait_until
from sharded_plans import SCORES, biases, summed_biases

from oarlock.cli.main import main

OARLOCK = PROGRAMS / "oarlock"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Command:
    """Its processes are told from all others by a variable that they inherit."""

    def __init__(self, *words):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            words,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "COMMAND_UNDER_TEST": self._mark},
        )

    def processes(self):
        """With each one's rank, if it has one."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                variables = (folder / "environ").read_text(errors="replace")
                rank = re.search(r"\bPMI_RANK=(\d+)", variables)
                if self._mark in variables:
                    found[int(folder.name)] = rank and int(rank[1])
        return found

    def ranks_at_work(self, count, artifact):
        """Their processes by rank, and their files in /dev/shm."""

        def maps_of_loaded_ranks():
            ranks = {r: p for p, r in self.processes().items() if r is not None}
            maps = [Path(f"/proc/{process}/maps").read_text() for process in ranks.values()]
            return sum(str(artifact) in text and "memfd" in text for text in maps) == count and (
                ranks,
                maps,
            )

        ranks, maps = wait_until(maps_of_loaded_ranks)
        files = set(re.findall(r"(/dev/shm/\S+)$", "\n".join(maps), re.MULTILINE))
        assert files
        return ranks, files

    def finish(self):
        try:
            out, err = self.process.communicate(timeout=100)
            assert not self.processes()
        finally:
            self.kill()
        return self.process.returncode, out, err

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


@pytest.fixture
def inputs(tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    return tmp_path / "in.npz"


@pytest.mark.parametrize(
    "command",
    [
        [OARLOCK, "run"],
        pytest.param([MPIEXEC, "-n", "2", OARLOCK, "run"], marks=pytest.mark.slow),
        [MPIEXEC, "-n", "2", PROGRAMS / "oar-run"],
    ],
    ids=["own", "mpiexec", "oar-run"],
)
def test_run_writes_once_and_refuses_once(save, inputs, tmp_path, command):
    path, outputs = save(summed_biases()), tmp_path / "out : 'x'.npz"
    status, out, err = Command(*command, path, "--inputs", inputs, "--outputs", outputs).finish()
    assert (status, err) == (0, "") and len(out.splitlines()) <= 2
    np.testing.assert_array_equal(np.load(outputs)["y"], 2 * X + biases(2).sum(0))

    np.savez(inputs, x=X.T)
    status, out, err = Command(*command, path, "--inputs", inputs).finish()
    assert (status, out) == (1, "")
    assert re.fullmatch(
        r"(error|oar-run): input 'x' has size 2 on axis 1, but must have size 3\n", err
    )


def test_what_stops_another_rank_is_reported_by_the_first(save, inputs):
    run = [OARLOCK, "run", save(summed_biases()), "--inputs"]
    status, out, err = Command(
        MPIEXEC, "-n", "1", *run, inputs, ":", "-n", "1", *run, "none.npz"
    ).finish()
    assert (status, out) == (1, "") and re.fullmatch(r"error: rank 1: [^\n]*none.npz[^\n]*\n", err)


def test_a_wrong_number_of_processes_is_one_error(save):
    status, out, err = Command(MPIEXEC, "-n", "2", OARLOCK, "run", save(summed_biases(3))).finish()
    assert (status, out, err.count("error:")) == (1, "", 1)
    assert "sharded over 3 processes (x=3), but the MPI job has 2" in err


@pytest.mark.slow
def test_bench_stops_on_all_ranks_at_once(save):
    status, out, err = Command(OARLOCK, "bench", save(summed_biases()), "--profile").finish()
    assert (status, out.count("median")) == (0, 1)
    assert err == "warning: no rates, as the artifact was compiled without inspection\n"
    assert re.search(r"all_reduce +the sum of biases", out)


def test_generate(save):
    words = {word: number for number, word in enumerate("abcdefg")}
    tokenizer = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "a"}}
    model = sharded_plans.language_model()
    sections = {**model.sections, "assets/tokenizer.json": json.dumps(tokenizer).encode()}
    path = save(replace(model, sections=sections))
    # The word ":" is unknown, and also separates a launcher's programs.
    status, out, err = Command(
        OARLOCK, "generate", path, "--prompt", ":", "--max-new-tokens", "2"
    ).finish()
    following = "abcdefg"[SCORES[0].argmax()]
    assert (status, out) == (0, f": {following} {following}\n") and err.count(
        "prompt: 1 tokens"
    ) == 1


@pytest.mark.slow
def test_a_crash_after_the_others_have_finished_ends_the_job(save, inputs, tmp_path, monkeypatch):
    fault = "import oarlock.cli.results\noarlock.cli.results.describe_results = lambda *_: 1 / 0\n"
    (tmp_path / "sitecustomize.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, out, err = Command(OARLOCK, "run", save(summed_biases()), "--inputs", inputs).finish()
    assert (status, out) == (1, "")
    assert err.startswith("error: rank 0 has crashed\n") and "ZeroDivisionError" in err


def test_inspect_needs_no_job(save, capsys):
    path = save(replace(sharded_plans.every_kind(), sections={"summary": b'{"target": "cpu"}'}))
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["target"] == "cpu"


def test_a_missing_launcher_is_explained(save, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sysconfig.get_path", lambda _: "")
    assert main(["run", str(save(summed_biases()))]) == 1
    assert "needs mpiexec\nInstall Oarlock with its mpi extra" in capsys.readouterr().err


@pytest.fixture
def at_work(save):
    """Starts a benchmark that would never end, with a bystander's file in /dev/shm."""
    bystander = Path(f"/dev/shm/mpich_shm_{uuid.uuid4().hex}")
    commands, made = [], set()

    def start(contents, timeout):
        path = save(contents)
        commands.append(
            Command(OARLOCK, "bench", path, "--runs", str(10**12), "--timeout", str(timeout))
        )
        ranks, files = commands[-1].ranks_at_work(3, path)
        made.update(files)
        bystander.touch()
        return commands[-1], ranks

    yield start
    for command in commands:
        command.kill()
    left = [path for path in [*map(Path, made), bystander] if path.exists()]
    for path in left:
        path.unlink()
    assert left == [bystander]


@pytest.mark.parametrize(
    "victim, sent, timeout, words",
    [
        (1, signal.SIGKILL, 60, r"rank 1 \(process \d+\) has died"),
        (
            0,
            signal.SIGSTOP,
            2,
            r"rank 0 (\(process \d+\) has been stopped for 2 s|does not answer)",
        ),
    ],
    ids=["killed", "stopped"],
)
def test_a_rank_that_dies_or_stops_ends_the_job(at_work, victim, sent, timeout, words):
    command, ranks = at_work(summed_biases(3), timeout)
    os.kill(ranks[victim], sent)
    start = time.monotonic()
    status, out, err = command.finish()
    assert (status, out) == (1, "") and re.match(f"error: {words}", err)
    assert time.monotonic() - start < 10


def test_a_rank_in_an_endless_kernel_ends_the_job(at_work):
    command, _ = at_work(sharded_plans.endless_on_last(3), 2)
    status, out, err = command.finish()
    assert (status, out) == (1, "")
    assert re.match(
        r"error: rank 2 does not answer: rank [01] gave up after 2 s of waiting for the sum", err
    )


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        signal.SIGTERM,
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
    ids=lambda s: s.name,
)
def test_the_ranks_do_not_outlive_the_command(at_work, sent):
    command, _ = at_work(sharded_plans.endless_on_last(3), 60)
    command.process.send_signal(sent)
    wait_until(lambda: not command.processes(), seconds=20)
    assert command.finish() == (-sent if sent == signal.SIGKILL else 128 + sent, "", "")
