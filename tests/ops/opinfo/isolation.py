"""Forked processes, so that an abort or a hang is an outcome like any other."""

import os
import pickle
import signal
import traceback

from opinfo.batches import CRASHED, judge

# For one batch.
_MOST_SECONDS = 900


class ChildDiedError(Exception):
    pass


def in_child(function):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        _serve(function, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise ChildDiedError(f"the process ended with status {status}")
    return pickle.loads(answer)


def _serve(function, writing):
    try:
        with open(writing, "wb") as pipe:
            pickle.dump(function(), pipe)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def judge_or_die(samples, target):
    """For a child, which a hang ends."""
    signal.alarm(_MOST_SECONDS)
    return judge(samples, target)


def judge_apart(samples, target):
    """Finds the samples that end a process, by halving."""
    try:
        return in_child(lambda: judge_or_die(samples, target))
    except ChildDiedError as death:
        if len(samples) == 1:
            return [(CRASHED, str(death))]
    middle = len(samples) // 2
    return judge_apart(samples[:middle], target) + judge_apart(samples[middle:], target)
