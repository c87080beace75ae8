"""Runs a plug-in's code in processes of its own, since it may crash or hang."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import resource
import signal
import struct
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from oarlock.conformance.outcomes import FailureError
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error

# When the step began, how many time limits it gets, and what it is.
_STEP = struct.Struct("dd240s")
_COMPILING_PATIENCE = 5
_POLL_SECONDS = 0.2
_OUTPUT_BYTES = 1500
_PR_SET_PDEATHSIG = 1

_shared_step: mmap.mmap | None = None


def doing(step: str, compiles: bool = False) -> None:
    """Restarts the time limit, and names the step for the report of a crash or a hang."""
    if _shared_step is not None:
        patience = _COMPILING_PATIENCE if compiles else 1
        _shared_step[:] = _STEP.pack(time.monotonic(), patience, step.encode(errors="replace"))


def explain(error: BaseException) -> str:
    """A refusal speaks for itself. Anything else is a bug, whose place matters."""
    if isinstance(error, FailureError | CompileError | Error):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-3)).strip()


@dataclass(frozen=True)
class Job:
    # It runs in the worker, and the other two here.
    work: Callable[[], Iterable[Any]]
    receive: Callable[[Any], None]
    # Gets the reason, if the work has not come to its end. It may queue more jobs.
    fail: Callable[[str], None]


def run_jobs(queue: deque[Job], processes: int, timeout: float) -> None:
    """Each job gets a fork of this process, which spares it the imports."""
    running: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="oarlock-", ignore_cleanup_errors=True) as folder:
        try:
            while queue or running:
                while queue and len(running) < processes:
                    running.append(_Worker(queue.popleft(), folder))
                wait([worker.results for worker in running], _POLL_SECONDS)
                for worker in list(running):
                    if worker.has_ended(timeout):
                        running.remove(worker)
                        worker.close()
        finally:
            for worker in running:
                worker.close()


@dataclass(frozen=True)
class _End:
    failure: str | None


class _Worker:
    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._step = mmap.mmap(-1, _STEP.size)
        self._step[:] = _STEP.pack(time.monotonic(), _COMPILING_PATIENCE, b"starting")
        self._output = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.results, sender = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._serve, args=(sender, folder))
        self._process.start()
        sender.close()

    def _serve(self, sender: Connection, folder: str) -> None:
        global _shared_step
        _shared_step = self._step
        # A group of its own, so that the compilers that it starts end with it.
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        try:
            for item in self._job.work():
                sender.send(item)
        except BaseException as error:
            sender.send(_End(explain(error)))
        else:
            sender.send(_End(None))

    def has_ended(self, timeout: float) -> bool:
        is_alive = self._process.is_alive()
        try:
            while self.results.poll():
                if isinstance(item := self.results.recv(), _End):
                    if item.failure is not None:
                        self._job.fail(item.failure)
                    return True
                self._job.receive(item)
        except EOFError:
            self._process.join(_POLL_SECONDS)
        start, patience, step = _STEP.unpack(self._step)
        if is_alive and time.monotonic() - start < patience * timeout:
            return False
        fate = f"hung for {patience * timeout:g} s" if is_alive else self._describe_exit()
        doing_what = step.rstrip(b"\0").decode(errors="replace")
        self._job.fail(f"the process {fate} while {doing_what}{self._last_output()}")
        return True

    def _describe_exit(self) -> str:
        code = self._process.exitcode or 0
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _last_output(self) -> str:
        start = max(os.fstat(self._output.fileno()).st_size - _OUTPUT_BYTES, 0)
        text = os.pread(self._output.fileno(), _OUTPUT_BYTES, start).decode(errors="replace")
        return f"; its last output:\n{text.strip()}" if text.strip() else ""

    def close(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        for held in (self.results, self._output, self._step):
            held.close()
