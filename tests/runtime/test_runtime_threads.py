"""Workers, concurrent callers and fork."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hand_built
import numpy as np
import pytest
from hand_built import BIAS, TABLE

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def worker_ids():
    tasks = Path("/proc/self/task").iterdir()
    return {task.name for task in tasks if (task / "comm").read_text() == "oarlock\n"}


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_call_uses_the_threads_that_it_is_given(load, threads):
    model = load(hand_built.thread_witness(), threads=threads)
    seen = set()
    deadline = time.monotonic() + 30
    while len(seen) < threads and time.monotonic() < deadline:
        seen.update(model().tolist())
    assert len(seen) == threads


def test_workers_sleep_after_a_call_and_end_with_the_model(load):
    before = worker_ids()
    model = load(hand_built.thread_witness(), threads=3)
    model()
    workers = worker_ids() - before
    assert len(workers) == 2

    def nanoseconds_run():
        paths = [Path("/proc/self/task", worker, "schedstat") for worker in workers]
        return sum(int(path.read_text().split()[0]) for path in paths)

    time.sleep(0.05)
    spent = nanoseconds_run()
    time.sleep(0.2)
    assert nanoseconds_run() - spent < 1_000_000
    del model
    time.sleep(0.05)
    assert not worker_ids() & workers


def test_threads_share_a_model(load):
    model = load(hand_built.affine(), threads=2)

    def call(count):
        x = np.full((count, 3), count, np.float32)
        return np.array_equal(model(x), 2 * (x + BIAS + 1))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(0, 30_000, 50)))


def test_a_call_releases_the_gil(load):
    model = load(hand_built.thread_witness(spins=5_000_000), threads=1)
    caller = threading.Thread(target=model)
    caller.start()
    ticks = 0
    while caller.is_alive():
        time.sleep(0.001)
        ticks += 1
    assert ticks > 5


def test_threads_take_turns_with_state(load):
    model = load(hand_built.accumulator(), threads=2)
    ids = np.array([1, 2, 3])
    with ThreadPoolExecutor(4) as callers:
        totals = sorted(callers.map(lambda _: model(ids)[0], range(2000)))
    assert totals == [BIAS[0] + TABLE[1] * calls for calls in range(1, 2001)]


def succeeds_in_a_child(function):
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_child_gets_workers_of_its_own(load):
    models = [load(hand_built.thread_witness(), threads=2) for _ in range(2)]
    for model in models:
        model()

    def use_one_and_free_both():
        while len(set(models[0]().tolist())) < 2:
            pass
        models.clear()
        return True

    del model
    assert succeeds_in_a_child(use_one_and_free_both)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_fork_during_a_call(load, has_state):
    contents = hand_built.thread_witness(spins=20_000)
    if has_state:
        stateful = hand_built.accumulator()
        contents = hand_built.with_plan(stateful, entry_points=contents.plan.entry_points)
    model = load(contents, threads=2)
    stop = threading.Event()

    def keep_calling():
        while not stop.wait(0.0001):
            model()

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        assert all(succeeds_in_a_child(lambda: model().all()) for _ in range(10))
    finally:
        stop.set()
        caller.join()
