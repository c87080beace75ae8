"""The runtime with each ABI of MPI, and over a network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import collective_cases
import numpy as np
import on_rank
import pytest
import sharded_plans
from mpi_jobs import MPIEXEC, PROGRAMS, Job, run_on_two_hosts
from sharded_plans import biases, summed_biases

X = np.ones((2, 3), np.float32)


def exercise(job, save, library):
    """It ends with a roll call, which uses the constants that no collective does."""
    cases = collective_cases.of_every_kind((3,), [1, 20011])
    job.call(on_rank.load, save(sharded_plans.collectives((3,), cases, overlapped=True)))
    collective_cases.check((3,), cases, job.call(on_rank.call, *(data for _, data in cases)))
    for mapped in job.call(on_rank.mapped_libraries):
        assert [name[: len(library)] for name in mapped] == [library]
    job.call(on_rank.load_with_own_timeout, save(summed_biases(3)), [0.5, 60, 60])
    for error in job.attempt(on_rank.call_with_own, [X, X, None])[:2]:
        assert str(error).startswith("rank 2 does not answer: rank 0 gave up after 0.5 s")
    job.kill()


def test_the_standard_abi(save):
    library = Path(sys.prefix, "lib", "libmpi_abi.so.1")
    with Job(3, {"OARLOCK_MPI_LIBRARY": str(library)}) as job:
        exercise(job, save, "libmpi_abi.so.1")


@pytest.mark.slow
def test_open_mpi(save):
    launcher = shutil.which("mpiexec.openmpi")
    assert launcher, "this needs Debian's openmpi-bin"
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with Job(3, allowed, [launcher, "--oversubscribe"]) as job:
        exercise(job, save, "libmpi.so.40")


@pytest.mark.parametrize(
    "library, words",
    [
        ("/none/libmpi.so", "OARLOCK_MPI_LIBRARY cannot be used"),
        ("libm.so.6", "has neither the standard ABI"),
    ],
)
def test_a_wrong_library_is_explained(save, library, words):
    done = subprocess.run(
        [MPIEXEC, "-n", "1", PROGRAMS / "oar-run", save(summed_biases())],
        env={**os.environ, "OARLOCK_MPI_LIBRARY": library},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and words in done.stderr


def test_two_hosts_over_tcp(save, tmp_path):
    x = np.random.default_rng(0).integers(0, 999, (200_000, 3)).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    received = run_on_two_hosts(PROGRAMS / "oar-run", save(summed_biases()), *files)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], 2 * x + biases(2).sum(0))
    assert received > x.nbytes
