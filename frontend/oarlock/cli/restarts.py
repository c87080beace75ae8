"""Runs `oarlock train` as a child, and starts it anew when it crashes or hangs."""

from __future__ import annotations

import argparse
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence

from oarlock.cli.stopping import SIGNALLED, stopping_gently
from oarlock_runtime import Error, _native
from oarlock_runtime._paths import encode_path

_LOOK_SECONDS = 0.05
# For starting and loading, however short the time-out.
_START_SECONDS = 60.0
_STOPPED = {SIGNALLED + number for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)}


class Heartbeat:
    """The child's end. Without an address it does nothing."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._due = 0.0

    def beat(self) -> bool:
        """Returns whether the parent is still there."""
        if self._address is None or time.monotonic() < self._due:
            return True
        self._due = time.monotonic() + _LOOK_SECONDS
        try:
            with _new_socket() as link, contextlib.suppress(BlockingIOError):
                link.sendto(b".", f"\0{self._address}")
        except ConnectionError:
            return False
        return True


def train_with_restarts(options: argparse.Namespace, argv: Sequence[str]) -> int:
    ranks = _native.count_ranks(encode_path(options.artifact, "path"))
    if ranks > 1 and _native.is_launched():
        raise Error("--restarts needs train to start the ranks itself; leave out mpiexec or srun")
    timeout = options.timeout or _native.DEFAULT_TIMEOUT
    # Ranks notice that one of them hangs, and can say which, so they are given the time to.
    patience = timeout if ranks == 1 else 2 * timeout
    signals: list[int] = []
    with stopping_gently(signals.append):
        for count in range(1, options.restarts + 2):
            status, failure = _attempt(argv, patience, signals)
            if signals and status != 0:
                return SIGNALLED + signals[0]
            if failure is None:
                return status
            if count <= options.restarts:
                message = f"training {failure}; restart {count} of {options.restarts}"
                warnings.warn(message, stacklevel=1)
    raise Error(f"training {failure}, and no restart is left")


def _attempt(argv: Sequence[str], patience: float, signals: list[int]) -> tuple[int, str | None]:
    """The exit status and, if another attempt may do better, what went wrong."""
    # Abstract, so it leaves no file. A new one hears nothing of earlier children.
    address = f"oarlock-{os.urandom(12).hex()}"
    command = [sys.executable, "-P", "-m", "oarlock", argv[0], f"--heartbeat={address}", *argv[1:]]
    with _new_socket() as listener, selectors.DefaultSelector() as selector:
        listener.bind(f"\0{address}")
        selector.register(listener, selectors.EVENT_READ)
        child = subprocess.Popen(command)
        try:
            has_trained, is_told, allowed = False, False, max(patience, _START_SECONDS)
            silence = 0.0
            while child.poll() is None:
                if selector.select(_LOOK_SECONDS):
                    listener.recv(1)
                    has_trained, allowed, silence = True, patience, 0.0
                # Looks are counted, since the clock runs on while both processes are suspended.
                elif (silence := silence + _LOOK_SECONDS) > allowed:
                    return 1, f"has made no step for {allowed:g} s"
                if signals and not is_told:
                    child.terminate()
                    is_told = True
            has_trained |= bool(selector.select(0))
        finally:
            child.kill()
            child.wait()
    status = child.returncode
    if status < 0 and SIGNALLED - status not in _STOPPED:
        return 1, f"was ended by the signal {-status} ({signal.strsignal(-status)})"
    # What is refused before the first step would be refused again.
    is_failure = status == 1 and has_trained
    return status if status >= 0 else SIGNALLED - status, "has failed" if is_failure else None


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
