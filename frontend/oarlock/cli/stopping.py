"""Turns the signals that would end the process into a request to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALLED = 128
_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


@contextlib.contextmanager
def stopping_gently(receive: Callable[[int], None]) -> Iterator[None]:
    """A second Ctrl-C is not gentle. A signal that is ignored, as under nohup, stays so."""
    interrupts = 0

    def handle(number: int, _: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            raise KeyboardInterrupt
        receive(number)

    with contextlib.ExitStack() as undo:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, signal.signal(number, handle))
        yield
