"""Runs jobs in forked workers, so that none can stop the others by failing, crashing or hanging.

A fork has PyTorch imported already. A worker takes job after job, since starting CUDA is slow, but
none after a failure, since an error can ruin its CUDA context for good.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection
from pathlib import Path
from typing import Any, Literal, NoReturn

from gpu_bundle.installation import Failure

Status = Literal["passed", "failed", "crashed", "hung", "not run"]

_PR_SET_PDEATHSIG = 1
# A process that is stuck in the driver may take long to die, or never do so.
_SECONDS_TO_DIE = 3


@dataclass(frozen=True)
class Job:
    name: str
    action: Callable[[], dict[str, Any]]
    seconds: float

    @property
    def family(self) -> str:
        return self.name.rpartition("/")[0]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0
    message: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    # All that the job printed.
    log: str = ""


def run_jobs(jobs: Sequence[Job], workers: int, deadline: float, folder: Path) -> Iterator[Result]:
    """Yields one result for each job. `deadline` is a time of `time.monotonic`."""
    pending = list(range(len(jobs)))
    hangs: collections.Counter[str] = collections.Counter()
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while busy or (pending and time.monotonic() < deadline):
            while pending and len(busy) < workers and time.monotonic() < deadline:
                # A hang is costly and seldom alone, so the rest of its family waits.
                number = min(pending, key=lambda number: hangs[jobs[number].family])
                pending.remove(number)
                busy.append(idle.pop() if idle else _Worker(jobs, folder))
                busy[-1].start(number, deadline)
            soonest = min((worker.limit for worker in busy), default=0)
            connection.wait([worker.pipe for worker in busy], max(0, soonest - time.monotonic()))
            for worker in list(busy):
                if result := worker.result():
                    busy.remove(worker)
                    hangs[worker.job.family] += result.status == "hung"
                    if result.status == "passed":
                        idle.append(worker)
                    yield result
    finally:
        for worker in idle + busy:
            worker.stop()
    for number in pending:
        yield Result(jobs[number].name, "not run", message="the deadline came first")


class _Worker:
    def __init__(self, jobs: Sequence[Job], folder: Path) -> None:
        self._jobs = jobs
        self.pipe, far_end = connection.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        self._log = folder / f"worker-{self._pid or os.getpid()}.log"
        if self._pid == 0:
            self._serve(far_end)
        # A group of its own lets it be stopped with all that it has started.
        os.setpgid(self._pid, 0)
        far_end.close()

    def start(self, number: int, deadline: float) -> None:
        self.job, self._started = self._jobs[number], time.monotonic()
        self.limit = min(deadline, self._started + self.job.seconds)
        self._is_cut_short = self.limit == deadline
        self._log.write_bytes(b"")
        # If it has died, `result` says so.
        with contextlib.suppress(OSError):
            self.pipe.send(number)

    def result(self) -> Result | None:
        """None while the job runs. Unless that has passed, the worker is then gone."""
        seconds, figures = time.monotonic() - self._started, {}
        status: Status
        if self.pipe.poll():
            try:
                status, message, figures = self.pipe.recv()
            except (EOFError, OSError):
                status, message = "crashed", self.stop()
            if status == "failed":
                self.stop()
        elif time.monotonic() < self.limit:
            return None
        else:
            # It logs where it is.
            os.kill(self._pid, signal.SIGUSR1)
            time.sleep(0.1)
            self.stop()
            status = "not run" if self._is_cut_short else "hung"
            cause = "at the deadline, " if self._is_cut_short else ""
            message = f"stopped {cause}after {seconds:.0f} s"
        log = self._log.read_text(errors="replace")
        return Result(self.job.name, status, seconds, message, figures, log)

    def stop(self) -> str:
        """Says how the process ended."""
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        limit = time.monotonic() + _SECONDS_TO_DIE
        while time.monotonic() < limit:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return f"exited with status {code}" if code >= 0 else str(signal.strsignal(-code))
            time.sleep(0.005)
        return "could not be stopped"

    def _serve(self, pipe: connection.Connection[Any, Any]) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            log = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.stdout = sys.stderr = os.fdopen(log, "w", 1, errors="backslashreplace")
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            while True:
                outcome = _attempt(self._jobs[pipe.recv()])
                sys.stdout.flush()
                pipe.send(outcome)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)


def _attempt(job: Job) -> tuple[Status, str, dict[str, Any]]:
    try:
        return "passed", "", job.action()
    except Failure as failure:
        return "failed", str(failure), failure.figures
    except Exception as error:
        traceback.print_exc()
        return "failed", f"{type(error).__name__}: {error}", {}
