"""Branches and loops under the commands, and on a mesh."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import on_rank
import pytest
from mpi_jobs import shared_job

import oarlock
from oarlock.importing.tracing import trace

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def halve(x):
    def loop():
        return oarlock.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)

    return oarlock.cond(x.max() > 0, loop, lambda: oarlock.sqrt(-x))


def test_a_profile_adds_up_iterations_and_leaves_out_what_did_not_run(tmp_path):
    oarlock.compile(halve, (X,)).save(tmp_path / "halve.oar")
    model = oarlock.load(tmp_path / "halve.oar")

    def seconds(x):
        samples = model._profile(x)
        assert not any("sqrt" in name for name, _, _ in samples)
        (spent,) = (spent for name, _, spent in samples if name.startswith(("div", "mul")))
        return spent

    assert min(seconds(X * 2.0**100) for _ in range(5)) > 5 * min(seconds(X / 16) for _ in range(5))


@pytest.mark.slow
def test_the_commands_follow_them(tmp_path):
    def command(*words):
        program = Path(sys.executable).with_name("oarlock")
        done = subprocess.run([program, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    program = trace(halve, (X,), None, None)
    (tmp_path / "halve.mlir").write_text(program.text())
    np.savez(tmp_path / "in.npz", x=X)
    assert "Nothing diverges" in command("verify", "halve.mlir", "--inputs", "in.npz")
    command("compile", "halve.mlir", "-o", "halve.oar")
    assert "oar.repeat" in command("inspect", "halve.oar", "--json")
    command("inspect", "halve.oar", "--html", "halve.html")
    assert (tmp_path / "halve.html").stat().st_size > 0


def test_a_loop_is_refused_on_a_mesh():
    with pytest.raises(oarlock.Error, match=r"while_loop .* cannot run on a mesh"):
        oarlock.compile(halve, (X,), mesh={"dp": 2})


@pytest.mark.slow
def test_no_rank_changes_its_state_when_one_fails(tmp_path):
    table = np.arange(6, dtype=np.float32)

    def loss(ids):
        rows = oarlock.asarray(table)[oarlock.shard(ids, ("dp",))]
        return oarlock.cond(ids[0] > 0, lambda: rows * rows, lambda: rows).sum()

    ids, optimizer = np.array([1, 2, 3, 4]), oarlock.optim.SGD(lr=0.25)
    oarlock.compile(loss, (ids,), mesh={"dp": 2}, optimizer=optimizer).save(tmp_path / "step.oar")
    job = shared_job(2)
    job.call(on_rank.load, tmp_path / "step.oar")
    assert job.call(on_rank.call, ids) == [30, 30]
    for outcome in job.attempt(on_rank.call, np.array([1, 2, 3, 9])):
        assert "index 9 is out of range" in str(outcome)
    assert job.call(on_rank.call, ids) == [7.5, 7.5]
