"""Starts a command's ranks with mpiexec, watches them, and clears up after them.

The ranks notice one that hangs, and report it. This notices one that dies or is stopped.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from oarlock.cli import job_traces
from oarlock.cli.stopping import SIGNALLED, stopping_gently
from oarlock_runtime import Error

_LOOK_SECONDS = 0.25
# MPI makes its files as it starts, and a rank that dies then takes the others with it at once.
_LOOK_SECONDS_AT_START = 0.005
# For a launcher to start its ranks, however short the time-out, and to collect them.
_START_SECONDS = 30.0
_EXIT_SECONDS = 5.0
_LONGEST_MESSAGE = 1 << 17
_LOG_LINES_SHOWN = 12


class LostRankError(Error):
    """A rank has died, or never started."""


def supervise(count: int, argv: Sequence[str], timeout: float, stops_gently: bool = False) -> int:
    """Returns the command's exit status, or raises its error.

    If it `stops_gently`, a signal to stop is left to rank 0, which may have something to save.
    """
    mpiexec = find_mpiexec()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_exit_on_signals())
        # Abstract, so it leaves no file. Only the job's own processes are admitted.
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        name = f"oarlock-{os.urandom(12).hex()}"
        listener.bind(f"\0{name}")
        listener.listen(count)
        job = _Job(count, timeout, name, listener)
        cleanup.callback(job.end)
        job.start(mpiexec, argv)
        if not stops_gently:
            return job.watch()
        with stopping_gently(job.ask_to_stop):
            status = job.watch()
        return SIGNALLED + job.stop_signal if status and job.stop_signal else status


def find_mpiexec() -> str:
    """The extra's own comes first, unless the user has chosen another library."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    if os.environ.get("OARLOCK_MPI_LIBRARY"):
        folders.reverse()
    if found := shutil.which("mpiexec", path=os.pathsep.join(filter(None, folders))):
        return found
    raise Error(
        "the artifact is sharded, and starting its ranks needs mpiexec\n"
        "Install Oarlock with its mpi extra: in a checkout, pip install '.[mpi]'"
    )


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """So that the job is cleared up. A signal that is ignored, as under nohup, stays so."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(SIGNALLED + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@dataclass
class _Rank:
    link: socket.socket
    process: int
    last_seen_running: float
    number: int | None = None
    has_joined: bool = False
    has_finished: bool = False


class _Job:
    def __init__(self, count: int, timeout: float, name: str, listener: socket.socket) -> None:
        self._count, self._timeout, self._name, self._listener = count, timeout, name, listener
        self._ranks: list[_Rank] = []
        self.stop_signal = 0
        self._older_files = job_traces.list_shared_memory()
        self._files: set[str] = set()
        self._launcher: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # It gives links in the order in which they became ready, so the first to die comes first.
        self._selector = selectors.EpollSelector()
        self._selector.register(listener, selectors.EVENT_READ)

    def start(self, mpiexec: str, argv: Sequence[str]) -> None:
        # A launcher gives ":" a meaning, so no word of the user's may be only that.
        words = [f"={word}" for word in argv]
        rank = [sys.executable, "-P", "-m", "oarlock.cli.supervised_rank", str(self._timeout)]
        placement = ["-host", f"localhost:{self._count}", "--bind-to", "none"]
        self._launcher = subprocess.Popen(
            [mpiexec, *placement, "-n", str(self._count), *rank, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            env={**os.environ, job_traces.MARK: self._name},
            start_new_session=True,
        )

    def watch(self) -> int:
        deadline = time.monotonic() + max(self._timeout, _START_SECONDS)
        while len(self._ranks) < self._count or not all(r.has_finished for r in self._ranks):
            is_starting = sum(rank.has_joined for rank in self._ranks) < self._count
            events = self._selector.select(_LOOK_SECONDS_AT_START if is_starting else _LOOK_SECONDS)
            for key, _ in events:
                if key.data is None:
                    self._admit()
                elif status := self._hear(key.data):
                    return status
            self._note_files(rank.process for rank in self._ranks)
            self._check_stopped()
            if is_starting and not events:
                self._check_start(deadline)
        for rank in self._ranks:
            with contextlib.suppress(OSError):
                rank.link.send(b".")
        self._await_launcher()
        return 0

    def ask_to_stop(self, number: int) -> None:
        self.stop_signal = self.stop_signal or number
        first = [rank for rank in self._ranks if rank.number == 0 and rank.has_joined]
        if not first:
            sys.exit(SIGNALLED + number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(first[0].process, signal.SIGTERM)

    def end(self) -> None:
        self._end_ranks()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _kill(job_traces.find_processes(self._name)) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS_AT_START)
        self._await_launcher()
        job_traces.remove_files(self._files)
        for rank in self._ranks:
            rank.link.close()
        self._selector.close()
        self._log.close()

    def _end_ranks(self) -> None:
        """They go first, so that the launcher collects them and exits by itself."""
        processes = job_traces.find_processes(self._name)
        self._note_files(processes)
        if _kill([rank.process for rank in self._ranks if rank.process in processes]):
            self._await_launcher()

    def _await_launcher(self) -> None:
        if self._launcher:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_EXIT_SECONDS)

    def _note_files(self, processes: Iterable[int]) -> None:
        self._files |= job_traces.find_shared_memory(processes, self._older_files)

    def _admit(self) -> None:
        link, _ = self._listener.accept()
        process, _, _ = struct.unpack(
            "3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if not job_traces.is_marked(process, self._name):
            link.close()
            return
        self._ranks.append(_Rank(link, process, time.monotonic()))
        self._selector.register(link, selectors.EVENT_READ, self._ranks[-1])

    def _hear(self, rank: _Rank) -> int:
        """Returns the rank's exit status if it has failed without a word."""
        try:
            message = json.loads(rank.link.recv(_LONGEST_MESSAGE) or b"{}")
        except ConnectionError:
            message = {}
        if "rank" in message:
            rank.number = message["rank"]
            if not self._absent():
                self._let_go()
        elif "files" in message:
            rank.has_joined = True
            self._files |= set(message["files"]) - self._older_files
        elif message.get("error"):
            raise Error(message["error"])
        elif "status" in message:
            rank.has_finished = True
            return int(message["status"])
        elif self._absent():
            raise self._failure(f"{_name_ranks(self._absent())} did not start")
        else:
            raise self._failure(f"rank {rank.number} (process {rank.process}) has died")
        return 0

    def _let_go(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(OSError):
                socket.send_fds(rank.link, [b"."], [1, 2] if rank.number == 0 else [])

    def _absent(self) -> list[int]:
        return sorted(set(range(self._count)).difference(rank.number for rank in self._ranks))

    def _check_stopped(self) -> None:
        now = time.monotonic()
        for rank in self._ranks:
            if not job_traces.is_stopped(rank.process):
                rank.last_seen_running = now
            elif now - rank.last_seen_running > self._timeout:
                raise Error(
                    f"rank {rank.number} (process {rank.process}) has been stopped for "
                    f"{self._timeout:g} s, so the job was ended"
                )

    def _check_start(self, deadline: float) -> None:
        assert self._launcher
        if self._launcher.poll() is not None or time.monotonic() > deadline:
            late = [rank.number or 0 for rank in self._ranks if not rank.has_joined]
            raise self._failure(f"{_name_ranks(self._absent() or sorted(late))} did not start")

    def _failure(self, what: str) -> Error:
        """With what the ranks and the launcher have said, such as why MPI aborted."""
        self._end_ranks()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        return LostRankError(
            "\n".join([f"{what}, so the job was ended", *said[-_LOG_LINES_SHOWN:]])
        )


def _name_ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _kill(processes: Sequence[int]) -> bool:
    """Returns whether there were any."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    return bool(processes)
