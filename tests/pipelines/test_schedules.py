"""The schedules as data, played through with tasks of known lengths."""

import itertools

import pytest

from oarlock_compiler.passes.pipelining import timeline
from oarlock_compiler.passes.pipelining.schedules import Task, order_tasks
from oarlock_dialects.errors import CompileError

SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("interleaved", 3)]


def play(orders):
    """A forward task takes 1, as do the two halves of a backward one."""
    tasks = {task for order in orders for task in order}
    is_split = any(task.kind == "weights" for task in tasks)

    def needs(task):
        kind, stage, index = task
        wanted = {
            "forward": [("forward", stage - 1)],
            "backward": [("forward", stage), ("backward", stage + 1)],
            "weights": [("backward", stage)],
        }
        return {Task(*each, index) for each in wanted[kind]} & tasks

    durations = {task: 1 + (task.kind == "backward" and not is_split) for task in tasks}
    return timeline.play(orders, {task: needs(task) for task in tasks}, durations)


def spelled(order):
    return " ".join(f"{task.kind[0].upper()}{task.micro_batch}" for task in order)


@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES)
def test_each_task_runs_once_and_none_waits_for_ever(schedule, chunks):
    kinds = ["forward", "backward", "weights"][: 2 + (schedule == "zero-bubble")]
    for positions, count in itertools.product(range(2, 7), range(1, 20)):
        orders = order_tasks(schedule, positions, chunks, count, trains=True)
        expected = itertools.product(kinds, range(positions * chunks), range(count))
        assert sorted(itertools.chain(*orders)) == sorted(expected)
        assert all(t.stage % positions == n for n, order in enumerate(orders) for t in order)
        play(orders)
        play(order_tasks(schedule, positions, chunks, count, trains=False))


def test_the_orders_of_two_positions():
    assert list(map(spelled, order_tasks("gpipe", 2, 1, 3, True))) == ["F0 F1 F2 B0 B1 B2"] * 2
    assert list(map(spelled, order_tasks("1f1b", 2, 1, 3, True))) == [
        "F0 F1 B0 F2 B1 B2",
        "F0 B0 F1 B1 F2 B2",
    ]
    assert list(map(spelled, order_tasks("zero-bubble", 2, 1, 3, True))) == [
        "F0 F1 B0 W0 F2 B1 W1 B2 W2",
        "F0 B0 F1 B1 W0 F2 B2 W1 W2",
    ]


@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES)
def test_the_idle_share_is_the_published_one(schedule, chunks):
    """Each position idles for `P - 1` times F + B + W, or under ZB-H1 F + B - W, of one chunk."""
    positions, count = 4, 8
    idle = (positions - 1) * (1 if schedule == "zero-bubble" else 3)
    spans = play(order_tasks(schedule, positions, chunks, count, trains=True))
    share = idle / (idle + 3 * count * chunks)
    assert timeline.idle_share(spans, positions) == pytest.approx(share)


def test_a_deadlock_is_refused_and_named():
    first, last = order_tasks("1f1b", 2, 1, 2, True)[::-1]
    first = [task._replace(stage=0) for task in first]
    last = [task._replace(stage=1) for task in last]
    with pytest.raises(CompileError) as caught:
        play([first, last])
    assert str(caught.value) == (
        "the pipeline's schedule would deadlock: the backward task of micro-batch 0 on stage 0 "
        "waits for the backward task of micro-batch 0 on stage 1; the forward task of micro-batch "
        "1 on stage 1 waits for the forward task of micro-batch 1 on stage 0"
    )
