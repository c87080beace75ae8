"""Each collective on real ranks, against NumPy."""

import math

import collective_cases
import numpy as np
import on_rank
import pytest
import sharded_plans
from mpi_jobs import shared_job, use_model

import oarlock_runtime

DEVICES = ["cpu", "simt"]


def check(save, mesh, cases, device="cpu", overlapped=False):
    path = save(sharded_plans.on_device(sharded_plans.collectives(mesh, cases, overlapped), device))
    inputs = [data for _, data in cases]
    outputs = shared_job(math.prod(mesh)).call(use_model, path, "__call__", inputs, {})
    collective_cases.check(mesh, cases, outputs)


@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mesh", [(2,), (1, 3), (2, 2)], ids=str)
def test_every_kind_over_every_list_of_axes(save, mesh, device, overlapped):
    # The largest takes an all-reduce's two rounds, and leaves a remainder.
    check(save, mesh, collective_cases.of_every_kind(mesh, [0, 1, 20011]), device, overlapped)


@pytest.mark.slow
def test_every_kind_on_three_axes(save):
    check(save, (2, 2, 2), collective_cases.of_every_kind((2, 2, 2), [5, 5003]))


@pytest.mark.parametrize(
    "members, block", [(2, 600), pytest.param(3, 7400, marks=pytest.mark.slow)]
)
def test_every_dtype_and_combiner(save, members, block):
    check(save, (members,), collective_cases.of_every_reduction(members, block))


def test_a_mesh_of_one_rank_needs_no_job(save):
    cases = collective_cases.of_every_kind((1, 1), [3])
    model = oarlock_runtime.load(save(sharded_plans.collectives((1, 1), cases)))
    collective_cases.check((1, 1), cases, [model(*(data for _, data in cases))])
    inputs = np.arange(8, dtype=np.int32).reshape(1, 1, 4, 2), np.array([[[1, 3]]])
    model = oarlock_runtime.load(save(sharded_plans.dispatch(1)))
    collective_cases.check_dispatch(*inputs, [model(*inputs)])


@pytest.mark.parametrize("overlapped", [False, True], ids=["in_order", "overlapped"])
@pytest.mark.parametrize("device", DEVICES)
def test_only_the_counted_rows_travel(save, device, overlapped):
    job, (rows, counts) = shared_job(3), collective_cases.dispatch_inputs(3)
    job.call(
        on_rank.load, save(sharded_plans.on_device(sharded_plans.dispatch(3, overlapped), device))
    )
    for wrong in (4, -1):
        spoiled = counts.copy()
        spoiled[2, 0] = 1, wrong
        errors = job.attempt(on_rank.call, rows, spoiled)
        message = f"rank 2: a block has room for 0 to 3 rows, not {wrong}, in dispatch"
        assert list(map(str, errors)) == [message] * 3
    collective_cases.check_dispatch(rows, counts, job.call(on_rank.call, rows, counts))


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_change_from_call_to_call(save, device):
    job = shared_job(3)
    assert job.call(on_rank.load, save(sharded_plans.summed_biases(3, device))) == [0, 1, 2]
    for rows in (2, 9001, 0, 1820, 1):
        x = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
        for y in job.call(on_rank.call, x):
            np.testing.assert_array_equal(y, 3 * x + sharded_plans.biases(3).sum(0))


def test_a_profile_lists_the_collectives(save):
    job = shared_job(2)
    job.call(on_rank.load, save(sharded_plans.summed_biases()))
    for rows in job.call(on_rank.profile, np.ones((4, 3), np.float32)):
        assert [row[:2] for row in rows] == [
            ("add", "add layer"),
            ("all_reduce", "the sum of biases"),
        ]
        assert all(0 < seconds < 60 for _, _, seconds in rows)


@pytest.mark.slow
def test_blocks_of_several_messages(save):
    data = np.random.default_rng(0).integers(0, 2**62, (2, 2 * ((32 << 17) + 5)))
    cases = [
        ({"kind": "all_reduce", "axes": (0,)}, data),
        ({"kind": "all_to_all", "axes": (0,)}, data),
        ({"kind": "permute", "axes": (0,), "pairs": ((0, 1),)}, data),
    ]
    check(save, (2,), cases)
