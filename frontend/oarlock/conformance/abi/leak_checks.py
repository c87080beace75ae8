"""Whatever is created and released, again and again, must leave nothing behind."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.bench import Bench, check, pattern
from oarlock.conformance.abi.device import DeviceCallError, part
from oarlock.conformance.abi.launch_checks import ProbeCall, loaded
from oarlock.conformance.cases.drafting import CALLS
from oarlock.conformance.outcomes import FailureError

# A cache fills and then stops growing, so only what grows in every round is a leak.
_ROUNDS = 5
_HEAP, _ADDRESSES = "bytes of the heap", "bytes of address space"
# The least growth in one turn that counts, and in one round.
_LEAST = {_HEAP: (16, 1024), _ADDRESSES: (4096, 1 << 16), "open files": (1, 1), "threads": (1, 1)}
# A driver's own compiler keeps a little of each build, which no plug-in can release. With nothing
# of Oarlock in the process, PoCL's heap grows by 30 to 1,700 bytes for each.
_RESIDUE_OF_A_BUILD = 4096
_LARGE_BYTES, _LARGE_TURNS, _LARGE_SECONDS = 256 << 20, 2048, 1.0


class _HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


_C_LIBRARY = ctypes.CDLL(None)


def _usage() -> dict[str, int]:
    gc.collect()
    usage = {
        _ADDRESSES: int(Path("/proc/self/statm").read_bytes().split()[0]) * mmap.PAGESIZE,
        "open files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }
    if hasattr(_C_LIBRARY, "mallinfo2"):
        _C_LIBRARY.mallinfo2.restype = _HeapUse
        counts = _C_LIBRARY.mallinfo2().counts
        usage = {_HEAP: counts[4] + counts[7], **usage}  # Mapped, and in the arenas.
    return usage


def _require_steady(what: str, turns: int, turn: Callable[[], object], excused: int = 0) -> None:
    """`excused` is the bytes of the heap that a turn may keep."""
    gc.freeze()  # Collections then pass over the imported modules.
    turn()
    samples, growing = [_usage()], set(_LEAST)
    while growing and len(samples) <= _ROUNDS:
        for _ in range(turns):
            turn()
        samples.append(_usage())
        growth = {kind: samples[-1][kind] - before for kind, before in samples[-2].items()}
        growth[_HEAP] = growth.get(_HEAP, 0) - excused * turns
        growing &= {k for k in growth if growth[k] >= max(_LEAST[k][0] * turns, _LEAST[k][1])}
    for kind in filter(growing.__contains__, _LEAST):
        least = min(after[kind] - before[kind] for before, after in itertools.pairwise(samples))
        raise FailureError(f"{what} leaks about {least // turns} {kind} each time")


def _enter_and_exit(manager: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    with manager():
        pass


@check("leaks.memory")
def _memory(bench: Bench) -> None:
    with bench.queue() as queue:
        data = pattern(10_000)

        def turn() -> None:
            with queue.device.memory(data.size) as buffer:
                queue.upload(data, buffer)
                queue.finish()

        _require_steady(f"`allocate` and `deallocate` of {data.size} bytes", 100, turn)

        # The host does not see a chip's own memory, so a leak there shows only as it runs out.
        deadline = time.monotonic() + _LARGE_SECONDS
        for done in range(_LARGE_TURNS):
            try:
                _enter_and_exit(lambda: queue.device.memory(_LARGE_BYTES))
            except DeviceCallError as error:
                if done == 0 and error.status == structures.OUT_OF_MEMORY:
                    break
                raise FailureError(f"`deallocate` leaks: after {done} turns, {error}") from None
            if time.monotonic() > deadline:
                break


@check("leaks.transfers")
def _transfers(bench: Bench) -> None:
    with bench.queue() as queue:
        buffer, data = queue.allocate(1000), pattern(1000)

        def turn() -> None:
            queue.upload(data, buffer)
            queue.copy(part(buffer, 0, 900), part(buffer, 100, 900))
            queue.read(buffer)

        _require_steady("`upload`, `copy`, `download` and `synchronize`", 100, turn)


@check("leaks.queues")
def _queues(bench: Bench) -> None:
    with bench.library.open() as device:
        _require_steady(
            "`create_queue` and `destroy_queue`", 64, lambda: _enter_and_exit(device.queue)
        )


@check("leaks.devices")
def _devices(bench: Bench) -> None:
    # One stays open, since a driver that starts afresh may take a second.
    with bench.library.open():
        _require_steady("`open` and `close`", 64, lambda: _enter_and_exit(bench.library.open))


@check("leaks.programs")
def _programs(bench: Bench) -> None:
    with loaded(bench) as (probe, queue, _):
        what = "`load_program` and `unload_program`"
        load = functools.partial(probe.load, queue.device)
        empty = functools.partial(load, symbols=[])
        _require_steady(f"with no kernels, {what}", 64, lambda: _enter_and_exit(empty))
        _require_steady(what, 8, lambda: _enter_and_exit(load), _RESIDUE_OF_A_BUILD)


@check("leaks.launches")
def _launches(bench: Bench) -> None:
    with loaded(bench) as (probe, queue, program):
        call = ProbeCall(probe, queue, program, CALLS[0])
        arguments = call.arguments()

        def turn() -> None:
            call.submit(arguments)
            queue.finish()

        _require_steady("`launch`", 64, turn)
