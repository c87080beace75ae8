"""A memory limit on real ranks, against the same mesh without one, bit for bit."""

import numpy as np
import on_capped_ranks
import pytest
from budgeted import BATCHES, ROWS, Residual, batch, build, least, planned
from mpi_jobs import shared_job
from safetensors.torch import save_file

pytestmark = pytest.mark.slow


def on_ranks(artifact, path, capacities, batches=BATCHES, weights=None):
    artifact.save(path)
    return shared_job(len(capacities)).call(
        on_capped_ranks.train, path, capacities, batches, weights
    )


@pytest.mark.parametrize(
    ("mesh", "sharding"),
    [
        ({"dp": 2}, "zero3"),
        ({"pp": 2}, None),
        ({"dp": 2}, "data"),
        ({"dp": 2}, "zero2"),
        ({"tp": 2}, "tensor"),
    ],
)
def test_the_rank_with_least_memory_decides_for_all(mesh, sharding, tmp_path):
    options, path = {"mesh": mesh, "sharding": sharding}, tmp_path / "step.oar"
    expected = on_ranks(build("simt", None, **options), path, [None, None])
    artifact = build("simt", "1GB", **options)
    needs = [each["bytes"] for each in artifact.summary()["memory"]["variants"]]
    assert needs[-1] < 0.7 * needs[0]
    for capacities in ([None, None], [None, needs[-1]], [needs[1], needs[1]]):
        found = on_ranks(artifact, path, capacities)
        assert [each.bits for each in found] == [each.bits for each in expected]
        assert found[0].variants == found[1].variants
        assert (found[0].variants[0] > 0) == any(capacities)

    # Each rank cuts its shards from a checkpoint on the device, and must not leave them there.
    save_file(Residual().state_dict(), weights := tmp_path / "model.safetensors")
    found = on_ranks(artifact, path, [needs[-1]] * 2, weights=weights)
    assert [each.bits for each in found] == [each.bits for each in expected]

    for report in on_ranks(artifact, path, [None, 100]):
        assert "rank 1: out of memory: the leanest variant" in report


@pytest.mark.parametrize(("mesh", "sharding"), [({"dp": 2}, "data"), ({"pp": 2}, None)])
def test_the_ranks_move_to_a_leaner_variant_together(mesh, sharding, tmp_path):
    options, path = {"mesh": mesh, "sharding": sharding}, tmp_path / "step.oar"
    batches = [batch(rows) for rows in (ROWS, 2 * ROWS, ROWS)]
    expected = on_ranks(build("cpu", None, **options), path, [None, None], batches)
    limit = planned("cpu", "1GB", **options)[0]["bytes"]
    found = on_ranks(build("cpu", limit, **options), path, [None, None], batches)
    assert [each.bits for each in found] == [each.bits for each in expected]
    assert found[0].variants == found[1].variants
    assert np.sign(found[0].variants).tolist() == [0, 1, 0]


@pytest.mark.parametrize(("mesh", "sharding"), [({"x": 2}, "auto"), ({"pp": 2}, None)])
def test_the_least_that_would_do_does_on_a_mesh(mesh, sharding):
    needed = least("cpu", mesh=mesh, sharding=sharding)
    assert planned("cpu", needed, mesh=mesh, sharding=sharding)[0]["bytes"] <= needed
