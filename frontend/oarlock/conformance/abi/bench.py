"""What a check is given, and the table of checks."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oarlock.conformance.abi.device import DeviceCallError, Library, Queue
from oarlock.conformance.abi.probes import Probe, find_library, find_probe
from oarlock.conformance.abi.structures import STATUS_NAMES
from oarlock.conformance.outcomes import FailureError, Outcome, Status, Subject, UnsupportedError
from oarlock.conformance.workers import explain
from oarlock_dialects.dtypes import Array


class Bench:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @functools.cached_property
    def library(self) -> Library:
        return find_library(self.subject)

    def probe(self, can_fail: bool = False) -> Probe:
        return find_probe(self.subject, can_fail)

    @contextlib.contextmanager
    def queue(self) -> Iterator[Queue]:
        """On a device of its own."""
        with self.library.open() as device, device.queue() as queue:
            yield queue


Check = Callable[[Bench], None]
CHECKS: dict[str, Check] = {}


def check(name: str) -> Callable[[Check], Check]:
    return lambda function: CHECKS.setdefault(f"abi/{name}", function)


def run_checks(subject: Subject, names: Sequence[str]) -> Iterator[Outcome]:
    bench = Bench(subject)
    for name in names:
        start, status, message = time.monotonic(), Status.PASSED, ""
        try:
            CHECKS[name](bench)
        except UnsupportedError as reason:
            status, message = Status.UNSUPPORTED, str(reason)
        except Exception as error:
            status, message = Status.FAILED, explain(error)
        yield Outcome(name, status, message, time.monotonic() - start)


def pattern(size: int, seed: int = 0) -> Array:
    """Patterns of one size whose seeds differ by less than 256 have no byte in common."""
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    data += np.uint8(seed % 256)
    return data


def require_bytes(actual: Array, expected: Array, what: str, within: slice | None = None) -> None:
    """`within` is the part that the command should have changed."""
    wrong = np.flatnonzero(actual != expected)
    if not wrong.size:
        return
    start, stop, _ = (within or slice(None)).indices(len(expected))
    outside = wrong[(wrong < start) | (wrong >= stop)]
    if outside.size:
        raise FailureError(
            f"{what} changed {outside.size} bytes outside it, the first at byte "
            f"{outside[0] - start} from its start"
        )
    first, last = wrong[0] - start, wrong[-1] - start
    is_short = last == stop - start - 1 and wrong.size == last - first + 1
    raise FailureError(
        f"{what} left {wrong.size} of its {stop - start} bytes wrong, from byte {first} to byte "
        f"{last}" + (": it stops short" if is_short else "")
    )


@contextlib.contextmanager
def must_fail(what: str, status: int | None = None) -> Iterator[None]:
    try:
        yield
    except DeviceCallError as error:
        if error.status not in (STATUS_NAMES if status is None else [status]):
            wanted = "a known status" if status is None else f"OAR_DEVICE_{STATUS_NAMES[status]}"
            raise FailureError(f"{what} must give {wanted}, but {error}") from None
        if not error.cause:
            raise FailureError(f"{what} must fail with a message, but {error}") from None
    else:
        raise FailureError(f"{what} must fail, but it returned OAR_DEVICE_OK")


def in_threads(count: int, work: Callable[[int], None]) -> None:
    """ctypes gives up the interpreter's lock, so the calls really overlap."""
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(work, range(count)))
