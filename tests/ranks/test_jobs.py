"""A sharded model in its job: loading, shards, failures that all ranks share, and generation."""

import json
import os
import re
import subprocess
import sys

import hand_built
import numpy as np
import on_rank
import pytest
import safetensors.numpy
import sharded_plans
from mpi_jobs import MPIEXEC, Job, shared_job, use_model
from sharded_plans import SCORES, biases, on_mesh, summed_biases

import oarlock_runtime
from oarlock_compiler.artifact.plan import Buffer, Copy, TensorSpec, Weight
from oarlock_runtime._sections import read_sections

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = 2 * X + biases(2).sum(0)


def assert_all_refuse(outcomes, pattern):
    assert outcomes
    for outcome in outcomes:
        assert isinstance(outcome, oarlock_runtime.Error) and re.search(pattern, str(outcome))


def test_loading_outside_a_job_is_refused(save):
    words = (
        r"sharded over 6 processes \(x=2,y=3\), but this process is in no MPI job\n.*mpiexec -n 6"
    )
    with pytest.raises(oarlock_runtime.Error, match=words):
        oarlock_runtime.load(save(sharded_plans.every_kind()))


def test_a_job_of_another_size_is_refused(save):
    outcomes = shared_job(2).attempt(on_rank.load, save(summed_biases(3)))
    assert_all_refuse(outcomes, r"sharded over 3 processes \(x=3\), but the MPI job has 2")


def test_different_artifacts_are_refused(save):
    paths = [save(summed_biases()), save(sharded_plans.lookups(2))]
    outcomes = shared_job(2).attempt(on_rank.load_own, paths)
    assert_all_refuse(outcomes, "ranks 0 and 1 load different artifacts")


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", True])
def test_a_wrong_timeout_is_refused(save, timeout):
    with pytest.raises(oarlock_runtime.Error, match="timeout must be a number of seconds above 0"):
        oarlock_runtime.load(save(hand_built.affine()), timeout=timeout)


def shards_of_each_kind():
    random, size = np.random.default_rng(0), 1 << 18
    splits = {"whole": (), "by_x": (0,), "by_y": (1,), "by_yx": (1, 0), "by_x_too": (0,)}
    weights = [
        Weight(name, random.integers(0, 256, (2 ** len(axes), size), np.uint8), {}, axes)
        for name, axes in splits.items()
    ]
    outputs = [TensorSpec(name, "uint8", (size,)) for name in splits]
    steps = [Copy(Buffer("weight", i, 0, size), Buffer("output", i, 0, size)) for i in range(5)]
    return on_mesh(hand_built.contents([], outputs, steps, weights=weights), [2, 2])


def tensor_ranges(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    return {k: [start + n for n in v["data_offsets"]] for k, v in entries.items() if "dtype" in v}


def test_a_rank_gets_and_maps_only_its_own_shards(save):
    contents, job = shards_of_each_kind(), shared_job(4)
    path = save(contents)
    job.call(on_rank.load, path)
    outputs, mapped = job.call(on_rank.call), job.call(on_rank.mapped_ranges, path)
    shards = {name: sum(span) // 2 for name, span in tensor_ranges(path).items() if "#" in name}
    assert len(shards) == 10
    for rank, (x, y) in enumerate(np.ndindex(2, 2)):
        positions = [0, x, y, 2 * y + x, x]
        for output, weight, position in zip(
            outputs[rank], contents.weights, positions, strict=True
        ):
            np.testing.assert_array_equal(output, weight.data[position])
        seen = {name for name, at in shards.items() if any(a <= at < b for a, b in mapped[rank])}
        assert seen == {f"by_x#{x}", f"by_y#{y}", f"by_yx#{2 * y + x}", f"by_x_too#{x}"}
    stored = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(stored["by_yx#2"], contents.weights[3].data[2])


def test_a_damaged_shard_is_found_by_its_rank_and_by_inspection(save):
    path = save(shards_of_each_kind())
    data = bytearray(path.read_bytes())
    data[tensor_ranges(path)["by_yx#1"][0] + 99] ^= 1
    path.write_bytes(data)
    problem = "the artifact is damaged: shard 1 of the weight by_yx fails its checksum"
    assert_all_refuse(shared_job(4).attempt(on_rank.load, path), f"rank 2: {problem}")
    with pytest.raises(oarlock_runtime.Error, match=problem):
        read_sections(path)


def test_the_binding_knows_the_ranks_coordinates(save, tmp_path):
    checkpoint = tmp_path / "unit.safetensors"
    safetensors.numpy.save_file({"unit": hand_built.BIAS}, checkpoint)
    path = save(sharded_plans.bound_by_rank())
    outputs = shared_job(3).call(use_model, path, "__call__", [X], {}, weights=checkpoint)
    np.testing.assert_array_equal(outputs, [2 * (X + k * hand_built.BIAS + 1) for k in range(3)])


@pytest.mark.parametrize("device", ["cpu", "simt"])
def test_a_failed_check_on_one_rank_fails_all(save, device):
    job, ids = shared_job(3), np.array([[0, 1, 2, 0], [3, 4, 0, 0], [1, 1, 1, 0]])
    job.call(on_rank.load, save(sharded_plans.lookups(3, device)))
    outcomes = job.attempt(on_rank.call, np.where(ids == 4, 9, ids))
    assert_all_refuse(outcomes, "^rank 1: index 9 is out of range for size 5 in embedding")
    assert_all_refuse(job.attempt(on_rank.call, ids * 0 - 7), "^index -7 is out of range")
    np.testing.assert_array_equal(
        job.call(on_rank.call, ids), [hand_built.TABLE[ids[:, :3]].sum(0)] * 3
    )


@pytest.mark.parametrize(
    "other, words",
    [
        (X[:1], "^ranks 0 and 1 call different models, or give inputs of different sizes"),
        (X.astype(np.float64), "^rank 1: input 'x' has dtype float64"),
        (X.T, "^rank 1: input 'x' has size 2 on axis 1"),
        ("text", "^rank 1: input 'x' must be"),
    ],
    ids=["size", "dtype", "shape", "type"],
)
def test_a_wrong_input_on_one_rank_fails_all(save, other, words):
    job = shared_job(2)
    job.call(on_rank.load, save(summed_biases()))
    first, second = job.attempt(on_rank.call_with_own, [X, other])
    assert_all_refuse([first], words)
    assert_all_refuse([second], words.replace("^rank 1: ", ""))
    np.testing.assert_array_equal(job.call(on_rank.call, X), [Y, Y])


def test_threads_take_turns_and_a_child_of_fork_is_refused(save):
    job = shared_job(2)
    job.call(on_rank.load, save(summed_biases()))
    assert (
        job.call(on_rank.call_in_child, X)
        == ["a child of fork is no rank of its parent's MPI job"] * 2
    )
    np.testing.assert_array_equal(job.call(on_rank.call_on_threads, X), [[Y] * 4] * 2)


def test_the_ranks_of_a_host_share_its_cores(save):
    counts = shared_job(2).call(
        on_rank.count_threads, save(on_mesh(hand_built.thread_witness(), [2]))
    )
    assert max(counts) <= max(1, len(os.sched_getaffinity(0)) // 2)


def test_a_rank_that_never_comes_is_named(save):
    with Job(3) as job:
        job.call(on_rank.load, save(summed_biases(3)))
        job.call(on_rank.load, save(summed_biases(3)), timeout=0.5)
        first, _, last = job.call(on_rank.time_call_with_own, [X, None, X])
        for message, seconds, work in (first, last):
            assert re.match(
                r"rank 1 does not answer: rank [02] gave up after 0.5 s of wait", message
            )
            assert 0.5 < seconds < 10 and work < seconds / 3
        again, _, _ = job.attempt(on_rank.call_with_own, [X, None, None])
        assert_all_refuse([again], "the job has failed: rank 1 does not answer")
        job.kill()


def test_a_rank_that_has_left_fails_the_others_at_once(save):
    script = f"""
import numpy, oarlock_runtime
model = oarlock_runtime.load({str(save(summed_biases()))!r})
try:
    model.rank == 1 or model(numpy.ones((1, 3), "float32"))
except oarlock_runtime.Error as error:
    print(error)
"""
    done = subprocess.run(
        [MPIEXEC, "-n", "2", sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "rank 1: it has left the job\n", "")


def test_it_joins_a_process_that_has_initialized_mpi(save):
    with Job(2) as job:
        outcomes = job.call(on_rank.run_beside_mpi4py, save(summed_biases()), X)
        np.testing.assert_array_equal([result for result, _ in outcomes], [Y, Y])
        assert [message for _, message in outcomes] == ["from 1", "from 0"]
        assert_all_refuse(job.attempt(on_rank.call_after_finalize, X), "MPI has been finalized")
        assert job.close() == 0


def continuation(first, count):
    tokens = [first]
    for position in range(count):
        tokens.append(int(SCORES[tokens[position // 2]].argmax()))
    return tokens


@pytest.mark.parametrize("prompts, count", [([3], 5), ([1, 5, 2], 300), ([0, 6, 4, 2], 9)], ids=str)
def test_generation_keeps_each_ranks_part_of_the_cache(save, prompts, count):
    path = save(sharded_plans.language_model())
    tokens = shared_job(2).generate(path, np.array(prompts)[:, None], count)
    assert tokens.tolist() == [continuation(first, count) for first in prompts]


def test_the_ranks_generate_as_one(save):
    job, path, prompt = shared_job(2), save(sharded_plans.language_model()), np.array([[1], [2]])
    # Without a seed, each rank makes up its own.
    drawn = job.generate(path, prompt, 40, temperature=3.0)
    assert drawn.tolist() != job.generate(path, prompt, 40, temperature=3.0).tolist()
    job.call(on_rank.load, path)
    outcomes = job.attempt(on_rank.generate_with_own, [prompt, prompt + 1])
    assert_all_refuse(outcomes, "ranks 0 and 1 generate from different models, prompts or options")
    outcomes = job.attempt(on_rank.generate_with_own, [prompt, prompt[0]])
    assert_all_refuse(outcomes, "input 'input_ids' has rank 1")
    assert job.call(on_rank.interrupt_generation) == [3, 3]
