"""The cuda device's collectives, on real ranks with stand-ins for the driver and for NCCL."""

import os
import re
import subprocess
from collections import Counter

import collective_cases
import numpy as np
import on_rank
import pytest
import sharded_plans
import stand_in
from hand_built import TABLE
from mpi_jobs import MPIEXEC, PROGRAMS, Job
from sharded_plans import on_device, summed_biases

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return stand_in.build_with_nccl(tmp_path_factory.mktemp("nccl"))


def start(count, libraries):
    job = Job(count, {"NCCL_STAND_IN_FOLDER": str(libraries[1].parent)})
    job.call(on_rank.use_stand_ins, *libraries, gpus=count)
    return job


@pytest.fixture(scope="module")
def job(libraries):
    with start(4, libraries) as job:
        yield job


def calls_of_nccl(job, libraries):
    """By rank, after checking that none has broken a rule or leaked."""
    reports = job.call(on_rank.report_of_stand_ins, *libraries)
    for violations, leaks, calls in reports:
        assert not violations and not leaks and not [c for c in calls if "violation" in c]
    return [calls for _, _, calls in reports]


def check(job, save, mesh, cases, overlapped=False):
    job.call(
        on_rank.load, save(on_device(sharded_plans.collectives(mesh, cases, overlapped), "cuda"))
    )
    collective_cases.check(mesh, cases, job.call(on_rank.call, *(data for _, data in cases)))


@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
def test_every_kind(job, libraries, save, overlapped):
    check(job, save, (2, 2), collective_cases.of_every_kind((2, 2), [0, 5]), overlapped)
    for rank, calls in enumerate(calls_of_nccl(job, libraries)):
        names = Counter(call.split()[0] for call in calls)
        # Four lists of axes have several members. A float's maximum goes through the host.
        for name in ("CommInitRank", "CommDestroy", "AllReduce", "AllGather", "ReduceScatter"):
            assert names[f"nccl{name}"] == 4
        assert names["ncclGroup"] >= 12
        assert set(re.findall(r"on GPU (\d)", " ".join(calls))) == {str(rank)}


def test_what_nccl_cannot_reduce_goes_through_the_host(job, libraries, save):
    check(job, save, (4,), collective_cases.of_every_reduction(4, 9))
    calls = calls_of_nccl(job, libraries)[0]
    # Six integers with four combiners, and four floats with two.
    assert len({call for call in calls if call.startswith("ncclAllReduce")}) == 32


@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
def test_only_the_counted_rows_travel(job, libraries, save, overlapped):
    inputs = collective_cases.dispatch_inputs(4)
    job.call(on_rank.load, save(on_device(sharded_plans.dispatch(4, overlapped), "cuda")))
    collective_cases.check_dispatch(*inputs, job.call(on_rank.call, *inputs))
    assert "ncclGroup on GPU 0" in calls_of_nccl(job, libraries)[0]


def test_collectives_follow_kernels_and_a_failed_check_fails_all(job, libraries, save):
    ids = np.arange(16).reshape(4, 4) % 5
    job.call(on_rank.load, save(sharded_plans.lookups(4, "cuda")))
    for error in job.attempt(on_rank.call, ids + np.array([[0], [0], [5], [0]])):
        assert re.match(r"rank 2: index [5-9] is out of range", str(error))
    np.testing.assert_array_equal(job.call(on_rank.call, ids), [TABLE[ids[:, :3]].sum(0)] * 4)
    for rows in job.call(on_rank.profile, ids):
        assert [row[0] for row in rows] == ["gather", "all_reduce", "all_reduce"]
    calls_of_nccl(job, libraries)


def test_each_rank_takes_its_own_gpu_or_the_only_one_that_it_sees(job, libraries, save):
    path = save(summed_biases(4, "cuda"))
    job.call(on_rank.use_stand_ins, *libraries, gpus=1)
    job.call(on_rank.load, path)
    assert [calls[0] for calls in calls_of_nccl(job, libraries)] == [
        "ncclCommInitRank on GPU 0"
    ] * 4
    job.call(on_rank.use_stand_ins, *libraries, gpus=3)
    for error in job.attempt(on_rank.load, path):
        assert "rank 3: there is no GPU 'cuda:3'; the last is 'cuda:2'" in str(error)
    job.call(on_rank.use_stand_ins, *libraries, gpus=4)
    calls_of_nccl(job, libraries)


def test_a_rank_whose_gpu_fails_frees_the_others(libraries, save):
    with start(2, libraries) as job:
        job.call(on_rank.load, save(summed_biases(2, "cuda")))
        for error in job.attempt(on_rank.call_while_nccl_fails, libraries[1], X):
            assert re.match("rank 1: ncclAllReduce failed", str(error))
        for calls in calls_of_nccl(job, libraries):
            assert calls[-1] == "ncclCommAbort"
        job.kill()


def test_a_missing_nccl_is_explained(libraries, save, tmp_path):
    # An empty file, so that a machine's own NCCL cannot be found instead.
    (tmp_path / "libnccl.so.2").touch()
    done = subprocess.run(
        [MPIEXEC, "-n", "2", PROGRAMS / "oar-run", save(summed_biases(2, "cuda"))],
        env={**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}:{libraries[0].parent}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stderr.count("several GPUs needs NCCL") == 1
