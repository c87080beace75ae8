"""Runs functions and artifacts on real MPI ranks. As a script, it is one of those ranks."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np

import oarlock_runtime
from oarlock.cli import job_traces

PROGRAMS = Path(sys.executable).parent
MPIEXEC = PROGRAMS / "mpiexec"
_PATIENCE_SECONDS = 600
_shared: dict[int, Job] = {}


def rank() -> int:
    return int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])


class Job:
    """`count` processes under mpiexec, which run what they are sent until the job is closed."""

    def __init__(
        self,
        count: int,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str | Path] = (MPIEXEC,),
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._older_files = job_traces.list_shared_memory()
        self._links: list[Connection] = []
        address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(count)
            listener.settimeout(_PATIENCE_SECONDS)
            self._launcher = subprocess.Popen(
                [*launcher, "-n", str(count), sys.executable, __file__, address],
                env={**os.environ, job_traces.MARK: address, **(environment or {})},
                stdin=subprocess.DEVNULL,
            )
            links = [Connection(listener.accept()[0].detach()) for _ in range(count)]
        self._links = sorted(links, key=lambda link: link.recv())
        self._name = address

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return bool(self._links)

    def attempt(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Each rank's result, or the exception that it raised.

        The ranks import the function's module, so one that is quick to import is best.
        """
        try:
            for link in self._links:
                link.send((sys.path, os.getcwd(), pickle.dumps((function, args, kwargs))))
            outcomes = []
            for link in self._links:
                assert wait([link], _PATIENCE_SECONDS), "a rank hangs"
                outcomes.append(link.recv())
        except BaseException:
            self.kill()
            raise
        return outcomes

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Each rank's result. It raises the first rank's exception, if there is any."""
        outcomes = self.attempt(function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def run(self, path: Path, /, *args: Any, **kwargs: Any) -> Any:
        """Loads the artifact and calls it. Every rank must return the same bits."""
        return _unanimous(self.call(use_model, path, "__call__", args, kwargs))

    def generate(self, path: Path, /, *args: Any, **kwargs: Any) -> Any:
        return _unanimous(self.call(use_model, path, "generate", args, kwargs))

    def close(self) -> int:
        """Lets the ranks exit, and returns the launcher's status."""
        self._disconnect(politely=True)
        return self._launcher.returncode

    def kill(self) -> None:
        self._disconnect(politely=False)

    def _disconnect(self, politely: bool) -> None:
        processes = job_traces.find_processes(self._name)
        files = job_traces.find_shared_memory(processes, self._older_files)
        while self._links:
            self._links.pop().close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(30 if politely else 0)
        for process in job_traces.find_processes(self._name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self._launcher.wait()
        job_traces.remove_files(files)
        self._folder.cleanup()


def shared_job(count: int) -> Job:
    """One job of each size for the whole test process. A test that breaks a job makes its own."""
    if count not in _shared or not _shared[count].is_open:
        _shared[count] = Job(count)
        atexit.register(_shared[count].close)
    return _shared[count]


def use_model(
    path: Path, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> Any:
    """For `Job.call`. The options are those of `load`."""
    return getattr(oarlock_runtime.load(path, **options), method)(*args, **kwargs)


def run_on_two_hosts(*command: str | Path) -> int:
    """Runs two ranks of a program, such as oar-run, in network namespaces with a link between
    them. Returns how many bytes rank 0's side has received on it."""
    namespaces = ["unshare", "--user", "--map-root-user", "--mount", "--net"]
    script = Path(__file__).with_name("two_hosts.sh")
    done = subprocess.run(
        [*namespaces, script, MPIEXEC, "-n", "2", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=True,
        timeout=_PATIENCE_SECONDS,
    )
    return int(json.loads(done.stdout.splitlines()[-1])[0]["stats64"]["rx"]["bytes"])


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def _unanimous(results: Sequence[Any]) -> Any:
    for number, result in enumerate(results):
        assert list(_bits(result)) == list(_bits(results[0])), f"ranks 0 and {number} disagree"
    return results[0]


def _bits(result: Any) -> Iterator[tuple[tuple[int, ...], bytes]]:
    if isinstance(result, np.ndarray):
        yield result.shape, result.tobytes()
    elif isinstance(result, dict | tuple | list):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _bits(item)


def _serve(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        link = Connection(client.detach())
    link.send(rank())
    while True:
        try:
            sys.path[:], folder, request = link.recv()
        except EOFError:
            return
        try:
            os.chdir(folder)
            function, args, kwargs = pickle.loads(request)
            outcome = function(*args, **kwargs)
        except Exception as error:
            error.add_note(f"On rank {rank()}:\n{traceback.format_exc()}")
            outcome = error.with_traceback(None)
        link.send(outcome)


if __name__ == "__main__":
    _serve(sys.argv[1])
