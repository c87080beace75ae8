"""What mpiexec runs for the supervisor: one rank of a command, which reports how it ends."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import traceback

from oarlock.cli import job_traces
from oarlock.cli.main import main
from oarlock_runtime import Error, _native

_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


class _Rank:
    def __init__(self) -> None:
        self._older_files = job_traces.list_shared_memory()
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect("\0" + os.environ[job_traces.MARK])

    def run(self, timeout: float, argv: list[str]) -> None:
        number = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
        self._say(rank=number)
        # The answer comes when every rank is there. Rank 0 gets the command's own streams.
        answer, streams, _, _ = socket.recv_fds(self._link, 1, 2)
        if not answer:
            return
        for descriptor, stream in enumerate(streams, start=1):
            os.dup2(stream, descriptor)
        watcher = threading.Thread(target=self._await_release, daemon=True)
        watcher.start()
        errors: list[str] = []
        status = 1
        try:
            _native.Job(timeout)
            self._say(files=sorted(self._own_files()))
            status = main(argv, errors.append)
        except Error as error:
            errors.append(str(error))
        except BaseException:
            # Exiting would wait for the other ranks, which may be waiting for the supervisor.
            errors.append(f"rank {number} has crashed\n{traceback.format_exc(-8).rstrip()}")
        self._say(status=status, error="\n".join(errors))
        watcher.join()

    def _say(self, **message: object) -> None:
        self._link.send(json.dumps(message).encode())

    def _own_files(self) -> set[str]:
        return job_traces.find_shared_memory([os.getpid()], self._older_files)

    def _await_release(self) -> None:
        """If the supervisor has been killed, nobody else will clean up."""
        try:
            if self._link.recv(1):
                return
        except OSError:
            pass
        job_traces.remove_files(self._own_files())
        os._exit(1)


if __name__ == "__main__":
    _Rank().run(float(sys.argv[1]), [word.removeprefix("=") for word in sys.argv[2:]])
