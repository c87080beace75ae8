"""Collectives, among two devices in two threads, or on one where the machine has no other."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_bool, c_void_p, sizeof
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.bench import Bench, check, in_threads
from oarlock.conformance.abi.device import DeviceCallError, Queue, call, expire, release
from oarlock.conformance.comparison import Match, difference
from oarlock.conformance.outcomes import FailureError, UnsupportedError
from oarlock_dialects.dtypes import BF16, F16, F32, F64, I32, I64, U8, Array, DType, is_float
from oarlock_dialects.ops.reductions import UFUNCS

_COUNT = 1031
_IDLE_SECONDS = 30


@dataclass(frozen=True)
class _Member:
    table: Any
    queue: Queue
    communicator: c_void_p
    position: int
    size: int
    # Kept until the end, since a member that left early would block the others.
    failures: list[str]

    def everyones(self, count: int, dtype: DType = F32) -> Array:
        """Small integers, whose sums and products are exact."""
        return np.random.default_rng(count).integers(0, 9, (self.size, count)).astype(dtype)

    def submit(self, kind: int, ticket: int = 0, **fields: Any) -> None:
        size = sizeof(structures.Collective)
        collective = structures.Collective(size, self.communicator, kind, ticket, **fields)
        call(self.table, "submit", self.queue.handle, byref(collective))
        expire(collective)
        if ticket:
            call(self.table, "wait", self.queue.handle, ticket)

    def expect(self, buffer: Any, expected: Array, what: str) -> None:
        is_idle, deadline = c_bool(), time.monotonic() + _IDLE_SECONDS
        while not is_idle:
            call(self.table, "check_communicator", self.communicator)
            call(self.table, "query", self.queue.handle, byref(is_idle))
            if time.monotonic() > deadline:
                release(self.table, "abort_communicator", self.communicator)
                raise FailureError(f"`query` is not idle {_IDLE_SECONDS} s after {what}")
        actual = self.queue.read(buffer).view(expected.dtype)
        if found := difference(actual, expected.reshape(-1), Match.EXACT):
            self.failures.append(f"{what}, on member {self.position} of {self.size}: {found}")


def _together(bench: Bench, work: Callable[[_Member], None]) -> None:
    library, table = bench.library, bench.library.extension("collectives")
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(library.open())]
        is_numbered = library.api.flags & structures.IS_NUMBERED
        with contextlib.suppress(DeviceCallError):
            devices.append(stack.enter_context(library.open(library.index + bool(is_numbered))))
        try:
            for device in devices:
                call(table, "prepare", device.handle)
        except DeviceCallError as error:
            if error.status == structures.UNSUPPORTED:
                raise UnsupportedError(str(error)) from None
            raise
        identity, failures = structures.UniqueId(), list[str]()
        call(table, "get_unique_id", devices[0].handle, identity)

        def member(position: int) -> None:
            device, handle, size = devices[position], c_void_p(), len(devices)
            call(
                table, "create_communicator", device.handle, identity, size, position, byref(handle)
            )
            try:
                with device.queue() as queue:
                    work(_Member(table, queue, handle, position, size, failures))
            finally:
                release(table, "destroy_communicator", handle)

        in_threads(len(devices), member)
    if failures:
        raise FailureError(failures[0])


def _reductions(member: _Member, dtypes: Sequence[DType]) -> list[tuple[DType, str]]:
    pairs = ((dtype, combiner) for dtype in dtypes for combiner in UFUNCS)
    taken = [p for p in pairs if member.table.can_reduce(p[0].name.encode(), p[1].encode())]
    if not taken:
        raise UnsupportedError("`can_reduce` declines every reduction")
    return taken


def _reduce(kind: int, title: str, member: _Member) -> None:
    scatters = kind == structures.REDUCE_SCATTER
    for turn, (dtype, combiner) in enumerate(
        _reductions(member, (F32, F64, F16, BF16, I32, I64, U8))
    ):
        data = member.everyones(_COUNT * member.size, dtype)
        if is_float(dtype):
            data[0, 0] = data[-1, -1] = np.nan
        with np.errstate(invalid="ignore"):
            expected = functools.reduce(UFUNCS[combiner], data)
        expected = expected.reshape(member.size, -1)[member.position] if scatters else expected
        source = member.queue.holding(data[member.position])
        is_in_place = turn % 3 == 0 and not scatters
        destination = source if is_in_place else member.queue.allocate(expected.nbytes)
        names = {"dtype": dtype.name.encode(), "combiner": combiner.encode()}
        member.submit(kind, turn % 2, source=source, destination=destination, **names)
        member.expect(destination, expected, f"{title} of {dtype} by {combiner}")


def _gather(member: _Member) -> None:
    for ticket, count in enumerate((1, _COUNT)):
        data = member.everyones(count, U8)
        source, gathered = member.queue.holding(data[member.position]), data.nbytes
        destination = member.queue.allocate(gathered)
        member.submit(structures.ALL_GATHER, ticket, source=source, destination=destination)
        member.expect(destination, data, f"an all-gather of {count} bytes")


def _send_and_receive(member: _Member) -> None:
    """Around a ring, which for a member alone leads to itself."""
    data, position = member.everyones(_COUNT, U8), member.position
    sent, received = member.queue.holding(data[position]), member.queue.allocate(_COUNT)
    after, before = ((position + step) % member.size for step in (1, -1))
    transfers = (structures.Transfer * 2)((after, True, sent), (before, False, received))
    member.submit(structures.SEND_RECEIVE, transfers=transfers, transfer_count=2)
    expire(transfers)
    member.submit(structures.SEND_RECEIVE)
    member.expect(received, data[before], "a send and a receive")


def _abort(member: _Member) -> None:
    _gather(member)
    for _ in range(2):
        release(member.table, "abort_communicator", member.communicator)
    member.queue.finish()


_WORKS: dict[str, Callable[[_Member], None]] = {
    "all_reduce": functools.partial(_reduce, structures.ALL_REDUCE, "an all-reduce"),
    "reduce_scatter": functools.partial(_reduce, structures.REDUCE_SCATTER, "a reduce-scatter"),
    "all_gather": _gather,
    "send_receive": _send_and_receive,
    "abort": _abort,
}
for _name, _work in _WORKS.items():
    check(f"collectives.{_name}")(functools.partial(_together, work=_work))
