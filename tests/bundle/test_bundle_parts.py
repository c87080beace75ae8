"""The bundle's isolation of jobs, and its comparison of outputs."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from gpu_bundle.comparison import compare, kernel_bounds, model_bounds
from gpu_bundle.installation import Failure
from gpu_bundle.isolation import Job, run_jobs

# The forks here use nothing that another thread could have locked.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def results_of(jobs, folder, workers=1, seconds=60):
    results = run_jobs(jobs, workers, time.monotonic() + seconds, folder)
    return {result.name: result for result in results}


def process_id():
    return {"pid": os.getpid()}


def fail():
    print("before the end")
    raise Failure("it is wrong")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    print(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_no_job_stops_the_next_or_shares_a_ruined_process(tmp_path):
    actions = [process_id, process_id, fail, process_id, crash, lambda: 1 / 0, process_id]
    jobs = [Job(str(number), action, 30) for number, action in enumerate(actions)]
    first, second, failed, third, crashed, raised, last = results_of(jobs, tmp_path).values()
    assert first.figures == second.figures != third.figures != last.figures != {}
    assert (failed.status, failed.message, failed.log) == (
        "failed",
        "it is wrong",
        "before the end\n",
    )
    assert (crashed.status, crashed.message) == ("crashed", "Killed")
    assert raised.message == "ZeroDivisionError: division by zero"
    assert "Traceback" in raised.log
    assert not is_running(last.figures["pid"])


def test_a_hung_job_is_ended_with_its_children_and_its_family_goes_last(tmp_path):
    jobs = [Job("a/hangs", hang, 2), Job("a/next", process_id, 30), Job("b/other", process_id, 30)]
    results = results_of(jobs, tmp_path)
    statuses = [(name, result.status) for name, result in results.items()]
    assert statuses == [("a/hangs", "hung"), ("b/other", "passed"), ("a/next", "passed")]
    assert not is_running(int(results["a/hangs"].log.split()[0]))


def test_the_deadline_ends_everything(tmp_path):
    jobs = [Job(str(number), hang, 600) for number in range(3)]
    results = results_of(jobs, tmp_path, workers=2, seconds=0.5).values()
    assert [(r.status, r.seconds > 0) for r in results] == [("not run", x) for x in (1, 1, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", [0.1, torch.nan, torch.inf])
def test_rounding_passes_and_one_wrong_element_does_not(dtype, fault):
    expected = {"y": torch.linspace(-2, 2, 6000, dtype=torch.float64).reshape(60, 100)}
    found = {"y": expected["y"].to(dtype)}
    bounds = kernel_bounds(expected, found, None)
    assert 0 < compare(found, expected, bounds) < 0.25
    found["y"][41, 7] += fault
    with pytest.raises(Failure, match=r"y\[60, 100\]: 1 wrong; at \[41, 7\]"):
        compare(found, expected, bounds)


def test_integers_are_exact_and_shapes_do_not_broadcast():
    expected = {"y": torch.full((2, 3), 10**6)}
    for found, problem in [(expected["y"] + 1, "6 wrong"), (expected["y"][:1], "has shape")]:
        with pytest.raises(Failure, match=problem):
            compare({"y": found}, expected, kernel_bounds(expected, {"y": found}, None))


def test_a_model_may_err_twice_as_far_as_pytorch_unless_that_overflows():
    expected = {"y": torch.ones(4, dtype=torch.float64)}
    bounds = model_bounds(expected, {"y": expected["y"] + 0.25})
    assert compare({"y": expected["y"] - 0.5}, expected, bounds) == 1
    with pytest.raises(Failure, match="4 wrong"):
        compare({"y": expected["y"] - 0.51}, expected, bounds)
    with pytest.raises(Failure, match="not finite"):
        compare(expected, expected, model_bounds(expected, {"y": expected["y"] * torch.inf}))
