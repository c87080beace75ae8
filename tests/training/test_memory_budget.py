"""Training steps under a memory limit, against the same steps without one, bit for bit."""

import dataclasses
import functools
import gc
import itertools
import re

import numpy as np
import pytest
from budgeted import BATCHES, ROWS, TOKENS, batch, build, least, planned
from stepping import whole_state

import oarlock
from oarlock.in_process.scratch import load_contents
from oarlock.inspection.variants import memory_lines
from oarlock_compiler.artifact import plan
from oarlock_dialects.errors import CompileError

AMPLE = "1GB"
CAPACITY = "OARLOCK_SIMT_MEMORY"

built = functools.cache(build)


@pytest.fixture
def cap(monkeypatch):
    """Sets the memory that there is beside what other tests' models still hold."""
    contents = built("simt", None)._contents
    gc.collect()
    with monkeypatch.context() as empty, pytest.raises(oarlock.Error) as refusal:
        empty.setenv(CAPACITY, "0")
        load_contents(contents)
    held = int(re.search(r"has (\d+) in use", str(refusal.value))[1])

    def set_capacity(count):
        gc.collect()
        monkeypatch.setenv(CAPACITY, str(held + count))

    return set_capacity


def variants(artifact):
    return artifact.summary()["memory"]["variants"]


def trained(step, batches=BATCHES):
    return [step(**each).tobytes() for each in batches], whole_state(step)


@functools.cache
def unlimited(target, **options):
    return trained(load_contents(built(target, None, **options)._contents))


def test_recomputing_gives_the_same_bits():
    whole = planned("cpu", AMPLE)[0]
    assert not whole["recomputed"]
    limit = whole["bytes"] - whole["arena_bytes"] * 2 // 5
    artifact = built("cpu", limit)
    first = variants(artifact)[0]
    assert first["bytes"] <= limit
    assert first["recomputed"]
    assert 1 < first["relative_time"] < 1.5
    assert not any(each["offloaded"] or each["offloaded_states"] for each in variants(artifact))
    assert trained(load_contents(artifact._contents)) == unlimited("cpu")

    assert "recomputes" in memory_lines(artifact.summary()["memory"])[1]
    assert any(each["pass"] == "fit-memory" for each in artifact.summary()["explanations"])


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_the_least_that_would_do_is_exact(target):
    needed = least(target)
    assert [each["bytes"] for each in planned(target, needed)] == [needed]
    with pytest.raises(CompileError, match=f"limit of {needed - 1} bytes.* is {needed} bytes"):
        planned(target, needed - 1)


@pytest.mark.slow
def test_a_tighter_limit_costs_more_time_and_variants_get_leaner():
    limits = np.linspace(planned("simt", AMPLE)[0]["bytes"], least("simt"), 5).astype(int).tolist()
    found = [planned("simt", limit) for limit in limits]
    assert all(each[0]["bytes"] <= limit for each, limit in zip(found, limits, strict=True))
    for faster, leaner in (*itertools.pairwise(x[0] for x in found), *itertools.pairwise(found[0])):
        assert leaner["bytes"] < faster["bytes"]
        assert leaner["relative_time"] >= faster["relative_time"]


@pytest.mark.slow
def test_the_limit_holds_at_the_planned_sizes():
    small, large = (least("cpu", sizes={"rows": rows}) for rows in (ROWS, 8 * ROWS))
    assert large > 2 * small
    assert planned("cpu", large, sizes={"rows": 8 * ROWS})[0]["bytes"] == large


def test_a_step_that_does_not_fit_trains_by_offloading(cap):
    expected, artifact = unlimited("simt"), built("simt", least("simt"))
    (only,) = variants(artifact)
    assert only["offloaded"]
    assert all("#exp_avg" in each["where"] for each in only["offloaded_states"])
    state_bytes = artifact.summary()["state_bytes"]
    assert only["state_bytes"] < 0.4 * state_bytes

    cap(only["bytes"])
    with pytest.raises(oarlock.Error, match="out of memory"):
        trained(load_contents(built("simt", None)._contents))
    gc.collect()
    step = load_contents(artifact._contents)
    assert trained(step) == expected

    with pytest.raises(oarlock.Error, match=f"index {TOKENS} is out of range"):
        step(tokens=np.full(ROWS, TOKENS))
    assert whole_state(step) == expected[1]


def test_uploads_start_before_they_are_needed():
    steps = built("simt", AMPLE)._contents.plan.entry_points[1].steps
    waits = ((wait.step, end) for end, wait in enumerate(steps) if isinstance(wait, plan.Wait))
    beside = {
        steps[start].source.on_host
        for start, end in waits
        if any(isinstance(step, plan.Launch) for step in steps[start:end])
    }
    assert beside == {True, False}


def test_loading_takes_the_fastest_variant_that_fits(cap, monkeypatch):
    expected, artifact = unlimited("simt"), built("simt", AMPLE)
    needs = [each["bytes"] for each in variants(artifact)]
    assert len(needs) >= 3
    cap(needs[0])
    step = load_contents(artifact._contents)
    assert (step.variant, trained(step)) == (0, expected)
    for number in range(1, len(needs)):
        del step
        cap(needs[number - 1] - 1)
        with pytest.warns(RuntimeWarning, match=f"only variant {number}"):
            step = load_contents(artifact._contents)
        assert (step.variant, trained(step)) == (number, expected)

    # What another model holds is not free.
    cap(2 * needs[-1] - 1)
    with pytest.raises(oarlock.Error, match=f"needs {needs[-1]} bytes .* has {needs[-1] - 1} free"):
        load_contents(artifact._contents)
    monkeypatch.setenv(CAPACITY, "1GB")
    with pytest.raises(oarlock.Error, match=f"{CAPACITY} must be a number of bytes"):
        load_contents(artifact._contents)


def test_a_larger_call_moves_to_a_leaner_variant():
    step = load_contents(built("cpu", planned("cpu", AMPLE)[0]["bytes"])._contents)
    plain = load_contents(built("cpu", None)._contents)
    taken = []
    for rows in (ROWS, ROWS + 8, 40 * ROWS, 3):
        assert step(**batch(rows)) == plain(**batch(rows))
        taken.append(step.variant)
    assert taken[0] == taken[3] == 0 < taken[1] < taken[2]


def test_a_checkpoint_moves_between_variants(tmp_path):
    expected = unlimited("simt")
    step = load_contents(built("simt", least("simt"))._contents)
    trained(step, BATCHES[:2])
    step.save_state(tmp_path)
    resumed = load_contents(built("simt", None)._contents)
    resumed.load_state(tmp_path)
    assert trained(resumed, BATCHES[2:]) == (expected[0][2:], expected[1])


@pytest.mark.slow
def test_accumulated_gradients_are_offloaded_too():
    options = {"accumulation_steps": 2}
    artifact = built("simt", least("simt", **options), **options)
    assert any("#gradient" in each["where"] for each in variants(artifact)[0]["offloaded_states"])
    assert trained(load_contents(artifact._contents)) == unlimited("simt", **options)


@pytest.mark.slow
def test_a_branch_and_a_loop_are_left_as_they_are(cap):
    generator = np.random.default_rng(0)
    w = {f"w{n}": generator.standard_normal((16, 16), np.float32) / 4 for n in range(4)}

    def loss(x):
        first = oarlock.tanh(x @ w["w0"])
        second = oarlock.tanh(first @ w["w1"])
        chosen = oarlock.cond(oarlock.sum(second) > 0, oarlock.tanh, oarlock.sin, second)

        def body(state):
            return state[0] + 1, oarlock.tanh(state[1] @ w["w2"]) + second

        _, last = oarlock.while_loop(lambda s: s[0] < 3, body, (0, chosen), max_iterations=4)
        return oarlock.mean(oarlock.tanh(last @ w["w3"]) * first)

    rows = generator.standard_normal((64, 16), np.float32)
    options = {"target": "simt", "optimizer": oarlock.optim.SGD(0.1, momentum=0.9)}
    artifact = oarlock.compile(loss, (rows,), memory_limit=AMPLE, **options)
    batches = [{"x": rows}, {"x": -rows}]
    expected = trained(load_contents(artifact._contents), batches)
    assert variants(artifact)[-1]["recomputed"]
    cap(variants(artifact)[-1]["bytes"])
    with pytest.warns(RuntimeWarning, match="only variant"):
        assert trained(load_contents(artifact._contents), batches) == expected


def test_without_a_limit_there_are_no_variants():
    artifact = built("cpu", None)
    assert artifact.summary()["memory"] is None
    assert "variants" not in artifact._contents.sections
    assert load_contents(artifact._contents).variant == 0


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (0, 2, "a newer kind of variants"),
        (1, -1, "a variant has a negative size"),
        (2, 0, "as many entry points each"),
        (2, 1, "lies on two devices|several entry points"),
        (4, 5000, "a planned size is outside its range"),
    ],
)
def test_a_damaged_section_is_refused(word, value, message):
    contents = built("simt", AMPLE)._contents
    words = np.frombuffer(contents.sections["variants"], "<i8").copy()
    words[word] = value
    sections = {**contents.sections, "variants": words.tobytes()}
    with pytest.raises(oarlock.Error, match=message):
        load_contents(dataclasses.replace(contents, sections=sections))


def test_a_copy_that_nothing_waits_for_is_refused():
    contents = built("simt", least("simt"))._contents
    (entry,) = contents.plan.entry_points
    copy = next(step for step in entry.steps if isinstance(step, plan.Copy) and step.overlapped)
    within = dataclasses.replace(copy, destination=copy.source)
    for added, message in ((copy, "nothing waits"), (within, "not between the device and")):
        entries = (dataclasses.replace(entry, steps=(*entry.steps, added)),)
        changed = dataclasses.replace(contents.plan, entry_points=entries)
        with pytest.raises(oarlock.Error, match=message):
            load_contents(dataclasses.replace(contents, plan=changed))


def test_inference_on_one_device_is_only_checked():
    rows, matrix = np.ones((8, 64), np.float32), np.ones((64, 64), np.float32)
    assert oarlock.compile(lambda x: x @ matrix, (rows,), memory_limit="1MB").summary()[
        "prediction"
    ]
    with pytest.raises(oarlock.Error, match=r"the model needs .* memory limit of 1000 bytes"):
        oarlock.compile(lambda x: x @ matrix, (rows,), memory_limit="1kB")
